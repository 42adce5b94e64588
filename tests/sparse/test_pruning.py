import copy
import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from checks import as_lines, assert_close, decibels, padded_tokens, plan_of, run_torch
from PIL import Image

import octavo
from octavo.compression.pruning import open_job, request
from octavo.compression.training import examples, loop
from octavo.data.samples.sample_images import made_up_image
from octavo.interop.imported import SourceOptions

RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(RANDOM.choice(tiny.VOCABULARY[-20:], RANDOM.integers(3, 20))) for _ in range(200)]


def zero_share(weights):
    blocks = torch.cat([weight.view(-1, 4, weight.shape[1]).eq(0).all(1).flatten() for weight in weights])
    return blocks.float().mean().item()


def keep_largest_blocks(layer, sparsity):
    sizes = layer.weight.detach().view(-1, 4, layer.in_features).norm(dim=1)
    layer.weight.data *= (sizes > sizes.quantile(sparsity)).repeat_interleave(4, 0)


def encoder_weights(module):
    return [weight for name, weight in module.named_parameters() if ".layer." in f".{name}" and weight.ndim == 2]


@pytest.fixture(scope="module")
def stack():
    """Its inputs are correlated, as real features are, so that other weights can make up for a lost one."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(48, 64), torch.nn.ReLU(inplace=True), torch.nn.Linear(64, 32)).eval()
    rows = torch.randn(3000, 12) @ torch.randn(12, 48) + 0.1 * torch.randn(3000, 48) + 1
    return layers, [(batch,) for batch in rows[:2500].split(100)], rows[2500:]


@torch.no_grad()
def closeness(pruned, stack):
    return decibels(pruned(stack[2]).numpy(), stack[0](stack[2]).numpy())


def test_one_shot_beats_magnitude_pruning_and_fine_tuning_beats_that(stack):
    layers, data, _ = stack
    before, plain = copy.deepcopy(layers), copy.deepcopy(layers)
    for layer in plain[::2]:
        keep_largest_blocks(layer, 0.6)
    one_shot, tuned = (octavo.prune(layers, data=iter(data), sparsity=0.6, minutes=minutes) for minutes in (0, None))
    assert closeness(plain, stack) + 4 < closeness(one_shot, stack) < closeness(tuned, stack) - 0.5
    for pruned in (one_shot, tuned):
        assert 0.6 <= zero_share([layer.weight for layer in pruned[::2]]) < 0.602
    assert all(map(torch.equal, layers.parameters(), before.parameters()))


def test_a_layer_that_matters_less_loses_more(stack):
    class Branches(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = torch.nn.Linear(48, 32), torch.nn.Linear(48, 32)

        def forward(self, x):
            return self.loud(x) + 0.1 * self.quiet(x)

    pruned = octavo.prune(Branches(), data=stack[1], sparsity=0.7, minutes=0)
    assert zero_share([pruned.loud.weight]) + 0.15 < zero_share([pruned.quiet.weight]) < 1


def test_fine_tuning_that_goes_wrong_leaves_the_weights_as_they_were(stack, monkeypatch):
    monkeypatch.setattr(loop, "_WARM_UP_STEPS", -1)  # so that every step climbs the loss
    one_shot, tuned = (octavo.prune(stack[0], data=stack[1], sparsity=0.6, minutes=minutes) for minutes in (0, None))
    assert all(map(torch.equal, one_shot.parameters(), tuned.parameters()))


def test_two_of_four_beats_keeping_the_largest(stack):
    plain = copy.deepcopy(stack[0])
    for layer in plain[::2]:
        runs = layer.weight.data.view(-1, 4)
        runs.scatter_(1, runs.abs().argsort(1)[:, :2], 0)
    pruned = octavo.prune(stack[0], data=stack[1], structure="2:4", minutes=0)
    assert all((layer.weight.view(-1, 4).count_nonzero(1) == 2).all() for layer in pruned[::2])
    assert closeness(pruned, stack) > closeness(plain, stack) + 10


def test_neurons_go_whole_and_the_rest_make_up_for_them(stack):
    plain, pruned = copy.deepcopy(stack[0]), octavo.prune(stack[0], data=stack[1], sparsity=0.5, structure="units")
    plain[2].weight.data[:, plain[2].weight.norm(dim=0).argsort()[:32]] = 0
    assert closeness(pruned, stack) > closeness(plain, stack) + 6
    model = octavo.compile(pruned, stack[1][0], recipe="float")
    assert [model.graph.stored[node.weight].shape for node in model.graph.nodes_of("linear")] == [(32, 48), (32, 32)]


@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_a_transformer_loses_heads_and_neurons(family):
    data = [padded_tokens([20, 5, 11], seed=seed) for seed in range(20)]
    built = tiny.model(family=family, num_attention_heads=6, num_key_value_heads=6)
    pruned = octavo.prune(built, data=data, sparsity=0.6, structure="units", minutes=0)
    model, real = octavo.compile(pruned, recipe="float"), data[0]["attention_mask"] == 1
    assert sum(node.attrs["heads"] for node in model.graph.nodes_of("attention")) < 12
    left = sum(np.prod(model.graph.stored[node.weight].shape) for node in model.graph.nodes_of("linear"))
    assert left < 0.5 * sum(layer.weight.numel() for layer in built.modules() if isinstance(layer, torch.nn.Linear))
    assert_close(model.run(data[0])["last_hidden_state"][real], run_torch(pruned, data[0]).last_hidden_state[real])


def test_a_convolution_loses_channels_through_its_batch_norm():
    torch.manual_seed(0)
    nn, images = torch.nn, torch.randn(80, 3, 10, 10)
    net = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 16, 3, padding=1))
    for _ in range(20):
        net(2 * images + 1)
    pruned = octavo.prune(net.eval(), data=[(x,) for x in images.split(8)], sparsity=0.25, structure="units", minutes=0)
    model = octavo.compile(pruned, (images,), recipe="float")
    assert [model.graph.stored[node.weight].shape[0] for node in model.graph.nodes_of("conv")] == [24, 16]
    assert decibels(model.run((images,))["output"], net(images).detach().numpy()) > 10


def test_a_layer_that_runs_twice_is_pruned_once(stack):
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(48, 48)

        def forward(self, x):
            return self.layer(self.layer(x).tanh())

    torch.manual_seed(0)
    module = Twice()
    plain, case = copy.deepcopy(module), (module, None, stack[2])
    keep_largest_blocks(plain.layer, 0.5)
    pruned = octavo.prune(module, data=stack[1], sparsity=0.5, minutes=0)
    assert zero_share([pruned.layer.weight]) == 0.5 and closeness(pruned, case) > closeness(plain, case) + 2


def test_examples_are_held_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(examples, "_MOST_BYTES", 100_000)
    batches = ({"x": np.full((10, 250), place, np.float32)} for place in range(100))
    drawn = [array[0, 0] for array in examples.Examples(batches, None, True).arrays()]
    assert len(drawn) <= 50 and min(drawn) < 20 and max(drawn) > 80


def test_progress_rises_with_the_work_and_forecasts_its_end(stack):
    asked, seen = request.Request(0.5, minutes=0), []
    job = open_job(stack[0], None, stack[1], SourceOptions(), asked)
    job.run(job.parted(), asked.progress(seen.append))
    shares = [status.share for status in seen]
    assert shares == sorted(shares) and shares[0] == 0 and 0 < shares[-1] < 1
    assert any(status.seconds_left for status in seen if status.doing.startswith("Reconstructing"))


def test_a_pruned_embedder_compiles_with_its_pooling(folders, monkeypatch):
    # Each instruction set has its own threshold for the sparse kernel, and on some no layer this narrow meets it.
    monkeypatch.setenv("OCTAVO_ISA", "portable")
    pruned = octavo.prune(folders.folder("embedder"), data=TEXTS, sparsity=0.85, minutes=0)
    model = octavo.compile(pruned)
    assert any(step.kind.startswith("sparse") for step in plan_of(model).steps)
    ours, theirs = (np.stack(own.predict(TEXTS[:20])) for own in (model, folders.compiled("embedder")))
    assert decibels(ours, theirs) > 8 and np.allclose(np.linalg.norm(ours, axis=1), 1, atol=1e-5)


def test_token_ids_serve_as_data():
    data = [padded_tokens([20, 5, 11], seed=seed) for seed in range(4)]
    pruned = octavo.prune(tiny.model("ForQuestionAnswering"), data=data, sparsity=0.5, minutes=0)
    assert zero_share(encoder_weights(pruned)) == pytest.approx(0.5, abs=0.002)
    assert pruned.qa_outputs.weight.all()


def test_the_command_resumes_and_writes_an_ordinary_folder(folders, cli, tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").write_text(as_lines({"text": text, "label": len(text) % 3} for text in TEXTS))
    command = ["prune", folders.folder("classifier"), tmp_path / "rows.jsonl", "-o", tmp_path / "out", "--json"]
    command += ["--threads", 1, "--sparsity"]
    monkeypatch.setattr(request, "_LEAST_DEFAULT_STEPS", 40)  # a short run resumes as a long one does
    monkeypatch.setattr(request, "_DEFAULT_PASSES", 1)
    step = loop.Training._step

    def interrupted(self, batch, course, share):
        step(self, batch, course, share)
        if course.steps == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop.Training, "_step", interrupted)
        assert "Run the same command" in cli(*command, 0.7, status=130).err
    assert not (tmp_path / "out").exists()
    assert "different sparsity" in cli(*command, 0.5, status=2).err
    finished = cli(*command, 0.7)
    report = json.loads(finished.out)
    assert "resuming" in finished.err and not (tmp_path / "out.checkpoint").exists()
    assert report["rows"] == 20 and report["before"].keys() == report["after"].keys() == {"accuracy"}
    assert report["steps"] > 3 and report["sqnr"] > 6

    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert zero_share(encoder_weights(loaded)) == pytest.approx(0.7, abs=0.002)
    assert octavo.compile(tmp_path / "out").labels == ["bad", "fair", "good"]
    assert "exists already" in cli(*command, 0.7, status=2).err


def test_a_sentence_model_keeps_its_modules_and_needs_no_labels(folders, cli, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    options = "-o", tmp_path / "out", "--minutes", 0, "--threads", 1
    assert "Signal-to-noise" in cli("prune", folders.folder("embedder"), tmp_path / "texts.txt", *options).out
    model = octavo.compile(tmp_path / "out", recipe="float")
    assert model.prompts["query"] == "query: " and np.linalg.norm(model.predict(["dog"])[0]) == pytest.approx(1)


@pytest.mark.parametrize("head", ["ForImageClassification", "Model"])
@pytest.mark.slow
def test_a_vision_folder_keeps_its_processor_and_a_mistaken_command_blocks_nothing(head, cli, tmp_path):
    tiny.vision_model("ViT", head).save_pretrained(tmp_path / "vit")
    tiny.processor().save_pretrained(tmp_path / "vit")
    (tmp_path / "images").mkdir()
    for seed in range(24):
        Image.fromarray(made_up_image(seed, 40, 40)).save(tmp_path / "images" / f"{seed}.png")
    command = "prune", tmp_path / "vit", tmp_path / "images", "-o", tmp_path / "out", "--minutes", 0, "--threads", 1
    assert "out of reach" in cli(*command, "--structure", "units", "--sparsity", 0.99, status=2).err
    report = json.loads(cli(*command, "--structure", "units", "--min-sqnr", 3, "--json").out)
    assert bool(report["index"]) == (head == "Model")
    assert len(octavo.compile(tmp_path / "out", recipe="float").predict([tmp_path / "images" / "0.png"])) == 1


def test_an_image_processor_that_is_given_goes_into_the_folder(cli, tmp_path):
    tiny.vision_model("ViT", "ForImageClassification").save_pretrained(tmp_path / "vit")
    tiny.processor().save_pretrained(tmp_path / "processor")
    (tmp_path / "images").mkdir()
    for seed in range(8):
        Image.fromarray(made_up_image(seed, 40, 40)).save(tmp_path / "images" / f"{seed}.png")
    command = "prune", tmp_path / "vit", tmp_path / "images", "-o", tmp_path / "out", "--minutes", 0, "--threads", 1
    cli(*command, "--image-processor", tmp_path / "processor")
    saved, given = (
        octavo.compile(tmp_path / "out", recipe="float", image_processor=processor)
        for processor in (None, tmp_path / "processor")
    )
    images = [tmp_path / "images" / "0.png"]
    assert saved.predict(images) == given.predict(images)


def test_small_heads_in_a_list_are_not_the_repeated_blocks(stack):
    class Heads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.heads = copy.deepcopy(stack[0]), torch.nn.ModuleList([torch.nn.Linear(32, 2)])

        def forward(self, x):
            return self.heads[0](self.trunk(x))

    pruned = octavo.prune(Heads(), data=stack[1], sparsity=0.5, minutes=0)
    assert zero_share([pruned.trunk[0].weight, pruned.trunk[2].weight]) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 80}, "between 0 and 1"),
        ({"structure": "unit"}, "Did you mean 'units'"),
        ({"structure": "2:4", "sparsity": 0.8}, "at most 0.5"),
        ({"structure": "units", "sparsity": 0.99}, "out of reach"),
        ({"min_sqnr": 20}, "not both"),
        ({"sparsity": None}, "give a sparsity"),
        ({"minutes": -1}, "minutes"),
        ({"data": []}, "empty"),
        ({"device": "tpu"}, "device"),
        ({"source": torch.nn.Linear(48, 30)}, "no layer to prune"),
    ],
)
def test_bad_arguments_are_named(stack, options, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.prune(**{"source": stack[0], "example": stack[1][0], "data": stack[1], "sparsity": 0.5, **options})
