"""Coarse GELU, SiLU and softmax: where the integer bases choose them, and what rules can ask."""

import numpy as np
import pytest
from checks import assert_same_bits, decibels, padded_tokens, plan_of
from graphs import noise, requantized, with_inputs

import octavo
from octavo import Recipe, Rule
from octavo.graph.coarse import approximated
from octavo.inspection import describe
from octavo.quantization import quantize as quantizing
from octavo.quantization.stages import Sample
from octavo.runtime import Engine

X = noise("x", 300, 64)
TOKENS = padded_tokens([60, 20, 41, 60])


def linear(b, x, seed, bias=0.0, gain=1.0):
    weight = noise(seed, 64, 64) * np.float32(gain / 8)
    return b.emit("linear", x, b.constant(weight), b.constant(np.full(64, bias, np.float32)))


def activation(b, function="gelu", **layer):
    return b.apply(function, linear(b, "x", "up", **layer))


def convolved(b, x):
    window = {"kernel": (1,), "stride": (1,), "dilation": (1,), "before": (0,), "after": (0,), "groups": 1}
    return b.emit("conv", x, b.constant(noise("filter", 64, 64) / 8), None, **window)


def coarse_functions(build, recipe, lifelike=True):
    b = with_inputs(x=X)
    graph = b.graph({f"y{index}": value for index, value in enumerate(build(b))})
    samples = [Sample("rows", {"x": X}, lifelike, lifelike)]
    done = quantizing.quantize(graph, recipe, samples, lambda part: Engine(part).plan().run).graph
    return [function for node in done.nodes if (function := approximated(node))]


def plain(b, function="gelu", **layer):
    return [linear(b, activation(b, function, **layer), "down")]


def gated(b):
    return [linear(b, b.apply("mul", linear(b, "x", "gate"), activation(b, "silu")), "down")]


@pytest.mark.parametrize("base", ["int8", "int8-static", "int4"])
@pytest.mark.parametrize(
    ("build", "function"),
    [
        (plain, "gelu"),
        (lambda b: plain(b, "gelu_tanh"), "gelu_tanh"),
        (gated, "silu"),
        (lambda b: [convolved(b, b.apply("silu", b.reshape("x", (3, 100, 64))))], "silu"),
    ],
)
def test_an_integer_base_chooses_them_before_an_int8_layer(base, build, function):
    assert coarse_functions(build, Recipe(base)) == [function]


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda b: [activation(b)], id="no layer"),
        pytest.param(lambda b: [(y := activation(b)), linear(b, y, "down")], id="an output too"),
        pytest.param(lambda b: [b.apply("add", (y := activation(b)), linear(b, y, "down"))], id="a residual too"),
        pytest.param(lambda b: [(y := b.apply("mul", activation(b), "x")), linear(b, y, "down")], id="a gated output"),
        pytest.param(lambda b: plain(b, bias=-3.5, gain=0.2), id="channels that are always off"),
    ],
)
def test_they_stay_exact_where_rounding_would_not_hide_their_error(build):
    assert coarse_functions(build, Recipe("int8")) == []


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("float", [Rule(family="linear", input="uint8", weight="int8")]),
        Recipe("int8", [Rule(family="linear", input="int16")]),
        Recipe("int8", [Rule(family="linear", keep_float=True)]),
        Recipe("int8", [Rule(family="gelu", keep_float=True)]),
        Recipe("int8", [Rule(family="activation", coarse=False)]),
    ],
)
def test_other_recipes_keep_them_exact(recipe):
    assert coarse_functions(plain, recipe) == []


def test_a_placeholder_proves_nothing_but_a_rule_always_stands():
    assert coarse_functions(plain, Recipe("int8"), lifelike=False) == []
    assert coarse_functions(lambda b: [activation(b)], Recipe("int8", [Rule(coarse=True)]), lifelike=False) == ["gelu"]


@pytest.fixture(scope="module")
def exact(folders):
    return folders.compiled("base")


def coarse_in(exact, base, *rules):
    return describe.summarize(requantized(exact, Recipe(base, rules), [TOKENS]))["coarse"]


def test_rules_name_them_by_module_and_family(exact):
    assert coarse_in(exact, "int8") == {"gelu": 2, "softmax": 2}
    assert coarse_in(exact, "int8", Rule(family="softmax", coarse=False)) == {"gelu": 2}
    assert coarse_in(exact, "int8", Rule("*.layer.0", coarse=False)) == {"gelu": 1, "softmax": 1}
    assert coarse_in(exact, "int8", Rule(coarse=False), Rule("*.layer.1", "attention", coarse=True)) == {"softmax": 1}


def test_a_softmax_that_misses_30_db_is_exact_unless_a_rule_asks(exact, monkeypatch):
    class Harsher(quantizing.Observer):
        def stages(self, *arguments):
            yield from super().stages(*arguments)
            noise = self.observations.attention_noise
            noise |= {(name, coarse): 2e-3 for name, coarse in noise if coarse}

    monkeypatch.setattr(quantizing, "Observer", Harsher)
    summary = describe.summarize(requantized(exact, Recipe("int8"), [TOKENS]))
    assert summary["coarse"] == {"gelu": 2} and summary["layers"]["int8 attention"] == 2
    assert coarse_in(exact, "int8", Rule(family="softmax", coarse=True)) == {"gelu": 2, "softmax": 2}


@pytest.mark.parametrize(
    ("base", "rules", "message"),
    [
        ("float", [Rule(family=["gelu", "softmax"], coarse=True)], "rule 1.*only int8 attention"),
        ("float", [Rule("*.attention", coarse=True)], "only int8 attention"),
        ("int8", [Rule(family="softmax", coarse=True), Rule(family="matmul", input="int8")], "only int8 attention"),
        ("int8", [Rule(family=["tanh", "matmul"], coarse=True)], "nothing that has a coarse form"),
        ("int8", [{"coarse": "very"}], "coarse must be true or false"),
    ],
)
def test_a_rule_that_would_have_no_effect_is_an_error(exact, base, rules, message):
    with pytest.raises(octavo.OctavoError, match=message):
        coarse_in(exact, base, *rules)


def test_their_cost_alone_is_saved_compared_and_left_out_of_exports(exact, tmp_path):
    (tmp_path / "recipe.yaml").write_text("base: float\nrules: [{family: gelu, coarse: true}]")
    recipe = Recipe.load(tmp_path / "recipe.yaml")
    requantized(exact, recipe, []).save(tmp_path / "model.octavo")
    model, real = octavo.load(tmp_path / "model.octavo"), TOKENS["attention_mask"] == 1
    assert model.recipe == recipe == Recipe("float", [Rule(family="gelu", coarse=True)])
    assert sum("linear" in step.kind and "coarse_gelu" in step.kind for step in plan_of(model).steps) == 2
    found, expected = (own.run(TOKENS)["last_hidden_state"][real] for own in (model, exact))
    assert 60 < decibels(found, expected) < 90

    noisy = [layer for layer in octavo.compare(exact, model, data=[TOKENS]).layers if layer.cause]
    assert [(layer.op, layer.formats) for layer in noisy] == [("gelu", "coarse gelu")] * 2
    assert "coarse: false" in noisy[0].cause

    report = model.export(tmp_path / "model.onnx", to="onnx", quiet=True)
    assert [change.name for change in report.changes] == ["use_exact_functions"] and 60 < report.sqnr < 90
    assert_same_bits(
        octavo.compile(tmp_path / "model.onnx", recipe="float").run(TOKENS)["last_hidden_state"][real], expected
    )
