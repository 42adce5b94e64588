"""Real checkpoints, compiled by name with no options, against the libraries that they were made for."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest
import transformers
from checks import assert_close, assert_same_bits, decibels, plan_of, run_torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import octavo
from octavo.runtime.cpu import usable_isas

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error::octavo.AccuracyWarning")]

SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A gripping story, beautifully told.",
    "The soup was cold and the waiter was rude.",
    "Ferries leave Dover for Calais every hour, and the Red Cross has an office in Geneva.",
    "Honey bees tell each other where flowers are by dancing.",
]


@functools.lru_cache(maxsize=1)
def compiled(name, calibration=None):
    model = octavo.compile(name, calibration=calibration)
    assert plan_of(model).packing.skips_padding and all(step.native for step in plan_of(model).steps)
    return model


def test_squad_answers_in_a_small_file_with_the_same_bits_on_every_instruction_set(tmp_path, monkeypatch):
    model = compiled(SQUAD)
    model.save(tmp_path / "squad.octavo")
    assert (tmp_path / "squad.octavo").stat().st_size < 70e6
    item = {"question": "Where is it?", "context": "It is in Lyon."}
    long = {
        "question": "What is the password?",
        "context": " ".join(SENTENCES * 30) + " The password is marmalade. " + " ".join(SENTENCES * 5),
    }
    short_answer, long_answer = model.predict([item, long])
    assert (short_answer["answer"], long_answer["answer"]) == ("Lyon", "marmalade")
    for isa in usable_isas():
        monkeypatch.setenv("OCTAVO_ISA", isa)
        assert octavo.load(tmp_path / "squad.octavo", threads=1).predict([item]) == [short_answer]


def test_squad_in_float_and_int8_against_pytorch():
    source = transformers.AutoModelForQuestionAnswering.from_pretrained(SQUAD)
    inputs = transformers.AutoTokenizer.from_pretrained(SQUAD)(
        ["What happened?"] * 4, SENTENCES, padding=True, return_tensors="np"
    )
    expected, real = run_torch(source, inputs), inputs["attention_mask"] == 1
    exact, rounded = octavo.compile(SQUAD, recipe="float").run(inputs), compiled(SQUAD).run(inputs)
    for name in ("start_logits", "end_logits"):
        assert_close(exact[name][real], expected[name][real])
        assert decibels(rounded[name][real], expected[name][real]) > 30


@pytest.mark.slow
def test_sentiment():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    for ours, theirs in zip(
        compiled(name).predict(SENTENCES), transformers.pipeline("text-classification", name)(SENTENCES), strict=True
    ):
        assert ours == {"label": theirs["label"], "score": pytest.approx(theirs["score"], abs=0.02)}


@pytest.mark.slow
def test_entities():
    name = "dslim/bert-base-NER"
    expected = transformers.pipeline("token-classification", name, aggregation_strategy="simple")(SENTENCES[2])
    assert len(expected) >= 4
    assert compiled(name).predict(SENTENCES[2:3])[0] == [
        {**entity, "score": pytest.approx(entity["score"], abs=0.02)} for entity in expected
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "calibration"),
    [("distilbert/distilbert-base-uncased", None), ("FacebookAI/roberta-base", tuple(SENTENCES))],
)
def test_fill_mask(name, calibration):
    model, reference = compiled(name, calibration), transformers.pipeline("fill-mask", name)
    text = f"The capital of France is {reference.tokenizer.mask_token}."
    ours, theirs = model.predict([text])[0][0], reference(text)[0]
    assert (ours["token_str"], ours["score"]) == (theirs["token_str"], pytest.approx(theirs["score"], abs=0.08))
    assert model.max_length == 512


@pytest.mark.parametrize(
    "name", [pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.slow), MINILM]
)
def test_embedders(name):
    model, reference = compiled(name), SentenceTransformer(name)
    texts = [*SENTENCES, " ".join(SENTENCES * 20)]
    found = np.stack(model.predict(texts))
    assert (model.max_length, model.dimension) == (reference.max_seq_length, found.shape[1])
    assert decibels(found, reference.encode(texts)) > 22
    assert_same_bits(model.predict(texts[:1])[0], found[0])


@pytest.mark.slow
def test_a_cached_model_compiles_offline(tmp_path):
    expected = compiled(MINILM).predict(SENTENCES)
    command = [sys.executable, "-m", "octavo", "compile", MINILM, "-o", tmp_path / "offline.octavo"]
    done = subprocess.run(command, env={**os.environ, "HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and all(line.startswith("progress: ") for line in done.stderr.splitlines())
    assert_same_bits(octavo.load(tmp_path / "offline.octavo").predict(SENTENCES), expected)


@pytest.mark.slow
def test_reranker():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "how do bees communicate"
    ours, theirs = compiled(name).rank(query, SENTENCES), CrossEncoder(name).rank(query, SENTENCES)
    assert ours[0]["index"] == 3
    assert {entry["index"]: entry["score"] for entry in ours} == {
        entry["corpus_id"]: pytest.approx(entry["score"], abs=0.2) for entry in theirs
    }


def test_an_unknown_name_is_an_error_that_repeats_it():
    with pytest.raises(octavo.OctavoError, match="cannot find the model 'distilbert/no-such-model'"):
        octavo.compile("distilbert/no-such-model")
