"""Random uses of a KV cache that has few pages, against the whole pass, which has no cache."""

import collections
import functools
from unittest import mock

import numpy as np
from checks import assert_same_bits
from graphs import noise

import octavo
from fuzz.generated import TOKENS
from fuzz.models import V2
from octavo import _core
from octavo.generation import scheduler
from octavo.generation.generator import Generator
from octavo.generation.prompts import PromptTooLongError
from octavo.graph.builder import Builder
from octavo.graph.ir import Input, Limits, Type
from octavo.graph.ops.attention import HALF_CASTS
from octavo.model import contents_of, entry_of, generator_of
from octavo.runtime import Engine
from octavo.runtime.cpu import usable_isas
from octavo.runtime.kv_cache import PAGE_TOKENS, KvCache, Sequence
from octavo.runtime.step_plan import Batch

LONGEST, VOCABULARY = 120, 30
LENGTHS = (1, 2, 5, PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1, 2 * PAGE_TOKENS, 2 * PAGE_TOKENS + 1, 50)


def any_tokens(chance, earlier):
    """They often start as earlier ones did, or have an earlier page in another place."""
    start = list(chance.choice(earlier or [[]]))[chance.choice((0, 0, 0, PAGE_TOKENS)) :][: chance.choice(LENGTHS)]
    added = chance.choice((0, 1, *LENGTHS)) or int(not start)
    return start + [chance.randrange(2, VOCABULARY) for _ in range(added)]


def any_decoder(chance):
    """Two layers of attention, so that a key depends on all the tokens before it."""
    builder, some = Builder(), chance.random
    builder.limits = {"tokens": Limits(1, LONGEST)}
    ids = builder.input("input_ids", Input(Type("int64", (1, TOKENS))))
    x = builder.emit("embedding", ids, builder.constant(noise(some(), VOCABULARY, 8)), None)
    for _ in range(2):
        key_heads, depth, value_depth = chance.randint(1, 3), *chance.choices((1, 7, 16, 33), k=2)
        heads, width = key_heads * chance.randint(1, 3), builder.shape(x)[-1]
        operands = [
            builder.emit("linear", x, builder.constant(noise(some(), columns, width) / np.float32(width**0.5)), None)
            for columns in (heads * depth, key_heads * depth, key_heads * value_depth)
        ]
        distances = builder.constant(noise(some(), heads, 2 * LONGEST - 1)) if some() < 0.3 else None
        options = {"heads": heads, "key_heads": key_heads, "scale": 0.3, "causal": True}
        options |= {"window": chance.choice((None, None, None, 0, 5, 40)), "soft_cap": chance.choice((0.0, 0.0, 3.0))}
        x = builder.emit(
            "attention", *operands, None, None, distances, casts=HALF_CASTS if some() < 0.5 else {}, **options
        )
    return builder.graph({"logits": x})


def check_books(cache, sequences):
    """Each page is had by some sequences, or is room, and is never both."""
    held = collections.Counter(page for sequence in sequences for page in sequence.pages)
    assert cache.room == cache.capacity - len(held)
    assert held == {page: count for page, count in enumerate(cache._owners) if count}
    assert sorted([*held, *cache._free, *cache._idle]) == list(range(len(cache._owners)))


