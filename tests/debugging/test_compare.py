import copy
import json

import numpy as np
import pytest
import safetensors.numpy
import scipy.spatial
import tiny
import torch
from checks import as_lines, decibels, padded_tokens, run_torch
from debugging.faults import batches, plant_outlier_weights, stack, with_scaled_constant
from torch import nn

import octavo

DATA = batches()
ALWAYS_INT8 = octavo.Recipe("float", [{"family": "linear", "input": "uint8:token", "weight": "int8:channel"}])


def layer_at(report, module):
    (found,) = (layer for layer in report.layers if layer.module == module)
    return found


@torch.no_grad()
def test_each_figure_is_what_pytorch_and_the_model_give():
    module = stack()
    model = octavo.compile(module, (DATA[0],), recipe=ALWAYS_INT8)
    report, x = octavo.compare(module, model, iter(DATA)), torch.cat(DATA)
    expected, found = module(x).numpy(), model.run((x,))["output"]
    last = report.layers[-1]
    assert [layer.module for layer in report.layers] == list("0123456") and not report.unmatched
    assert report.sqnr == pytest.approx(decibels(found, expected), abs=0.01) == last.sqnr
    assert last.l2 == pytest.approx(np.linalg.norm(found - expected) / np.linalg.norm(expected), rel=1e-3)
    assert last.max_error == pytest.approx(np.abs(found - expected).max(), rel=1e-2)
    assert 1 - last.cosine == pytest.approx(scipy.spatial.distance.cosine(found.ravel(), expected.ravel()), abs=1e-6)
    assert report.changed_count == (found.argmax(1) != expected.argmax(1)).sum()

    alone = octavo.compile(module[2], (DATA[0],), recipe=ALWAYS_INT8).run((module[:2](x),))["output"]
    middle = layer_at(report, "2")
    assert middle.own_sqnr == pytest.approx(decibels(alone, module[:3](x)), abs=0.05) and middle.sqnr < middle.own_sqnr
    assert middle.output_sqnr == pytest.approx(decibels(module[3:](torch.tensor(alone)).numpy(), expected), abs=0.05)
    weight = module[2].weight.numpy()
    assert middle.weight_sqnr == pytest.approx(decibels(octavo.cast(weight, "int8:channel"), weight), abs=0.01)
    assert layer_at(report, "1").own_sqnr > 100 and middle.ms > 0


@pytest.mark.filterwarnings("ignore::octavo.AccuracyWarning")
@pytest.mark.parametrize("place", [2, 4, 6])
def test_outlier_weights_are_ranked_first(place):
    module = stack()
    plant_outlier_weights(module[place - 2], module[place])
    worst = octavo.compare(module, octavo.compile(module, (DATA[0],), recipe=ALWAYS_INT8), DATA).culprits[0]
    assert worst.module == str(place) and "column 3" in worst.cause and worst.share > 0.9


@pytest.mark.parametrize("module", ["0", "4"])
@pytest.mark.parametrize(("slot", "factor", "words"), [("weight", 1.3, "1.30 times"), ("input", 0.25, "clips")])
def test_a_wrong_scale_and_a_clipped_range_are_ranked_first(module, slot, factor, words):
    source = stack()
    model = octavo.compile(source, (DATA[0],), recipe="int8-static", calibration=DATA)
    faulty = with_scaled_constant(model, module, slot, factor)
    report = octavo.compare(source, faulty, DATA)
    worst = report.culprits[0]
    assert worst.module == module and words in worst.cause and (worst.clipped > 0.1) == (slot == "input")
    assert worst.title in str(report).splitlines()[0]
    x = torch.cat(DATA)
    assert report.changed_count == (faulty.run((x,))["output"].argmax(1) != source(x).argmax(1).numpy()).sum() > 0


