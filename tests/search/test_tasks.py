"""The tasks for search, through `predict`, the same bits, batch jobs, `eval`, `compare` and exports."""

import json
import pickle

import numpy as np
import onnxruntime
import pyarrow.parquet
import pytest
import tiny
import torch
import transformers
from checks import as_lines
from tiny_search import IMAGES, LABELS, TEXTS

import octavo
from octavo.model import entry_of
from octavo.support.json_text import to_json

ZERO_SHOT = "zero-shot-classification"
# Each kind of model with a task for it, its items and its options.
CASES = {
    "inference_free": (None, tiny.TEXTS, {"route": "query"}),
    "splade_sum": (None, tiny.TEXTS, {}),
    "original_colbert": (None, tiny.TEXTS, {"route": "query"}),
    "siglip": (None, [*TEXTS[:2], IMAGES[0], TEXTS[2], {"image": IMAGES[1]}], {}),
    "clip": (ZERO_SHOT, IMAGES, {"candidate_labels": LABELS}),
    "nli": (ZERO_SHOT, TEXTS, {"candidate_labels": LABELS}),
}


@pytest.mark.parametrize("kind", CASES)
def test_an_item_has_the_same_bits_in_any_batch_on_any_cpu_and_after_pickling(searchers, kind, monkeypatch):
    task, items, options = CASES[kind]
    model = searchers.model(kind, "int8", task)
    together = to_json(model.predict(items, **options))
    assert to_json([model.predict([item], **options)[0] for item in items]) == together
    assert to_json(pickle.loads(pickle.dumps(model)).predict(items, **options)) == together
    monkeypatch.setenv("OCTAVO_ISA", "portable")
    assert to_json(octavo.load(searchers.file(kind, "int8", task), 3).predict(items, **options)) == together


