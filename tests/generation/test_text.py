"""Prompts, stop strings, streams, schemas and refusals."""

import gc
import json
from pathlib import Path

import jsonschema
import numpy as np
import pydantic
import pytest
import tiny_generators as tiny
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.generation.generator import CACHE_VARIABLE
from octavo.generation.text_stream import TextStream
from octavo.generation.token_bytes import token_bytes
from octavo.model import generator_of
from octavo.storage.task_settings import TaskSettings
from octavo.tasks.tokenizer import TextTokenizer


def with_byte_fallback():
    """As Llama 2's and Gemma's, whose decoder drops the space that starts a text."""
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    model = tokenizers.models.BPE({word: id for id, word in enumerate(words)}, [("▁", "a")], byte_fallback=True)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


TOKENIZERS = [
    TextTokenizer(TaskSettings(backend.to_str()))
    for backend in (tiny.tokenizer().backend_tokenizer, with_byte_fallback())
]
SOME_TEXT = st.text("ab é世🌍\n", max_size=30)


@pytest.fixture(scope="module")
def model(generators):
    return generators.model("llama", "int8")


@given(
    st.sampled_from(TOKENIZERS), SOME_TEXT, SOME_TEXT, st.lists(st.text("ab 世", min_size=1, max_size=3), max_size=2)
)
def test_pieces_are_whole_characters_and_end_before_the_first_stop(tokenizer, prompt, text, stops):
    stream, pieces = TextStream(tokenizer, stops, tokenizer.encode("b" + prompt).ids), []
    for token in tokenizer.encode(text).ids:
        pieces += [] if stream.has_stopped else [stream.add(token)]
    found = "".join([*pieces, stream.finish()])
    assert text.startswith(found) and not any(stop in found for stop in stops)
    assert stream.has_stopped == any(stop in text for stop in stops)
    assert text[len(found) :].startswith(tuple(stops)) if stream.has_stopped else found == text


@given(st.lists(st.sampled_from([" ", " ", "'", "n", "t", "s", "ve", "r", ".", "\n"])).map("".join))
def test_spaces_are_cleaned_up_as_transformers_does(text):
    stream = TextStream(TOKENIZERS[0], (), (), cleans_spaces=True)
    pieces = [*map(stream.add, TOKENIZERS[0].encode(text).ids), stream.finish()]
    assert "".join(pieces) == transformers.PreTrainedTokenizerFast.clean_up_tokenization(None, text)


@pytest.mark.parametrize("beams", [1, 2])
def test_an_end_token_is_in_the_ids_and_a_stop_string_is_not_in_the_text(model, beams):
    letters = {model.tokenizer.token_to_id(letter): 30 for letter in "cdefgh"}
    options = {"logit_bias": letters, "no_repeat_ngram_size": 2, "num_beams": beams, "max_new_tokens": 12}
    (whole,) = model.generate(["x"], **options)
    assert whole["finish_reason"] == "length" and len(whole["text"]) == len(whole["token_ids"]) == 12
    (stopped,) = model.generate(["x"], stop=list("cdefgh"), **options)
    assert (stopped["text"], len(stopped["token_ids"]), stopped["finish_reason"]) == ("", 1, "stop")
    if beams == 1:
        (stopped,) = model.generate(["x"], stop=whole["text"][5:7], **options)
        assert stopped == {"text": whole["text"][:5], "token_ids": whole["token_ids"][:7], "finish_reason": "stop"}
        (ended,) = model.generate(["x"], eos_token_id=whole["token_ids"][0], **options)
        assert ended == {"text": "", "token_ids": whole["token_ids"][:1], "finish_reason": "stop"}


def test_seeds(model):
    texts = [model.generate(["x"], do_sample=True, seed=seed)[0]["token_ids"] for seed in (1, 1, 2, -1, None, None)]
    assert texts[0] == texts[1] and len(set(map(tuple, texts))) == 5


class City(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=5)
    rivers: list[bool] = pydantic.Field(max_length=3)
    people: int = pydantic.Field(ge=0, le=99)


