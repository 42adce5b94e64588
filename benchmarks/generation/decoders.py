"""Decoders against llama.cpp: prefill, one stream and sixteen, with each engine's divergence from float."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from benchmarks.generation.engines import LlamaDecoder, OctavoDecoder
from benchmarks.isolation import Isolated
from benchmarks.models import Setup, print_markdown
from benchmarks.peers import llama_build
from octavo.compiler.fidelity import divergences
from octavo.graph.ir import Array

_PAIRS = {"int8": "Q8_0", "int4": "Q4_0"}
_ROUNDS, _SCORED_TEXTS, _SCORED_TOKENS = 5, 4, 256
_LONG_PREFILL = 4  # seconds, past which a setting gets fewer rounds


class Case(NamedTuple):
    title: str
    streams: int
    prompt: int
    steps: int  # with none, it is the prefill that is timed


_CASES = (
    Case("prefill of 512 tokens", 1, 512, 0),
    Case("one stream, from 16 tokens", 1, 16, 48),
    Case("one stream, from 1,500 tokens", 1, 1500, 48),
    Case("16 streams, from 32 tokens", 16, 32, 32),
)


def memory_bandwidth(threads: int) -> float:
    """Bytes a second that so many threads read from far more memory than any cache holds."""
    parts, rounds = _large_array(threads), 8
    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(lambda part: [part.max() for _ in range(rounds)], parts))
        return rounds * parts.nbytes / (time.perf_counter() - began)


@functools.cache
def _large_array(threads: int) -> Array:
    return np.ones((threads, (1 << 27) // threads), np.int64)


def _share_of_bandwidth(ours: Isolated, case: Case, text: list[int], threads: int) -> float:
    """A shared host's bandwidth changes from second to second, so it is measured right after each turn."""
    read = ours.call(OctavoDecoder.bytes_read, case.prompt + case.steps // 2)
    turns = (ours.call(_time, "", [text[: case.prompt]], case.steps) for _ in range(_ROUNDS))
    return statistics.median(read / turn.step / memory_bandwidth(threads) for turn in turns)


def _rates(engines: list[Isolated], case: Case, text: list[int]) -> list[tuple[float, str]]:
    """Each engine's median tokens a second in its best setting. Engines take turns, and poor settings drop out."""
    prompts = [text[start : start + case.prompt] for start in range(0, case.streams * case.prompt, case.prompt)]
    settings = [[one for one in engine.call(_settings) if case.streams > 1 or "," not in one] for engine in engines]
    rates = [defaultdict[str, list[float]](list) for _ in engines]
    for done in range(_ROUNDS):
        slowest = 0.0
        for engine, names, found in zip(engines, settings, rates, strict=True):
            for name in list(names):
                seconds = engine.call(_time, name, prompts, case.steps)
                found[name].append(case.streams / seconds.step if case.steps else case.prompt / seconds.prefill)
                slowest = max(slowest, seconds.prefill)
            names[:] = [name for name in names if max(found[name]) > 0.8 * max(map(max, found.values()))]
        if done >= 2 and slowest > _LONG_PREFILL:
            break
    return [max((statistics.median(runs), name) for name, runs in found.items()) for found in rates]


def _settings(engine: Any) -> list[str]:
    return engine.settings()


def _time(engine: Any, *arguments: Any) -> Any:
    return engine.time(*arguments)


def _logits(engine: Any, ids: list[int]) -> Any:
    return engine.logits(ids)


def race_decoder(setup: Setup, name: str) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(setup.location(name))
    text = tokenizer("".join(row["text"] for row in setup.rows("wikitext2")[:80]))["input_ids"]
    scored = [text[start * _SCORED_TOKENS : (start + 1) * _SCORED_TOKENS] for start in range(_SCORED_TEXTS)]
    exact = transformers.AutoModelForCausalLM.from_pretrained(setup.location(name), dtype=torch.float32)
    with torch.no_grad():
        expected = [exact(torch.tensor([ids])).logits[0].numpy() for ids in scored]
    del exact
    table, notes = [], []
    for recipe, kind in _PAIRS.items():
        with contextlib.closing(Isolated()) as ours, contextlib.closing(Isolated()) as theirs:
            ours.load(OctavoDecoder, setup.octavo_file(name, recipe), setup.threads)
            theirs.load(LlamaDecoder, setup, llama_build.gguf_file(setup, name, kind))
            kl = [
                np.mean(
                    [divergences(wanted, one.call(_logits, ids)) for ids, wanted in zip(scored, expected, strict=True)]
                )
                for one in (ours, theirs)
            ]
            for case in _CASES:
                (own, _), (other, setting) = _rates([ours, theirs], case, text)
                is_lone = case.streams == 1 and case.steps
                share = f"{_share_of_bandwidth(ours, case, text, setup.threads):.0%}" if is_lone else ""
                figures = f"{own:.1f}", f"{kl[0]:.4f}", f"{other:.1f}", f"{kl[1]:.4f}", setting, f"{own / other:.2f}x"
                table.append([f"`{recipe}`, {kind}", case.title, *figures, share])
            notes.append(f"{1e6 * ours.call(OctavoDecoder.python_seconds, text[:16], 48):.0f} µs with `{recipe}`")
    headers = "Octavo, tokens/s", "KL", "llama.cpp", "KL", "its best setting", "lead", "of memory's bandwidth"
    print_markdown([name, "work", *headers], table)
    print(f"Python's time for each token: {', '.join(notes)}.\n", flush=True)