def test_the_rank_is_by_cost_to_the_output_and_not_by_own_error():
    class TwoBranches(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.faint = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.main(x) + 1e-3 * self.faint(x)

    module = TwoBranches()
    recipe = octavo.Recipe("float", [{"module": "main", "weight": "int8"}, {"module": "faint", "weight": "int4"}])
    first, second, *_ = octavo.compare(module, octavo.compile(module, (DATA[0],), recipe=recipe), DATA).culprits
    assert (first.module, second.module) == ("main", "faint") and first.own_sqnr > second.own_sqnr + 10


def test_a_fault_that_only_a_late_input_meets_is_ranked_first():
    module, data = stack(), batches(80, (4, 32))
    model = octavo.compile(module, (data[0],), recipe="int8-static", calibration=data)
    worst = octavo.compare(module, model, [*data, data[0] * 6]).culprits[0]
    assert worst.module == "0" and "clips" in worst.cause


def test_outlying_channels_are_named_and_smoothing_is_undone():
    module = tiny.model()
    with torch.no_grad():
        norm, reader = module.encoder.layer[0].attention.output.LayerNorm, module.encoder.layer[0].intermediate.dense
        norm.weight[[5, 9, 40]] *= 100
        reader.weight[:, [5, 9, 40]] /= 100
    model = octavo.compile(module, tokenizer=tiny.tokenizer())
    layer = layer_at(octavo.compare(module, model, tiny.TEXTS), "encoder.layer.0.intermediate.dense")
    assert sorted(layer.outlier_channels) == [5, 9, 40]
    assert "smoothed" in layer.formats and layer.weight_sqnr > 30 and layer.own_sqnr > 30


def test_padding_is_left_out(folders):
    module, model = tiny.model(), folders.compiled("base", "int8")
    tight, loose = padded_tokens([9, 4]), padded_tokens([9, 4], 30, seed=1)
    loose["input_ids"][:, :9] = tight["input_ids"]
    one, other = (octavo.compare(module, model, [inputs]) for inputs in (tight, loose))
    for field in ("sqnr", "own_sqnr", "output_sqnr"):
        assert [getattr(own, field) for own in one.layers] == pytest.approx(
            [getattr(own, field) for own in other.layers], abs=0.1
        )
    real = tight["attention_mask"] == 1
    expected = decibels(model.run(tight)["last_hidden_state"][real], run_torch(module, tight)[0].numpy()[real])
    assert one.outputs["last_hidden_state"] == pytest.approx(expected, abs=0.01)


def test_candidates_metrics_and_dumps(tmp_path):
    module = stack(64)
    data = batches(3, (16, 64))
    report = octavo.compare(
        module,
        octavo.compile(module, (data[0],)),
        data,
        candidates=["int4", "mxfp4", "float16"],
        metrics={"mean error": lambda expected, found: np.abs(expected - found).mean()},
        dump=tmp_path / "values",
        dump_layers="2",
    )
    layer, files = layer_at(report, "2"), sorted((tmp_path / "values").iterdir())
    assert layer.candidates["mxfp4"] < layer.candidates["int4"] < layer.own_sqnr < layer.candidates["float16"]
    x = module[:2](torch.cat(data)).detach().numpy()
    weight, bias = (own.detach().numpy() for own in module[2].parameters())
    assert layer.candidates["mxfp4"] == pytest.approx(
        decibels(x @ octavo.cast(weight, "mxfp4").T + bias, x @ weight.T + bias), abs=0.01
    )
    dumped = {
        key: np.concatenate([safetensors.numpy.load_file(file)[key] for file in files])
        for key in ("2/reference", "2/model", "2/shadow")
    }
    np.testing.assert_allclose(dumped["2/reference"], x @ weight.T + bias, atol=1e-5)
    assert decibels(dumped["2/shadow"], dumped["2/reference"]) == pytest.approx(layer.own_sqnr, abs=0.01)
    assert layer.metrics["mean error"] == pytest.approx(
        np.abs(dumped["2/model"] - dumped["2/reference"]).mean(), rel=1e-4
    )


def test_layers_are_matched_without_names_and_extra_ones_are_listed():
    module = stack()
    other = nn.Sequential(
        nn.Identity(), nn.Identity(), *copy.deepcopy(module)[:3], nn.Sigmoid(), *copy.deepcopy(module)[3:]
    )
    report = octavo.compare(module, other, DATA)
    assert [layer.module for layer in report.layers] == list("0123456")
    assert [(own.side, own.module, own.op) for own in report.unmatched] == [("model", "5", "sigmoid")]
    assert all(layer.weight_sqnr == 200 for layer in report.layers[::2]) and report.culprits[0].module == "3"


@pytest.mark.parametrize("target", ["onnx", "neural-engine"])
@pytest.mark.slow
def test_an_imported_model_is_matched_with_its_original(folders, tmp_path, target):
    model = octavo.compile(
        folders.folder("answerer"),
        recipe="int8-static",
        calibration=[{"question": "who", "context": text} for text in tiny.TEXTS],
    )
    path = tmp_path / ("model.onnx" if target == "onnx" else "engine")
    model.export(path, target, quiet=True)
    report = octavo.compare(
        folders.folder("answerer"), path, [{"question": "who", "context": text} for text in tiny.TEXTS[2:5]]
    )
    layers = [layer for layer in report.layers if layer.op == "linear"]
    assert len(layers) == 13 and min(layer.own_sqnr for layer in report.layers) > 20


def test_a_model_that_gives_nan_is_reported(tmp_path):
    module, broken = stack(), stack()
    broken[4].bias.data[0] = np.nan
    report = octavo.compare(module, broken, DATA)
    assert report.culprits[0].module == "4" and "NaN" in report.culprits[0].cause and report.sqnr < -100
    report.save(tmp_path / "report.json")
    json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": []}, "empty"),
        ({"data": ["some text"]}, "tokenizer"),
        ({"data": [torch.zeros(2, 5)]}, "shape"),
        ({"reference": nn.Linear(32, 7)}, "output 'output' has shape"),
        ({"reference": 5}, "cannot compile"),
        ({"candidates": ["int44"]}, "int44"),
        ({"metrics": {"bad": lambda *_: 1 / 0}}, "the metric 'bad'"),
        ({"dump_layers": "0"}, "folder"),
    ],
)
def test_errors_name_their_cause(options, words):
    module = stack(depth=1)
    with pytest.raises(octavo.OctavoError, match=words):
        octavo.compare(**{"reference": module, "model": octavo.compile(module, (DATA[0],)), "data": DATA} | options)


def test_the_command_prints_saves_and_holds_a_budget(cli, folders, tmp_path):
    (data := tmp_path / "data.jsonl").write_text(as_lines({"text": text} for text in tiny.TEXTS))
    arguments = "compare", folders.folder("classifier"), folders.compiled_file("classifier"), data
    printed = cli(*arguments, "--min-sqnr", 10, "-o", tmp_path / "report.json").out
    saved = json.loads((tmp_path / "report.json").read_text())
    assert printed.startswith(saved["verdict"]) and saved["culprits"][0]["module"] in printed.splitlines()[3]
    assert saved["inputs"] == saved["predictions"] == len(tiny.TEXTS)
    missed = cli(*arguments, "--min-sqnr", 90, "--json", status=1)
    assert json.loads(missed.out)["sqnr"] == saved["sqnr"] and "below --min-sqnr" in missed.err
    assert ".html" in cli(*arguments, "-o", tmp_path / "report.pdf", status=2).err