@pytest.mark.parametrize("schema", [City, {"enum": ["世界", 1.5, None]}])
def test_a_random_model_is_held_to_a_schema(model, schema):
    options = {"json_schema": schema, "do_sample": True, "max_new_tokens": 200, "seed": 1}
    results = model.generate([*tiny.TEXTS, tiny.CHAT], **options)
    for result in results:
        assert result["finish_reason"] == "stop" and result["token_ids"][-1] == tiny.END
        jsonschema.validate(
            json.loads(result["text"]), schema if isinstance(schema, dict) else schema.model_json_schema()
        )
    assert "".join(model.stream(tiny.CHAT, speculate=False, **options)) == results[-1]["text"]
    assert model.generate([tiny.CHAT], eos_token_id=[], **options)[0]["text"] == results[-1]["text"]


def test_a_schema_wins_over_settings_that_leave_it_no_token(model):
    options = {"json_schema": {"const": [1, 1, 1, 1]}, "no_repeat_ngram_size": 2, "forced_eos_token_id": tiny.END}
    (whole,), (cut,) = (model.generate(["x"], min_new_tokens=99, max_new_tokens=count, **options) for count in (30, 4))
    assert (whole["text"], cut["text"], cut["finish_reason"]) == ("[1, 1, 1, 1]", "[1, ", "length")


def test_a_beam_that_has_no_token_left_drops_out(model):
    others = [token for token in range(model.tokenizer.get_vocab_size()) if token not in (7, 8)]
    options = {"suppress_tokens": others, "bad_words_ids": [[7, 7], [7, 8]], "max_new_tokens": 5}
    assert model.generate(["x"], num_beams=4, **options)[0]["token_ids"][:4] == [8] * 4


@given(st.sampled_from(TOKENIZERS), SOME_TEXT)
def test_the_bytes_of_tokens_add_up_to_their_text(tokenizer, text):
    assert b"".join(token_bytes(tokenizer, token) for token in tokenizer.encode(text).ids) == text.encode()


def test_a_text_ends_where_the_models_positions_do(model):
    (result,) = model.generate([[5] * (tiny.POSITIONS - 3)], max_new_tokens=10**6, eos_token_id=[])
    assert (len(result["token_ids"]), result["finish_reason"]) == (3, "length")


def test_prompts_in_other_forms(model):
    expected = model.generate([[5, 6], [0]])
    assert model.generate(iter([np.array([5, 6]), ""]), max_new_tokens=np.int64(20), top_k=None) == expected
    assert model.generate(torch.tensor([[5, 6]]), pad_token_id=0) == expected[:1]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": None}]
    assert model.generate([parts]) == model.generate([tiny.CHAT[1:]])
    assert model.generate([]) == []


@pytest.mark.parametrize(
    ("items", "options", "cause"),
    [
        ("x", {}, "generate takes a list"),
        (tiny.CHAT, {}, "a list of their own"),
        (["x", 3], {}, "item 1: a prompt must be"),
        ([[5, 10**30]], {}, "outside the vocabulary"),
        ([[-1]], {}, "outside the vocabulary"),
        (["x y " * 10**5], {}, "has over 511 tokens"),
        ([[5] * tiny.POSITIONS], {}, "takes at most 511"),
        ([[{"role": "user"}]], {}, "needs a role and content"),
        ([[{"role": "user", "content": [{"type": "image_url"}]}]], {}, "not text"),
        (["x"], {"max_tokens": 3}, "Did you mean 'max_new_tokens'"),
        (["x"], {"max_new_tokens": 0}, "max_new_tokens has a wrong value"),
        (["x"], {"temperature": float("nan")}, "temperature has a wrong value"),
        (["x"], {"stop": ""}, "stop has a wrong value"),
        (["xyz"], {"max_length": 2}, "Give max_new_tokens"),
        (["x"], {"do_sample": True, "typical_p": 0.5}, "lacks the generation setting typical_p"),
        (["x"], {"do_sample": True, "num_beams": 2}, "beam search cannot sample"),
        (["x"], {"logit_bias": {10**6: 1}}, "outside the vocabulary"),
        (["x"], {"suppress_tokens": list(range(1000))}, "ruled out"),
        (["x"], {"suppress_tokens": list(range(1000)), "num_beams": 2}, "ruled out"),
        (["x"], {"json_schema": {"type": "nonsense"}}, "schema cannot be followed"),
        ([tiny.CHAT], {"chat_template_kwargs": {"messages": 1}}, "cannot set"),
        (["x"], {"tools": [{"name": "a"}]}, "go with chat messages"),
    ],
)
def test_a_refusal_names_its_cause_and_spoils_nothing(model, items, options, cause):
    expected = model.generate(["x"])
    beside = model.stream("x")
    first = next(beside)
    with pytest.raises(octavo.OctavoError, match=cause):
        model.generate(items, **options)
    assert first + "".join(beside) == expected[0]["text"]