@pytest.mark.parametrize("kind", ["inference_free", "splade_sum"])
def test_splade_pools_in_its_last_product_with_the_bits_of_the_plain_graph(searchers, kind, isa, monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    entry = entry_of(searchers.model(kind, "int8"))
    fused, graph = entry.predictor.plan, entry.graph
    apart = entry.engine.plan({**graph.outputs, **graph.extra_outputs})  # which must keep the logits
    assert [any("over tokens" in step.kind for step in plan.lowered.steps) for plan in (fused, apart)] == [True, False]
    assert fused.lowered.packing.skips_padding
    random = np.random.default_rng(0)
    inputs = {"input_ids": random.integers(5, 80, (5, 60)), "attention_mask": random.random((5, 60)) < 0.8}
    assert fused.run(inputs)["embedding"].tobytes() == apart.run(inputs)["embedding"].tobytes()


def by_label(scored):
    return {one["label"]: one["score"] for one in scored}


@pytest.mark.parametrize("options", [{}, {"multi_label": True, "hypothesis_template": "It is {}."}])
def test_zero_shot_text_is_the_pipeline_s(searchers, options):
    theirs = transformers.pipeline(ZERO_SHOT, searchers.folder("nli"))(TEXTS, LABELS, **options)
    found = searchers.model("nli", "float", ZERO_SHOT).predict(TEXTS, candidate_labels=LABELS, **options)
    for ours, expected in zip(found, theirs, strict=True):
        assert by_label(ours) == pytest.approx(dict(zip(expected["labels"], expected["scores"], strict=True)), abs=1e-5)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_two_towers_are_those_of_transformers(searchers, kind):
    folder, model = searchers.folder(kind), searchers.model(kind, "float", ZERO_SHOT)
    theirs = transformers.pipeline("zero-shot-image-classification", folder)
    found = model.predict(IMAGES, candidate_labels=LABELS)
    assert model.task == ZERO_SHOT
    for ours, image in zip(found, IMAGES, strict=True):
        assert by_label(ours) == pytest.approx(by_label(theirs(image, candidate_labels=LABELS)), abs=1e-4)
    if kind == "siglip":
        texts = ["A/b <c> ÉTÉ", "! first", "...and ΟΔΟΣ"]
        inputs = transformers.AutoProcessor.from_pretrained(folder)(
            IMAGES, texts, padding="max_length", return_tensors="pt"
        )
        with torch.no_grad():
            expected = theirs.model(**inputs)
        vectors = searchers.model(kind, "int8").predict([*texts, *IMAGES], normalize=True)
        np.testing.assert_allclose(vectors, torch.cat([expected.text_embeds, expected.image_embeds]), atol=0.02)


def test_a_route_and_its_prompt_imply_each_other(searchers):
    model = searchers.model("two_routes")
    query = model.predict(TEXTS, route="query")
    np.testing.assert_array_equal(query, model.predict(TEXTS, prompt_name="query"))
    np.testing.assert_array_equal(query, model.predict(TEXTS, route="query", prompt="query: "))
    assert not np.allclose(query, model.predict(TEXTS, prompt="query: "), atol=0.05)


def test_mistakes_are_named(searchers, folders, tmp_path):
    towers, classifier = searchers.model("siglip", "int8"), searchers.model("nli", "int8", ZERO_SHOT)
    for message, call in {
        "unknown route 'querry'": lambda: searchers.model("two_routes").predict(TEXTS, route="querry"),
        "item 1: it has both": lambda: towers.predict(["a", {"text": "a", "image": IMAGES[0]}]),
        "item 1: cannot read the image": lambda: towers.predict(["a", {"image": b"none"}]),
        "only a pooled vector": lambda: towers.predict(["a"], per_token=True),
        "needs candidate_labels": lambda: classifier.predict(TEXTS),
        "text with {} for the label": lambda: classifier.predict(
            TEXTS, candidate_labels=LABELS, hypothesis_template="{0.real}"
        ),
        "label for entailment": lambda: octavo.compile(folders.folder("classifier"), task=ZERO_SHOT),
        "no trained projection": lambda: octavo.compile(folders.folder("embedder"), task="multi-vector"),
        "one at a time by its route": lambda: towers.export(tmp_path / "both.onnx", "onnx"),
    }.items():
        with pytest.raises(octavo.OctavoError) as raised:
            call()
        assert message in str(raised.value)


@pytest.mark.parametrize("kind", CASES)
def test_a_batch_job_writes_what_predict_gives(searchers, kind, cli, tmp_path):
    task, items, options = CASES[kind]
    file, rows = searchers.file(kind, "int8", task), []
    for place, item in enumerate(items):
        if not isinstance(item, str):
            (item["image"] if isinstance(item, dict) else item).save(tmp_path / f"{place}.png")
        rows.append({"text": item} if isinstance(item, str) else {"image": f"{place}.png"})
    (tmp_path / "rows.jsonl").write_text(as_lines(rows))
    flags = [f"--{name.replace('_', '-')}={one}" for name, value in options.items() for one in np.ravel(value)]
    found = json.loads(to_json(octavo.load(file).predict(items, **options)))
    expected = [list(one.values()) if isinstance(one, dict) else [one] for one in found]
    for name in ("out.jsonl", "out.parquet", "out.csv"):
        cli("run", file, tmp_path / "rows.jsonl", "-o", tmp_path / name, *flags)
    assert [list(json.loads(line).values()) for line in (tmp_path / "out.jsonl").read_text().splitlines()] == expected
    assert [list(row.values()) for row in pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()] == expected


@pytest.mark.parametrize("kind", ["inference_free", "original_colbert"])
def test_eval_searches_with_each_side_s_route(searchers, kind, cli, tmp_path):
    questions, file = [text[:12] for text in TEXTS], searchers.file(kind, "int8")
    (tmp_path / "rows.jsonl").write_text(
        as_lines({"question": one, "context": text} for one, text in zip(questions, TEXTS, strict=True))
    )
    model = octavo.load(file)
    queries, documents = model.predict(questions, route="query"), model.predict(TEXTS, route="document")

    def score(query, document):
        if kind == "original_colbert":
            return (query @ document.T).max(axis=1).sum()
        weights = dict(zip(*document.values(), strict=True))
        return sum(value * weights.get(index, 0) for index, value in zip(*query.values(), strict=True))

    ahead = [
        sum(score(query, other) >= score(query, own) for other in documents)
        for query, own in zip(queries, documents, strict=True)
    ]
    found = json.loads(cli("eval", file, tmp_path / "rows.jsonl", "--json").out)
    assert found["ndcg_at_10"] == pytest.approx(100 * np.mean(1 / np.log2(np.add(ahead, 1))))


def test_eval_takes_the_data_s_labels_as_candidates_and_searches_images(searchers, cli, tmp_path):
    for place, image in enumerate(IMAGES):
        image.save(tmp_path / f"{place}.png")
    rows = [{"image": f"{place}.png", "label": label, "text": label} for place, label in enumerate(LABELS)]
    (tmp_path / "rows.jsonl").write_text(as_lines(rows))
    best = searchers.model("clip", "int8", ZERO_SHOT).predict(IMAGES, candidate_labels=LABELS)
    found = json.loads(cli("eval", searchers.file("clip", "int8", ZERO_SHOT), tmp_path / "rows.jsonl", "--json").out)
    assert found["accuracy"] == pytest.approx(
        100 * np.mean([one[0]["label"] == label for one, label in zip(best, LABELS, strict=True)])
    )
    assert (
        "Each text searched all 3 images" in cli("eval", searchers.file("siglip", "int8"), tmp_path / "rows.jsonl").out
    )


@pytest.mark.parametrize(("kind", "data", "layer"), [
    ("inference_free", TEXTS, "cls.predictions"),
    ("original_colbert", TEXTS, "dense"),
    ("siglip", IMAGES, "vision_model"),
    ("clip", IMAGES, "vision_model"),
    ("nli", TEXTS, "encoder"),
])  # fmt: skip
@pytest.mark.slow
def test_compare_takes_each(searchers, kind, data, layer):
    report = octavo.compare(searchers.folder(kind), searchers.file(kind, "int8", CASES[kind][0]), data)
    assert 25 < report.sqnr < 80 and not report.unmatched
    assert any(layer in one.module for one in report.layers)


def test_one_route_is_exported_and_inspected(searchers, cli, tmp_path):
    file = searchers.file("two_routes")
    cli("export", file, "--to", "onnx", "-o", tmp_path / "query.onnx", "--route", "query")
    model, session = octavo.load(file), onnxruntime.InferenceSession(tmp_path / "query.onnx")
    ids = np.array([model.tokenizer.encode(TEXTS[0]).ids])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    expected = model.predict(TEXTS[:1], route="query", prompt="")
    np.testing.assert_allclose(session.run(["sentence_embedding"], inputs)[0], expected, atol=1e-5)
    assert json.loads(cli("inspect", file, "--json").out)["routes"] == ["document", "query"]


@pytest.mark.slow
def test_each_tower_is_calibrated_on_its_own_items(searchers):
    with pytest.raises(octavo.OctavoError, match="has no images"):
        octavo.compile(searchers.folder("clip"), recipe="int8-static", calibration=TEXTS)
    model = octavo.compile(searchers.folder("clip"), recipe="int8-static", calibration=iter([*TEXTS, *IMAGES]))
    exact = searchers.model("clip").predict([TEXTS[0], IMAGES[0]], normalize=True)
    assert (np.multiply(model.predict([TEXTS[0], IMAGES[0]], normalize=True), exact).sum(axis=1) > 0.99).all()
