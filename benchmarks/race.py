"""Octavo against every peer, taking turns in one process, with accuracy beside each time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from benchmarks.models import Setup, print_markdown, spread
from benchmarks.peers import REFERENCE, Batch, Runner, Source, load_peers
from octavo.analysis.bench import multiply_adds
from octavo.analysis.metrics import SignalAndNoise
from octavo.analysis.timing import time_in_turns
from octavo.graph.ir import Array
from octavo.runtime.cpu import measure_int8_limit

OCTAVO = "Octavo"
SHAPES = [(1, 16), (1, 32), (1, 77), (1, 128), (3, 53), (1, 384), (8, 128)]
PEER_BATCH_SIZES = (1, 8, 32)


@dataclass(frozen=True)
class Result:
    workload: str
    seconds: Mapping[str, float]
    decibels: Mapping[str, float]
    share_of_limit: float | None = None

    @property
    def best_peer(self) -> str:
        return min((name for name in self.seconds if name != OCTAVO), key=self.seconds.__getitem__)

    @property
    def lead(self) -> float:
        return self.seconds[self.best_peer] / self.seconds[OCTAVO]


def _decibels(expected: Array, found: Array) -> float:
    total = SignalAndNoise()
    total.add(expected, found)
    return total.decibels


def _batches(source: Source, setup: Setup) -> Iterator[tuple[str, Batch]]:
    """Real text cut to each shape, with no padding, and then real sentences padded to the longest."""
    paragraphs = [row["text"] for row in setup.rows("wikitext2") if len(row["text"]) > 900]
    for rows, tokens in SHAPES:
        texts = [" ".join(paragraphs[3 * row : 3 * row + 3]) for row in range(rows)]
        yield f"{rows}x{tokens}", source.encode(texts, max_length=tokens)
    yield "32 sentences", source.encode([row["text"] for row in setup.rows("sst2")[:32]])


def race_run(name: str, setup: Setup) -> list[Result]:
    source, model = Source(name), setup.octavo(name)
    runners = load_peers(source, setup) | {OCTAVO: lambda batch: list(model.run(batch).values())}
    results = []
    for label, batch in _batches(source, setup):
        real = batch["attention_mask"] == 1
        outputs = {
            runner: np.stack([output[real] for output in run(batch)[: len(source.outputs)]])
            for runner, run in runners.items()
        }
        seconds = time_in_turns(
            {runner: functools.partial(run, batch) for runner, run in runners.items()}, least_calls=1
        )
        work = sum(sum(multiply_adds(model, {"batch": 1, "tokens": int(length)})) for length in real.sum(axis=1))
        share = work / seconds[OCTAVO] / measure_int8_limit(model.isa, model.threads)
        results.append(
            Result(
                label,
                seconds,
                {runner: _decibels(outputs[REFERENCE], found) for runner, found in outputs.items()},
                share,
            )
        )
    return results


def _peer_predict(source: Source, run: Runner, items: list[tuple[str, ...]], batch_size: int, max_length: int) -> Array:
    """As sentence-transformers does it: sorted by length, tokenized by the batch, pooled and normalized."""
    order = np.argsort([-sum(map(len, item)) for item in items], kind="stable")
    parts = []
    for first in range(0, len(items), batch_size):
        batch = source.encode(
            *map(list, zip(*(items[index] for index in order[first : first + batch_size]), strict=True)),
            max_length=max_length,
        )
        output = run(batch)[0]
        if output.ndim == 3:
            output = np.einsum("bsf,bs->bf", output, batch["attention_mask"].astype(np.float32))
            output /= np.linalg.norm(output, axis=1, keepdims=True)
        parts.append(output)
    return np.concatenate(parts)[np.argsort(order)]


def _predict_workloads(setup: Setup) -> Iterator[tuple[str, str, list[tuple[str, ...]]]]:
    squad = setup.rows("squad")
    paragraphs = spread(list(dict.fromkeys(row["context"] for row in squad)), 100)
    yield (
        "minilm",
        "MiniLM, all STS-B sentences",
        [(row[field],) for row in setup.rows("stsb") for field in ("text", "text_pair")],
    )
    yield "e5", "e5-small-v2, 100 paragraphs", [(f"passage: {paragraph}",) for paragraph in paragraphs]
    yield "reranker", "reranker, 100 passages", [(squad[0]["question"], paragraph) for paragraph in paragraphs]


def _race_predict(name: str, label: str, items: list[tuple[str, ...]], setup: Setup) -> Result:
    source, model = Source(name), setup.octavo(name)
    peers = load_peers(source, setup)

    def peer(runner: str, batch_size: int, part: list[tuple[str, ...]]) -> Callable[[], Array]:
        return functools.partial(_peer_predict, source, peers[runner], part, batch_size, model.max_length or 512)

    def ours(part: list[tuple[str, ...]]) -> Array:
        found = model.predict([item if len(item) == 2 else item[0] for item in part])
        return np.array([[result["score"]] for result in found] if model.task == "rerank" else found)

    # A heat on 32 items of middling length picks each peer's best batch size, and the two peers for the final.
    heat = sorted(items, key=lambda item: sum(map(len, item)))[len(items) // 2 - 16 :][:32]
    entrants = {
        (runner, size): peer(runner, size, heat) for runner in peers if runner != REFERENCE for size in PEER_BATCH_SIZES
    }
    times = time_in_turns(entrants, rounds=1, turn_seconds=0.1, least_calls=1)
    best_sizes: dict[str, int] = {}
    for runner, size in sorted(times, key=times.__getitem__):
        best_sizes.setdefault(runner, size)
    finalists = list(best_sizes.items())[:2]

    calls = {runner: peer(runner, size, items) for runner, size in finalists} | {OCTAVO: functools.partial(ours, items)}
    seconds, sample = time_in_turns(calls, rounds=3, turn_seconds=0, least_calls=1), spread(items, 32)
    outputs = {runner: peer(runner, size, sample)() for runner, size in finalists} | {OCTAVO: ours(sample)}
    expected = peer(REFERENCE, 8, sample)()
    return Result(label, seconds, {runner: _decibels(expected, found) for runner, found in outputs.items()})


def race_predict(setup: Setup) -> list[Result]:
    return [_race_predict(*workload, setup) for workload in _predict_workloads(setup)]


def print_results(title: str, results: list[Result]) -> None:
    """Milliseconds, and in brackets the signal-to-noise in dB against PyTorch in float."""

    def cell(result: Result, runner: str) -> str:
        if runner not in result.seconds:
            return ""
        ms = 1000 * result.seconds[runner]
        return f"{ms:.{1 if ms < 100 else 0}f}" + ("" if runner == REFERENCE else f" ({result.decibels[runner]:.0f})")

    runners = [*dict.fromkeys(runner for result in results for runner in result.seconds if runner != OCTAVO), OCTAVO]
    rows = [
        [
            result.workload,
            *(cell(result, runner) for runner in runners),
            f"{result.lead:.2f}x",
            f"{result.share_of_limit:.0%}" if result.share_of_limit else "",
        ]
        for result in results
    ]
    print_markdown([title, *runners, "lead", "of limit"], rows)
