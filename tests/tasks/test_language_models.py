"""Decoders, and the encoders of encoder-decoders, against PyTorch."""

import json
import math
from unittest import mock

import numpy as np
import pytest
import sentence_transformers
import tiny
import torch
import transformers

import octavo
from octavo.tasks import language_modeling
from octavo.tasks.tokenizer import Tokens

TEXTS = [text for text in tiny.TEXTS[:-1] if text]


def save(built, folder):
    return tiny.save(built, folder, model_input_names=["input_ids", "attention_mask"])


@pytest.fixture(scope="module", params=["GPT2", "Llama"])
def decoder(request, tmp_path_factory):
    options = {} if request.param == "GPT2" else {"num_key_value_heads": 1}
    built = tiny.model("LMHeadModel" if request.param == "GPT2" else "ForCausalLM", request.param, **options)
    folder = save(built, tmp_path_factory.mktemp("decoder"))
    return built, folder, octavo.compile(folder, recipe="float")


def log_probabilities(built, ids):
    with torch.no_grad():
        scores = built(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return scores[range(len(scores)), ids[1:]].tolist()


def test_a_text_scores_as_the_models_own_loss(decoder):
    built, _, model = decoder
    assert model.task == "language-modeling"
    for text, found in zip(TEXTS, model.predict(TEXTS), strict=True):
        ids = tiny.tokenizer()(text, return_tensors="pt").input_ids
        loss, count = built(ids, labels=ids).loss.item(), ids.shape[1] - 1
        assert found == pytest.approx(
            {"log_probability": -loss * count, "tokens": count, "perplexity": math.exp(loss)}, rel=1e-4
        )


def test_a_prompt_is_only_context(decoder):
    built, _, model = decoder
    (found,) = model.predict(["on the mat"], prompt="the cat sat ")
    expected = log_probabilities(built, tiny.tokenizer()("the cat sat on the mat").input_ids)[3:]
    assert (found["tokens"], found["log_probability"]) == (4, pytest.approx(sum(expected), rel=1e-4))


def test_a_prompts_end_is_found_once_however_many_windows_there_are(decoder):
    _, _, model = decoder
    prompt, text = "the " * 50, "cat " * 50
    with mock.patch.object(Tokens, "span", autospec=True, side_effect=Tokens.span) as span:
        (found,) = model.predict([text], prompt=prompt, max_length=9)
    assert found["tokens"] == 51 and span.call_count == 52


def test_long_text_has_each_token_scored_once_in_windows_that_overlap_by_half(decoder):
    built, _, model = decoder
    first, *ids = tiny.tokenizer()(tiny.TEXTS[4]).input_ids
    expected = log_probabilities(built, [first, *ids[:8]])
    for start in range(4, len(ids) - 4, 4):
        expected += log_probabilities(built, [first, *ids[start : start + 8]])[4:]
    (found,) = model.predict([tiny.TEXTS[4]], max_length=9)
    assert (found["tokens"], found["log_probability"]) == (len(ids), pytest.approx(sum(expected), rel=1e-4))
    with pytest.raises(octavo.OctavoError, match="no room"):
        model.predict(["the cat"], max_length=2)


def test_eval_weighs_rows_by_their_tokens(decoder, cli, tmp_path):
    built, _, model = decoder
    model.save(tmp_path / "m.octavo")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in ["", *TEXTS]))
    report = json.loads(cli("eval", tmp_path / "m.octavo", tmp_path / "rows.jsonl", "--json").out)
    scores = [score for text in TEXTS for score in log_probabilities(built, tiny.tokenizer()(text).input_ids)]
    assert (report["metric"], report["perplexity"]) == ("perplexity", pytest.approx(np.exp(-np.mean(scores)), rel=1e-4))
    cli("run", tmp_path / "m.octavo", tmp_path / "rows.jsonl", "-o", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text("utf-8-sig").startswith("log_probability,tokens,perplexity")


def test_scores_have_the_same_bits_however_they_are_batched(tmp_path, monkeypatch):
    octavo.compile(save(tiny.model("LMHeadModel", "GPT2"), tmp_path)).save(tmp_path / "m.octavo")
    together = octavo.load(tmp_path / "m.octavo", threads=2).predict(tiny.TEXTS)
    monkeypatch.setenv("OCTAVO_ISA", "portable")
    monkeypatch.setattr(language_modeling, "_LOGITS_AT_ONCE", 5 * len(tiny.VOCABULARY))
    model = octavo.load(tmp_path / "m.octavo", threads=1)
    assert together == [model.predict([text])[0] for text in tiny.TEXTS]


def test_a_decoder_embeds_as_in_sentence_transformers(decoder):
    _, folder, _ = decoder
    expected = sentence_transformers.SentenceTransformer(folder, device="cpu").encode(TEXTS, batch_size=1)
    found = octavo.compile(folder, task="embedding", recipe="float").predict(TEXTS)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_decoder_object_compiles_with_an_example_and_its_own_shapes():
    built, ids = tiny.model("LMHeadModel", "GPT2", num_hidden_layers=1), torch.arange(12).reshape(2, 6)
    model = octavo.compile(built, (ids,), recipe="float", dynamic_shapes=({0: torch.export.Dim.AUTO},))
    np.testing.assert_allclose(model.run((ids,))["logits"], built(ids).logits.detach(), atol=1e-4)


def test_a_model_that_sees_ahead_cannot_score_text(folders):
    with pytest.raises(octavo.OctavoError, match="see those after it"):
        octavo.compile(folders.folder("masked"), task="language-modeling")


def test_t5_embeds_with_its_encoder(tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=len(tiny.VOCABULARY), d_model=32, d_kv=8, d_ff=48, num_layers=1)
    built = transformers.T5ForConditionalGeneration(config).eval()
    states = [built.encoder(tiny.tokenizer()(text, return_tensors="pt").input_ids)[0] for text in TEXTS]
    for model in (
        octavo.compile(save(built, tmp_path), recipe="float"),
        octavo.compile(built.get_encoder(), tokenizer=tiny.tokenizer(), recipe="float"),
    ):
        np.testing.assert_allclose(model.predict(TEXTS), [own[0].mean(0).detach() for own in states], atol=1e-4)


def test_whisper_compiles_as_its_encoder(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.WhisperConfig(num_mel_bins=10, max_source_positions=15, **sizes)
    built, features = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(3, 10, 30)
    model = octavo.compile(save(built, tmp_path), recipe="float")
    assert (model.task, model.inputs) == (None, ["input_features"])
    expected = built.get_encoder()(features).last_hidden_state.detach()
    np.testing.assert_allclose(model.run((features,))["last_hidden_state"], expected, atol=1e-4)