def test_a_temperature_without_sampling_is_reported(model):
    with pytest.warns(UserWarning, match="without do_sample"):
        assert model.generate(["x"], temperature=2) == model.generate(["x"])


def test_an_answer_that_cannot_fit_the_cache_is_refused_at_once(generators, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, "20000")
    with pytest.raises(octavo.OctavoError, match=f"bytes of KV cache.*{CACHE_VARIABLE}"):
        generators.model().generate(["x"], max_new_tokens=400)


def test_a_stream_that_is_dropped_or_interrupted_frees_its_pages(generators, monkeypatch):
    model = generators.model()
    scheduler, expected = generator_of(model).scheduler, model.generate(["y"])
    next(model.stream("x", max_new_tokens=400, eos_token_id=[]))
    gc.collect()
    assert scheduler.cache.bytes_in_use
    assert model.generate(["y"]) == expected and not scheduler.cache.bytes_in_use

    def interrupt(*_):
        raise KeyboardInterrupt

    beside = model.stream("y")
    first = next(beside)
    for owner, name in ((generator_of(model).plan, "run"), (scheduler, "_advance")):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, interrupt)
            model.generate(["x"] * 100)
        assert name != "run" or first + "".join(beside) == expected[0]["text"]
        assert model.generate(["y"]) == expected and scheduler.is_idle and not scheduler.cache.bytes_in_use


class Decoder(torch.nn.Module):
    def __init__(self, mix):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.mix = torch.nn.Embedding(30, 8), torch.nn.Linear(8, 30), mix
        self.places = torch.nn.Parameter(torch.randn(40, 8))

    def forward(self, input_ids):
        return self.head(self.mix(self.table(input_ids) + self.places[: input_ids.shape[1]]))


def compiled(mix):
    shapes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},)
    return octavo.compile(Decoder(mix), (torch.randint(30, (2, 5)),), dynamic_shapes=shapes, recipe="float")


def attend(x, is_causal=True):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=is_causal)


def test_a_module_of_ones_own_generates():
    ids = [3, 4]
    for _ in range(20):
        ids.append(int(Decoder(attend)(torch.tensor([ids]))[0, -1].argmax()))
    with pytest.warns(octavo.SourceWarning, match="no token ends its text"):
        assert compiled(attend).generate([[3, 4]])[0]["token_ids"] == ids[2:]


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        (lambda x: attend(x, False), "lets a token see those after it"),
        (lambda x: x.cumsum(1), "cumsum .* mixes tokens outside causal attention"),
        (lambda x: x - x.amax(1, keepdim=True), "mixes tokens outside causal attention"),
        (lambda x: x * x.shape[1], "depends on the number of tokens"),
    ],
)
def test_a_failed_proof_says_why(mix, cause):
    with pytest.raises(octavo.OctavoError, match=f"cannot generate, because .*{cause}"):
        compiled(mix).generate([[3]])


def test_other_models_say_that_they_cannot_generate(embedder):
    with pytest.raises(octavo.OctavoError, match="compiled for embedding"):
        embedder.generate(["a"])


def test_a_decoder_of_the_first_release_generates():
    model = octavo.load(Path(__file__).parents[1] / "releases/v1/decoder.octavo")
    with pytest.warns(octavo.SourceWarning, match="no generation settings"):
        (result,) = model.generate([[5, 6]], max_new_tokens=4)
    logits = model.run({"input_ids": [[5, 6, *result["token_ids"]]]})["logits"][0]
    assert logits[1:-1].argmax(1).tolist() == result["token_ids"]


@pytest.mark.slow
def test_an_encoder_decoder_still_embeds_and_takes_rules_for_either_half(generators):
    rules = [{"module": "encoder.block.0", "keep_float": True}, {"module": "lm_head", "keep_float": True}]
    recipe = octavo.Recipe("int8", rules)
    whole = octavo.compile(generators.folder("t5"), recipe=recipe)
    with pytest.warns(octavo.SourceWarning, match="only its encoder"):
        alone = octavo.compile(generators.folder("t5"), recipe=octavo.Recipe("int8", rules[:1]), task="embedding")
    assert whole.task == "embedding" and np.array_equal(whole.predict(tiny.TEXTS), alone.predict(tiny.TEXTS))
    assert not generator_of(whole).plan.step.graph.nodes[-1].casts