def kv_pages(chance, _folder):
    """Starts, steps, forks and releases sequences in any order, on attention of any shape."""
    graph = any_decoder(chance)
    whole = Engine(graph, 1).plan()
    plan = Engine(graph, chance.randint(1, 3), chance.choice(usable_isas())).step_plan()
    cache = KvCache(plan.page_bytes, chance.choice((3, 5, 8, 16, 40)) * plan.page_bytes)
    cache.memory.fill(0xFF)  # NaN, as another request might leave
    live, earlier = [], []

    def step(sequences):
        batch, parts = Batch(), []
        for sequence in sequences:
            if sequence.stored == len(sequence.tokens) < LONGEST:
                sequence.tokens.append(chance.randrange(VOCABULARY))
            count = min(len(sequence.tokens) - sequence.stored, chance.choice(LENGTHS))
            if count and cache.reserve(sequence, sequence.stored + count):
                parts.append((sequence, count, picks := chance.choice((0, 1, 1, count))))
                batch.add(sequence, count, picks)
        found = np.empty((len(batch.picked), plan.vocabulary), np.float32)
        if parts:
            plan.run(batch, cache, found)
        for sequence, count, picks in parts:
            sequence.stored += count
            expected = whole.run(([list(sequence.tokens[: sequence.stored])],))["logits"][0]
            assert_same_bits(found[:picks], expected[len(expected) - picks :])
            found = found[picks:]
            cache.list_prefixes(sequence)
            earlier.append(list(sequence.tokens))

    for _ in range(chance.randint(10, 60)):
        roll = chance.random()
        if roll < 0.2 or not live:
            live.append(Sequence(any_tokens(chance, earlier)))
            cache.reuse_prefix(live[-1])
        elif roll < 0.3:
            live.append(cache.fork(chance.choice(live)))
        elif roll < 0.45:
            cache.release(sequence := live.pop(chance.randrange(len(live))))
            if chance.random() < 0.3:  # it is computed again
                live.append(sequence)
                cache.reuse_prefix(sequence)
        else:
            step(chance.sample(live, chance.randint(1, min(4, len(live)))))
        check_books(cache, live)


@functools.cache
def released(name, threads):
    return octavo.load(V2 / f"{name}.octavo", threads)


def new_generator(model, pages):
    """One with an empty cache of its own, on the model's plans."""
    contents = contents_of(model)
    generator = Generator(contents, {name: entry_of(model, name).engine for name in contents.entries})
    generator.plan = generator_of(model).plan
    generator.cache_bytes = pages * generator.plan.page_bytes
    return generator


def any_options(chance):
    way = chance.choice(({}, {"do_sample": True, "seed": 1}, {"num_beams": chance.randint(2, 4)}))
    # With few tokens to choose from, the text repeats itself, and so guesses are made.
    bias = chance.choice(({}, {"logit_bias": {5: 50, 6: 50}}))
    return {"max_new_tokens": chance.choice((1, 3, 10, 20)), "logprobs": True, **way, **bias}


def whole_pass_logprobs(model, prompt, new):
    if contents_of(model).has_decoder:
        settings = contents_of(model).generation
        states = model.run({"input_ids": [prompt]})[settings.encoder_output]
        ids = [settings.defaults["decoder_start_token_id"], *new[:-1]]
        logits = entry_of(model, "decoder").plan.run(([ids], states))["logits"][0]
    else:
        logits = model.run({"input_ids": [prompt + new[:-1]]})["logits"][0, len(prompt) - 1 :]
    return [row[token] - np.float32(_core.log_sum_exp(model.isa, row)) for row, token in zip(logits, new, strict=True)]


def kv_schedules(chance, _folder):
    """Submits and cancels searches between any two steps. Each that ends has what it would have had alone."""
    model = released(chance.choice(("llama", "llama", "bart")), chance.randint(1, 2))
    generator, searches, prompts = new_generator(model, chance.choice((6, 10, 16, 40))), [], []
    steps = generator.scheduler
    with mock.patch.multiple(scheduler, _CHUNK=chance.choice((7, 256)), _CHUNK_BESIDE_OTHERS=chance.choice((3, 96))):
        for _ in range(chance.randint(2, 8)):
            prompts.append(prompt := any_tokens(chance, prompts))
            try:
                search = generator.search(prompt, generator.options(options := any_options(chance)))
            except PromptTooLongError:
                continue
            searches.append((search, prompt, options))
            steps.submit(search)
            for _ in range(chance.choice((0, 0, 1, 3, 12))):
                steps._step()
                running = [one for search in steps._running for one in (*search.sequences, search.source) if one]
                check_books(steps.cache, running)
            if chance.random() < 0.25:
                steps.cancel(chance.choice(searches)[0])
        steps.run_until(lambda: steps.is_idle)
    check_books(steps.cache, [])
    for search, prompt, options in searches:
        assert search.is_done and bool(search.error) == search.is_cancelled, search.error
        if not search.is_cancelled:
            found = search.result()
            assert found["logprobs"] == whole_pass_logprobs(model, prompt, found["token_ids"])
            assert [found] == new_generator(model, 64).generate([prompt], options | {"speculate": False})
