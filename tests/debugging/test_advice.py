"""The advice of `compare`, against what following it really gives."""

import json

import numpy as np
import pytest
import tiny_generators
import torch
from checks import as_lines
from debugging.faults import batches, plant_outlier_weights, stack, with_scaled_constant

import octavo
from octavo import Recipe, Rule

pytestmark = pytest.mark.filterwarnings("ignore::octavo.AccuracyWarning")
DATA = batches()


def compiled(source, recipe, calibration=None):
    return octavo.compile(source, (DATA[0],), recipe=recipe, calibration=calibration)


def assert_forecasts_hold(source, report, tmp_path, calibration=None):
    assert 2 <= len(report.advice) <= 3
    for advice in report.advice:
        advice.recipe.save(tmp_path / "advice.yaml")
        followed = compiled(source, tmp_path / "advice.yaml", calibration)
        found = octavo.compare(source, followed, DATA, advice=False).sqnr
        assert found > report.sqnr and min(found, 90) == pytest.approx(min(advice.sqnr, 90), abs=2), advice.text
        followed.save(tmp_path / "followed.octavo")
        assert (tmp_path / "followed.octavo").stat().st_size == pytest.approx(advice.size, rel=0.1)
        assert advice.ms > 0


@pytest.mark.parametrize(
    ("base", "fault"),
    [
        ("int8", {"weight": "int2"}),
        ("int8", {"input": "int3"}),
        ("int4", {"mask": "1:4"}),
        ("float", {"output": "int3"}),
    ],
)
def test_a_planted_fault_is_mended_first(base, fault, tmp_path):
    source = stack()
    report = octavo.compare(source, compiled(source, Recipe(base, [Rule("4", "linear", **fault)]), DATA), DATA)
    assert not report.is_spread and "is 4." in report.verdict and "weights are rounded" not in str(report)
    assert report.advice[0].sqnr > report.sqnr + 6 and any(" 4 in " in advice.text for advice in report.advice)
    assert_forecasts_hold(source, report, tmp_path, DATA if base != "float" else None)


def test_outlying_weights_and_a_damaged_file_are_mended(tmp_path):
    source = stack()
    damaged = with_scaled_constant(compiled(source, "int8"), "2", "weight", 1.5)
    report = octavo.compare(source, damaged, DATA)
    assert any(advice.recipe == damaged.recipe for advice in report.advice)
    assert_forecasts_hold(source, report, tmp_path)
    plant_outlier_weights(source[2], source[4])
    model = compiled(source, Recipe("int8", [Rule(family="linear", weight="int8")]))
    report = octavo.compare(source, model, DATA)
    assert report.advice[0].text.startswith("Keep 4 in float") and "column 3" in report.verdict
    assert_forecasts_hold(source, report, tmp_path)


@pytest.mark.parametrize(("slot", "part"), [("weight", "weights"), ("input", "activations")])
def test_spread_error_is_grouped_and_blames_no_layer(slot, part, tmp_path):
    source = stack(depth=10)
    report = octavo.compare(source, compiled(source, Recipe("float", [Rule(family="linear", **{slot: "int5"})])), DATA)
    assert report.is_spread and "spread over 10 layers" in report.verdict and "worst layer" not in report.verdict
    (kind,) = report.kinds
    assert (kind.name, kind.layers) == ("linear", 10) and getattr(kind, part) > 0.95
    assert_forecasts_hold(source, report, tmp_path)


def test_equal_models_get_no_advice():
    assert not octavo.compare(stack(), compiled(stack(), "float"), DATA).advice


def test_a_decoder_has_its_divergence_and_changed_tokens(generators, cli, tmp_path):
    texts, model = tiny_generators.TEXTS, generators.model("llama", "int4")
    (tmp_path / "texts.jsonl").write_text(as_lines({"text": text} for text in texts))
    arguments = "compare", generators.file(), generators.file("llama", "int4"), tmp_path / "texts.jsonl"
    lines = cli(*arguments, "--save-advice", tmp_path / "next.yaml", "-o", tmp_path / "r.json").out.splitlines()
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["model_title"], report["reference_title"]) == (
        "llama-int4.octavo (int4)",
        "llama-float.octavo (float)",
    )
    assert "next-2.yaml" in lines[-1]
    assert Recipe.load(tmp_path / "next.yaml").to_dict() == report["advice"][0]["recipe"]

    ids = [np.array([model.tokenizer.encode(text).ids]) for text in texts]
    theirs = torch.cat([generators.source("llama")(torch.tensor(one)).logits[0] for one in ids]).detach()
    ours = torch.cat([torch.tensor(model.run({"input_ids": one})["logits"][0]) for one in ids])
    expected = torch.nn.functional.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean")
    assert report["kl"] == pytest.approx(float(expected), rel=0.01)
    assert report["changed_count"] == int((ours.argmax(1) != theirs.argmax(1)).sum()) > 0
    assert report["predictions"] == len(ours) and report["changed"][0]["reference"] != report["changed"][0]["model"]
