"""`simulate` against the compiled model, which runs on the kernels, and against its source."""

import copy
import pickle

import numpy as np
import pytest
import tiny
import torch
from checks import assert_same_bits, decibels, padded_tokens, run_torch
from debugging.faults import batches, stack
from torch import nn

import octavo
from octavo import OctavoError, Recipe, Rule

pytestmark = pytest.mark.filterwarnings("ignore::octavo.AccuracyWarning")
RECIPES = {
    "int8": "int8",
    "int4": "int4",
    "static": "int8-static",
    "dmx": "BASIC",
    "3 bits, sparse": Recipe("int4", [Rule(family="linear", weight="int3:group16", mask="2:4")]),
    "nvfp4": Recipe("float", [Rule(family="linear", input="nvfp4", weight="nvfp4")]),
    "nf4": Recipe("float", [Rule(family="linear", weight="nf4")]),
    "zero points": Recipe("int8", [Rule(family="linear", weight="uint4:group32")]),
}
DATA = batches(8, (32, 32))


def trained(simulation, source, steps=60, rate=3e-4):
    optimizer = torch.optim.Adam(simulation.parameters(), rate)
    for step in range(steps):
        x = DATA[step % len(DATA)]
        optimizer.zero_grad()
        nn.functional.mse_loss(simulation(x), source(x).detach()).backward()
        optimizer.step()
    return simulation


def output(model, x):
    return next(iter(model.run(x).values()))


@pytest.mark.parametrize("name", RECIPES)
def test_it_computes_what_is_compiled_before_and_after_training(name):
    source, x = stack(), DATA[0]
    simulation = octavo.simulate(source, (x,), recipe=RECIPES[name], calibration=DATA)
    compiled = octavo.compile(source, (x,), recipe=RECIPES[name], calibration=DATA)
    exact, before = source(x).detach().numpy(), simulation(x).detach().numpy()
    assert decibels(before, output(compiled, x)) > decibels(before, exact) + 10
    assert_same_bits(octavo.compile(simulation).run(x), compiled.run(x))

    after = trained(simulation, source, 10)(x).detach().numpy()
    assert all(parameter.grad.isfinite().all() for parameter in simulation.parameters())
    again = octavo.compile(simulation)
    assert not np.array_equal(after, before)
    assert decibels(after, output(again, x)) > decibels(after, exact) + 10
    assert again.recipe == compiled.recipe
    formats = [[{s: c.format for s, c in node.casts.items()} for node in m.graph.nodes] for m in (again, compiled)]
    assert formats[0] == formats[1]


def test_training_lowers_the_error_and_keeps_the_mask():
    source, x = stack(), DATA[0]
    recipe = Recipe("float", [Rule(family="linear", weight="int4:group16", mask="2:4")])
    simulation, exact = octavo.simulate(source, (x,), recipe=recipe), source(x).detach().numpy()
    before, after = octavo.compile(simulation), octavo.compile(trained(simulation, source, 150, 3e-3))
    assert decibels(output(after, x), exact) > decibels(output(before, x), exact) + 1
    for codes in after.graph.codes.values():
        assert ((codes.unpack().reshape(-1, 4) != 0).sum(axis=1) <= 2).all()


def test_a_transformer_is_called_as_its_source_is():
    source, example, other = tiny.model("ForSequenceClassification"), padded_tokens([5, 3]), padded_tokens([9, 2, 7])
    simulation = octavo.simulate(source, example, recipe="int4")
    found, exact = run_torch(simulation, other), run_torch(source, other)
    assert type(found) is type(exact)
    assert decibels(found.logits.numpy(), octavo.compile(simulation).run(other)["logits"]) > 40
    assert "bert.encoder.layer.0.intermediate.dense.weight" in dict(simulation.named_parameters())
    simulation(**{name: torch.tensor(x) for name, x in other.items()}).logits.square().sum().backward()
    assert all(parameter.grad is not None for parameter in simulation.parameters())
    with pytest.raises(OctavoError, match="labels"):
        run_torch(simulation, {**other, "labels": np.zeros(3, np.int64)})


def test_a_decoder_still_generates(generators):
    simulation = octavo.simulate(generators.folder("llama"), None, recipe="int4")
    expected = generators.model("llama", "int4").generate(["Once upon"], max_new_tokens=8)
    assert octavo.compile(simulation).generate(["Once upon"], max_new_tokens=8) == expected


def test_convolutions_train_and_it_runs_on_another_device():
    torch.manual_seed(0)
    source = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3, 2)).eval()
    x = torch.randn(4, 3, 12, 12)
    simulation = octavo.simulate(source, (x,), recipe="int8-static")
    assert decibels(simulation(x).detach().numpy(), output(octavo.compile(simulation), x)) > 45
    simulation(x).sum().backward()
    assert simulation.get_parameter("0.weight").grad.any()
    assert simulation.to("meta")(x.to("meta")).shape == source(x).shape


def test_copies_pickles_and_states_keep_the_training():
    source, x = stack(), DATA[0]
    weights = copy.deepcopy(source.state_dict())
    fresh = octavo.simulate(source, (x,), recipe="int4", calibration=DATA)
    simulation = trained(copy.deepcopy(fresh), source, 5)
    assert not torch.equal(fresh(x), simulation(x))
    assert torch.equal(pickle.loads(pickle.dumps(simulation))(x), simulation(x))
    fresh.load_state_dict(simulation.state_dict())
    assert torch.equal(fresh(x), simulation(x))
    assert all(torch.equal(weights[name], values) for name, values in source.state_dict().items())
    with pytest.raises(OctavoError, match="other casts"):
        octavo.simulate(source, (x,), recipe="int8").set_extra_state(simulation.get_extra_state())
    assert octavo.compare(source, simulation, DATA).sqnr == pytest.approx(
        decibels(simulation(torch.cat(DATA)).detach().numpy(), source(torch.cat(DATA)).detach()), abs=0.1
    )


def test_weights_that_training_ruined_are_refused():
    simulation = octavo.simulate(stack(), (DATA[0],), recipe="int4")
    simulation.get_parameter("2.weight").data[0, 0] = float("nan")
    with pytest.raises(OctavoError, match=r"2\.weight holds NaN"):
        octavo.compile(simulation)


def test_inside_another_module_it_is_refused():
    simulation = octavo.simulate(stack(), (DATA[0],), recipe="int4")
    with pytest.raises(OctavoError, match="Simulate the whole module"):
        octavo.compile(nn.Sequential(simulation, nn.Softmax(-1)), (DATA[0],))


def test_it_trains_what_its_source_would():
    source = nn.Sequential(nn.Conv2d(3, 16, 3), nn.GroupNorm(2, 16), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
    source[0].requires_grad_(False)
    simulation = octavo.simulate(source, (torch.randn(4, 3, 12, 12),), recipe="int8")
    learning = {name for name, parameter in simulation.named_parameters() if parameter.requires_grad}
    assert learning == {"1.weight", "1.bias", "3.weight", "3.weight_log_gain", "3.bias"}


def test_it_is_compared_on_text_and_advised_by_its_recipe():
    source, tokenizer = tiny.model("ForSequenceClassification"), tiny.tokenizer()
    report = octavo.compare(source, octavo.simulate(source, recipe="int4", tokenizer=tokenizer), tiny.TEXTS)
    assert report.model_title.endswith("(simulating int4)") and any(one.recipe.base == "int4" for one in report.advice)
