"""In float, the tokens are those of transformers' own `generate`."""

import copy

import numpy as np
import pytest
import scipy.stats
import tiny_generators as tiny
import torch
import transformers

import octavo
from benchmarks import sweep
from benchmarks.sweep import library_tokens
from octavo import _core

SETTINGS = [
    {},
    {"max_length": 110},
    {"max_new_tokens": 30, "repetition_penalty": 1.4, "no_repeat_ngram_size": 2},
    {"eos_token_id": list(range(1, 120)), "min_new_tokens": 6},
    {"max_new_tokens": 9, "forced_eos_token_id": 7, "forced_bos_token_id": 9, "suppress_tokens": list(range(10, 150))},
    {"begin_suppress_tokens": list(range(200)), "encoder_no_repeat_ngram_size": 1},
    {"bad_words_ids": [[first, first + 1] for first in range(200)] + [[token] for token in range(100, 200)]},
    {"num_beams": 4},
    {"num_beams": 3, "eos_token_id": list(range(20, 40)), "length_penalty": 2.0},
    {"num_beams": 3, "eos_token_id": list(range(20, 40)), "length_penalty": 0.5, "early_stopping": True},
    {"num_beams": 2, "eos_token_id": list(range(20, 40)), "early_stopping": "never", "min_new_tokens": 3},
    {"num_beams": 4, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "renormalize_logits": True},
]


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


# Beside Llama, one for each way to give positions or to shape attention. `make sweep` does the same for every decoder.
@pytest.mark.parametrize(
    "name", ["bloom", "gemma2", "opt", *(slow(name) for name in ("falcon", "gpt_neo", "gptj", "xglm"))]
)
def test_a_decoder_of_the_sweep(name):
    assert sweep.generates(sweep.small_generator(name)) == ""


@pytest.mark.parametrize("kind", ["llama", "t5", slow("bart")])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_setting(generators, kind):
    model, source = generators.model(kind), generators.source(kind)
    prompts = [model.tokenizer.encode(text).ids for text in tiny.TEXTS[:3]]
    for settings in SETTINGS:
        found = [result["token_ids"] for result in model.generate(prompts, **settings)]
        assert found == [library_tokens(source, prompt, **settings) for prompt in prompts], settings


def test_the_defaults_are_the_models_own(generators, tmp_path):
    source = copy.deepcopy(generators.source("llama"))
    source.generation_config.update(num_beams=2, max_new_tokens=7, no_repeat_ngram_size=1, eos_token_id=[1, 50])
    octavo.compile(source, recipe="float").save(tmp_path / "own.octavo")
    model, prompt = octavo.load(tmp_path / "own.octavo"), [5, 6, 7]
    for settings in ({}, {"num_beams": 1}, {"max_new_tokens": 3}):
        (result,) = model.generate([prompt], **settings)
        assert result["token_ids"] == library_tokens(source, prompt, **settings) and result["text"] is None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["marian", "bart"])
def test_an_encoder_decoder_that_is_given_as_a_module(generators, kind):
    source = generators.source(kind)
    (result,) = octavo.compile(source, recipe="float").generate([[5, 6, 7, 1]], num_beams=2)
    assert result["token_ids"] == library_tokens(source, [5, 6, 7, 1], num_beams=2)


def test_chat_text_and_log_probabilities(generators):
    model, source, tokenizer = generators.model(), generators.source("llama"), tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(tiny.CHAT, add_generation_prompt=True)["input_ids"]
    (result,) = model.generate([tiny.CHAT], logprobs=True, top_logprobs=3, repetition_penalty=1.5)
    ids = result["token_ids"]
    assert ids == library_tokens(source, prompt, repetition_penalty=1.5)
    assert result["text"] == tokenizer.decode(ids, skip_special_tokens=True)
    with torch.no_grad():
        expected = source(torch.tensor([prompt + ids[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    np.testing.assert_allclose(result["logprobs"], expected[range(len(ids)), ids], atol=1e-4)
    assert [[token for token, _ in top] for top in result["top_logprobs"]] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1, 0, 1, 0),
        (0.6, 5, 1, 0),
        (1.5, 0, 0.7, 0),
        (0.8, 20, 0.8, 0),
        (1, 0, 1, 0.2),
        (2, 30, 0.9, 0.3),
        (1, 0, 0, 0),
    ],
)
def test_draws_have_the_distribution_that_transformers_filters_leave(temperature, top_k, top_p, min_p):
    scores = np.random.default_rng(1).normal(0, 1.5, 70).astype(np.float32)
    scores[np.argsort(-scores)[5]], scores[3] = np.sort(scores)[-5], -np.inf  # a tie at the edge of the top five
    filters = [
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k or 70),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = (
        transformers.LogitsProcessorList(filters)(None, torch.tensor(scores[None]))[0].double().softmax(0).numpy()
    )
    sampling, draws = _core.Sampling(temperature, top_k, top_p, min_p, 7), 20_000
    counts = np.bincount(
        [_core.draw_token("portable", scores, sampling, place) for place in range(draws)], minlength=70
    )
    kept = expected > 0
    assert not counts[~kept].any() and counts[expected > 1e-3].all()
    assert kept.sum() == 1 or scipy.stats.chisquare(counts[kept], draws * expected[kept]).pvalue > 1e-3
