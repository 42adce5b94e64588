"""A prompt and a seed give the same tokens and log-probabilities, however they are computed."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_generators as tiny
from checks import assert_close, assert_same_bits
from graphs import noise
from hypothesis import given, settings
from hypothesis import strategies as st

import octavo
from octavo import _core
from octavo.generation import generator, scheduler
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Input, Limits, Type
from octavo.graph.ops.attention import HALF_CASTS
from octavo.model import entry_of, generator_of
from octavo.runtime import Engine
from octavo.runtime.kv_cache import KvCache, Sequence
from octavo.runtime.step_plan import Batch

SHARED = {"max_new_tokens": 24, "logprobs": True, "eos_token_id": []}
WAYS = [SHARED, SHARED | {"do_sample": True, "seed": 3, "top_p": 0.9}, SHARED | {"num_beams": 3}]
MODELS = [("llama", "int8"), ("llama", "float"), ("t5", "int8")]
PROMPTS = [*tiny.TEXTS, tiny.TEXTS[3] + "and more", "ab " * 110 + "the " * 70]


def answers(model, prompts=PROMPTS, **more):
    return [model.generate(prompts, **way, **more) for way in WAYS]


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def alone(request, generators):
    """A way to load a model, and its answers for one prompt at a time, with nothing guessed or reused."""

    def load(threads=None):
        return generators.model(*request.param, threads)

    model, found = load(1), [[] for _ in WAYS]
    for way, results in zip(WAYS, found, strict=True):
        for prompt in PROMPTS:
            generator_of(model).scheduler.cache.clear()
            results += model.generate([prompt], speculate=False, **way)
    return load, found


def test_in_any_batch_and_from_cached_prefixes(alone):
    load, expected = alone
    model = load()
    assert answers(model) == expected
    assert answers(model, PROMPTS[::-1] * 2) == [results[::-1] * 2 for results in expected]
    assert answers(pickle.loads(pickle.dumps(model))) == expected


def test_on_every_instruction_set_and_number_of_threads(alone, isa, monkeypatch):
    load, expected = alone
    monkeypatch.setenv("OCTAVO_ISA", isa)
    for threads in (1,) if isa == "portable" else (2, 3):
        assert answers(load(threads), PROMPTS[-2:]) == [results[-2:] for results in expected]


def test_streamed(alone):
    load, expected = alone
    model = load()
    for way, results in zip(WAYS, expected, strict=True):
        assert ["".join(model.stream(prompt, **way)) for prompt in PROMPTS] == [result["text"] for result in results]


def test_in_small_chunks_and_a_cache_that_is_too_small_for_all(alone, monkeypatch):
    load, expected = alone
    model, released = load(), []
    for name, tokens in (("_CHUNK", 21), ("_CHUNK_BESIDE_OTHERS", 3)):
        monkeypatch.setattr(scheduler, name, tokens)
    monkeypatch.setenv(generator.CACHE_VARIABLE, str(75 * generator_of(model).plan.page_bytes))
    assert answers(model, PROMPTS * 3) == [results * 3 for results in expected]
    cache = generator_of(model).scheduler.cache
    assert cache.room == cache.capacity == 75

    many, way = [PROMPTS[0]] * 30, WAYS[1] | {"max_new_tokens": 100}
    searches = [generator_of(model).search(prompt, generator_of(model).options(way)) for prompt in many]
    for search in searches:
        search.release = lambda cache, own=search.release, search=search: (released.append(search), own(cache))
        generator_of(model).scheduler.submit(search)
    generator_of(model).scheduler.run_until(lambda: all(search.is_done for search in searches))
    assert len(released) > len(many), "none had to give its pages up"
    assert [search.result() for search in searches] == model.generate(many[:1], **way) * len(many)


def test_from_several_threads_at_once(alone):
    load, expected = alone
    model, start = load(), threading.Barrier(len(PROMPTS))

    def ask(prompt):
        start.wait()
        return [results[0] for results in answers(model, [prompt])]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(zip(*pool.map(ask, PROMPTS), strict=True)) == list(map(tuple, expected))


def test_guesses_and_prefixes_save_work_and_change_nothing(generators, monkeypatch):
    model, rows = generators.model("llama", "int8"), []
    plan = generator_of(model).plan
    monkeypatch.setattr(
        plan, "run", lambda batch, *rest, run=plan.run: (rows.append(len(batch.ids)), run(batch, *rest))
    )
    looping = SHARED | {"max_new_tokens": 60, "logit_bias": {40: 50, 41: 50}, "do_sample": True, "seed": 1}
    plain = model.generate([PROMPTS[3]], speculate=False, **looping)
    assert rows[0] > 100 and rows[1:] == [1] * 59
    rows.clear()
    assert model.generate([PROMPTS[3]], **looping) == plain
    assert rows[0] <= 16 + 7 and len(rows) < 55


@pytest.mark.parametrize("recipe", ["int8", "float", pytest.param("int4", marks=pytest.mark.slow)])
def test_decoding_has_the_bits_of_the_whole_pass(generators, recipe):
    model = generators.model("llama", recipe)
    assert {bool(node.casts) for node in model.graph.nodes_of("attention")} == {recipe != "float"}
    for prompt, result in zip(PROMPTS, model.generate(PROMPTS, **WAYS[1]), strict=True):
        ids, new = model.tokenizer.encode(prompt).ids, result["token_ids"]
        logits = model.run({"input_ids": [ids + new]})["logits"][0, len(ids) - 1 : -1]
        whole = [
            row[token] - np.float32(_core.log_sum_exp(model.isa, row)) for row, token in zip(logits, new, strict=True)
        ]
        assert whole == result["logprobs"]


def test_an_encoder_decoder_has_the_bits_of_its_whole_pass(generators):
    model = generators.model("t5", "int8")
    ids = model.tokenizer.encode(PROMPTS[3]).ids
    (result,) = model.generate([ids], **WAYS[1])
    states = model.run({"input_ids": [ids]})["last_hidden_state"]
    logits = entry_of(model, "decoder").plan.run(([[0, *result["token_ids"][:-1]]], states))["logits"][0]
    whole = [
        row[token] - np.float32(_core.log_sum_exp(model.isa, row))
        for row, token in zip(logits, result["token_ids"], strict=True)
    ]
    assert whole == result["logprobs"]


def attention_over_tables(heads, key_heads, depth, value_depth, halves, has_distances, has_key_bias, **attributes):
    """A decoder that is one attention, whose operands are looked up."""
    builder, tokens = Builder(), sizes.symbol("tokens")
    builder.limits = {"tokens": Limits(1, 300)}
    ids = builder.input("input_ids", Input(Type("int64", (1, tokens))))

    def looked_up(name, width):
        return builder.emit("embedding", ids, builder.constant(noise(name, 50, width), name), None)

    widths = {"query": heads * depth, "key": key_heads * depth, "value": key_heads * value_depth}
    bias = builder.reshape(builder.swap_axes(looked_up("bias", heads), 1, 2), (1, heads, 1, tokens))
    mixed = builder.emit(
        "attention",
        *(looked_up(name, width) for name, width in widths.items()),
        None,
        bias if has_key_bias else None,
        builder.constant(noise("distances", heads, 599), "distances") if has_distances else None,
        casts=HALF_CASTS if halves else {},
        **{"heads": heads, "key_heads": key_heads, "scale": 0.3, "causal": True, **attributes},
    )
    return builder.graph({"logits": mixed})


@settings(max_examples=25)
@given(data=st.data())
def test_cached_attention_of_any_shape_in_steps_of_any_size(isa, data):
    key_heads, flags = data.draw(st.integers(1, 3)), data.draw(st.tuples(*[st.booleans()] * 3))
    graph = attention_over_tables(
        key_heads * data.draw(st.integers(1, 5)),
        key_heads,
        *data.draw(st.tuples(*[st.sampled_from([1, 7, 16, 33, 80])] * 2)),
        *flags,
        window=data.draw(st.sampled_from([None, None, 0, 5, 40])),
        soft_cap=data.draw(st.sampled_from([0.0, 3.0])),
    )
    counts = data.draw(st.lists(st.sampled_from([1, 1, 2, 5, 12, 13, 30]), min_size=1, max_size=3))
    counts = [*data.draw(st.sampled_from([[], [200]])), *counts]
    ids = np.random.default_rng(0).integers(0, 50, (1, sum(counts)))
    whole = Engine(graph, 1, "portable").plan().run((ids,))["logits"][0]
    assert_close(whole, evaluate(graph, [graph.outputs["logits"]], {"input_ids": ids}, {"tokens": ids.size})[0][0])

    plan = Engine(graph, data.draw(st.integers(1, 4)), isa).step_plan()
    cache, sequence = KvCache(plan.page_bytes, 20 * plan.page_bytes), Sequence(ids[0].tolist())
    cache.memory.fill(0xFF)  # NaN, as another request might leave
    for count in counts:
        assert cache.reserve(sequence, sequence.stored + count)
        batch, found = Batch(), np.empty((count, whole.shape[1]), np.float32)
        batch.add(sequence, count, count)
        plan.run(batch, cache, found)
        assert_same_bits(found, whole[sequence.stored : sequence.stored + count])
        sequence.stored += count


def test_a_cache_of_float16_rounds_as_numpy_does(isa):
    edges = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (edges[:-1] + edges[1:]) / 2
    values = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), -edges, [65519.9, 65520, 1e9]])
    builder = Builder()
    value = builder.input("value", Input(Type("float32", (1, 1, len(values)))))
    one = builder.constant(np.ones((1, 1, 1), np.float32), "one")
    mixed = builder.emit(
        "attention", one, one, value, None, None, None, casts=HALF_CASTS, heads=1, key_heads=1, scale=1.0
    )
    found = Engine(builder.graph({"y": mixed}), 1, isa).plan().run((values[None, None].astype(np.float32),))["y"]
    with np.errstate(over="ignore"):
        assert np.array_equal(found.ravel(), values.astype(np.float32).astype(np.float16))


def test_a_rule_decides_the_width_of_the_cache(generators):
    def page_bytes(model):
        return generator_of(model).plan.page_bytes

    wide = octavo.Recipe("int8", [{"family": "attention", "keep_float": True}])
    model = octavo.compile(generators.source("llama"), recipe=wide)
    assert page_bytes(model) == page_bytes(generators.model()) == 2 * page_bytes(generators.model("llama", "int8"))
