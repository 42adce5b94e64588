"""With NEURAL_ENGINE_PYTHON set, as `make test` sets it, exports also run in Intel's own engine."""

import contextlib
import json

import numpy as np
import pytest
import tiny
import torch
import yaml
from checks import decibels, kinds, padded_tokens, plan_of, run_torch

import octavo
from octavo.interop.neural_engine.exporter.running import EngineProcess
from octavo.interop.target import NoRuntimeError

CALIBRATION = [padded_tokens([64, 20, 41], seed=seed) for seed in range(8)]
INPUTS = padded_tokens([64, 33], seed=99)
# head, family, sparsity, and the layers that stay dense
MODELS = {
    "sparse answerer": ("ForQuestionAnswering", "DistilBert", 0.8, ()),
    "dense values": ("ForSequenceClassification", "Bert", 0.8, ("value", "0.output.dense")),
    "dense queries": ("Model", "Bert", 0.8, ("query", "intermediate.dense")),
    "dense tagger": ("ForTokenClassification", "Roberta", 0, ()),
    "dense masked": ("ForMaskedLM", "Bert", 0, ()),
}


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    head, family, sparsity, dense = MODELS[request.param]
    built = tiny.model(head, family)
    built = tiny.zero_blocks(built, sparsity, dense) if sparsity else built
    model, folder = octavo.compile(built, recipe="int8-static", calibration=CALIBRATION), tmp_path_factory.mktemp("ne")
    return built, model, folder, model.export(folder, to="neural-engine", quiet=True)


def in_engine(folder, arrays):
    try:
        with contextlib.closing(EngineProcess(folder, 1)) as engine:
            return engine(arrays)
    except NoRuntimeError as reason:
        pytest.skip(str(reason))


def real(output):
    return output[INPUTS["attention_mask"] == 1] if output.ndim == 3 else output


def as_written(built):
    outputs = [tensor.numpy() for tensor in run_torch(built, INPUTS).values()]
    return [np.stack(outputs, 2)] if "Question" in type(built).__name__ else outputs


def test_it_reads_back_as_the_same_encoder(exported):
    built, model, folder, _ = exported
    again = octavo.compile(folder)
    for found, expected in zip(again.run(INPUTS).values(), as_written(built), strict=True):
        assert decibels(real(found), real(expected)) > 24
    assert "transpose" not in kinds(again) and kinds(again).count("attention") == 2
    assert plan_of(again).packing.skips_padding and all(step.native for step in plan_of(again).steps)
    modules = [{node.origin.module for node in own.graph.nodes_of("linear")} for own in (model, again)]
    assert modules[0] == modules[1]


def test_the_real_engine_agrees(exported):
    built, model, folder, report = exported
    outputs = in_engine(folder, [INPUTS.get(name, 0 * INPUTS["input_ids"]) for name in model.inputs])
    for found, expected in zip(outputs, as_written(built), strict=True):
        assert decibels(real(found), real(expected)) > 24
    assert abs(report.sqnr - report.changes[-1].sqnr) < 4


def test_layers_that_lost_different_heads_run_in_the_real_engine(tmp_path):
    built = tiny.without_heads_and_neurons()
    model = octavo.compile(built, recipe="int8-static", calibration=CALIBRATION)
    model.export(tmp_path, to="neural-engine", quiet=True)
    assert [node.attrs["heads"] for node in octavo.compile(tmp_path).graph.nodes_of("attention")] == [2, 1]
    (found,) = in_engine(tmp_path, [INPUTS.get(name, 0 * INPUTS["input_ids"]) for name in model.inputs])
    assert decibels(found, as_written(built)[0]) > 20


def test_only_sparse_layers_take_the_sparse_form(exported):
    _, model, folder, _ = exported
    operators = yaml.safe_load((folder / "conf.yaml").read_text())["model"]["operator"].values()
    written = sum("src1_perm" not in entry.get("attr", {}) for entry in operators if entry["type"] == "InnerProduct")
    assert written == sum(codes.sparsity > 0.6 for codes in model.graph.codes.values())


def test_a_float_model_keeps_its_result(folders, tmp_path):
    model = folders.compiled("embedder")
    report = model.export(tmp_path, to="neural-engine", quiet=True)
    assert [change.name for change in report.changes] == ["use_tanh_gelu"]
    again = octavo.compile(tmp_path, recipe="float")
    assert (again.task, again.prompts, again.max_length) == ("embedding", model.prompts, model.max_length)
    assert decibels(np.stack(again.predict(tiny.TEXTS)), np.stack(model.predict(tiny.TEXTS))) > 60
    (hidden, _) = in_engine(tmp_path, [*INPUTS.values(), 0 * INPUTS["input_ids"]])
    assert decibels(real(hidden), real(model.run(INPUTS)["last_hidden_state"])) > 60


def test_copies_of_outlying_channels_keep_the_others_fine(tmp_path):
    built = tiny.model("ForTokenClassification")
    with torch.no_grad():
        for layer in built.bert.encoder.layer:
            layer.intermediate.dense.weight[:2] *= 25
            layer.output.dense.weight[:, :2] /= 25
    model = octavo.compile(built, recipe="int8-static", calibration=CALIBRATION)
    kept = model.export(tmp_path / "kept", to="neural-engine", quiet=True).changes
    model.graph.peaks.clear()
    dropped = model.export(tmp_path / "dropped", to="neural-engine", quiet=True).changes
    assert "split_outliers" in [change.name for change in kept]
    assert kept[-1].sqnr > dropped[-1].sqnr + 3


def test_the_command_prints_each_change_and_the_folder_answers_questions(folders, cli, tmp_path):
    item = {"question": "Where is Lyon?", "context": "Lyon is in France, on a river."}
    model = octavo.compile(folders.folder("answerer"), recipe="int8-static", calibration=[item] * 2)
    model.save(tmp_path / "a.octavo")
    printed = cli("export", tmp_path / "a.octavo", "--to", "neural-engine", "-o", tmp_path / "ne").out
    assert all(change in printed for change in ("tanh", "Smoothing is folded", "static ranges", " dB"))
    for file in (tmp_path / "ne").glob("*.json"):
        file.unlink()
    options = "--tokenizer", folders.folder("answerer"), "--task", "question-answering"
    cli("compile", tmp_path / "ne", "-o", tmp_path / "b.octavo", *options)
    answer = json.loads(
        cli("run", tmp_path / "b.octavo", "--question", item["question"], "--context", item["context"]).out
    )
    assert answer["answer"] == model.predict([item])[0]["answer"]


def test_an_export_neither_destroys_other_files_nor_keeps_stale_ones(folders, tmp_path):
    (tmp_path / "model.bin").write_text("precious")
    with pytest.raises(octavo.OctavoError, match="Name another"):
        folders.compiled("classifier").export(tmp_path, to="neural-engine")
    folders.compiled("classifier").export(tmp_path / "ne", to="neural-engine")
    octavo.compile(tiny.model("ForSequenceClassification"), recipe="float").export(tmp_path / "ne", to="neural-engine")
    assert octavo.compile(tmp_path / "ne").task is None


def test_what_cannot_be_fitted_is_refused_by_name(folders, tmp_path):
    relative = octavo.compile(tiny.model("Model", "MPNet"), recipe="float")
    layer = octavo.compile(torch.nn.Linear(8, 8), (torch.ones(2, 8),), recipe="float")
    for model, message in (
        (folders.compiled("classifier", "int8"), "attention.self.query.*static scale.*int8-static"),
        (folders.compiled("classifier", "int4"), "its weight is int4.*int8-static"),
        (relative, "attention.*a bias on its scores"),
        (layer, "encoders that take token ids"),
    ):
        with pytest.raises(octavo.OctavoError, match=message):
            model.export(tmp_path / "ne", to="neural-engine")
    assert not (tmp_path / "ne").exists()
