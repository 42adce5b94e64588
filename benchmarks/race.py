"""Octavo against every peer, taking turns, with accuracy beside each time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.isolation import Isolated, time_isolated
from benchmarks.models import Setup, print_markdown, spread
from benchmarks.peers import REFERENCE, Batch, Runner, Source, build_peers, load_peer, peer_names, suits
from octavo.graph.ir import Array
from octavo.inspection.bench import multiply_adds
from octavo.support.noise import SignalAndNoise

OCTAVO = "Octavo"
SHAPES = [(1, 16), (1, 32), (1, 77), (1, 128), (3, 53), (1, 384), (8, 128)]
PEER_BATCH_SIZES = (1, 8, 32)

Processes = Mapping[str, Isolated]
Items = list[tuple[str, ...]]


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
    if source.is_vision:
        paths = [row["image"] for row in setup.images()[::100]]
        yield from ((f"{count} image{'s' * (count > 1)}", source.pixels(paths[:count])) for count in (1, 8))
        return
    paragraphs = [row["text"] for row in setup.rows("wikitext2") if len(row["text"]) > 900]
    for rows, tokens in SHAPES:
        texts = [" ".join(paragraphs[3 * row : 3 * row + 3]) for row in range(rows)]
        yield f"{rows}x{tokens}", source.encode(texts, max_length=tokens)
    yield "32 sentences", source.encode([row["text"] for row in setup.rows("sst2")[:32]])


@contextlib.contextmanager
def engine_processes() -> Iterator[Processes]:
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(contextlib.closing(Isolated(name))) for name in (*peer_names(), OCTAVO)}


def _load(engine: str, name: str, setup: Setup) -> tuple[Source, Any]:
    source = Source(name)
    return source, setup.octavo(name) if engine == OCTAVO else load_peer(engine, source, setup)


def _load_everywhere(name: str, setup: Setup, processes: Processes) -> Source:
    build_peers(source := Source(name), setup)
    for engine, process in processes.items():
        if suits(engine, source):
            process.load(_load, engine, name, setup)
    return source


def _run(loaded: tuple[Source, Any], batch: Batch) -> list[Array]:
    engine = loaded[1]
    return engine(batch) if callable(engine) else list(engine.run(batch).values())


def race_run(name: str, setup: Setup, processes: Processes, limit: float) -> list[Result]:
    model, source = setup.octavo(name), _load_everywhere(name, setup, processes)
    results, processes = [], {engine: process for engine, process in processes.items() if suits(engine, source)}
    for label, batch in _batches(source, setup):
        real: Any = ... if source.is_vision else batch["attention_mask"] == 1
        outputs = {
            engine: np.stack([output[real] for output in process.call(_run, batch)[: len(source.outputs)]])
            for engine, process in processes.items()
        }
        seconds = time_isolated({engine: (process, _run, batch) for engine, process in processes.items()}, 9, 0.2)
        lengths = [0] * len(batch["pixel_values"]) if source.is_vision else real.sum(axis=1).tolist()
        work = sum(sum(multiply_adds(model, {"batch": 1, "tokens": length})) for length in lengths)
        share = work / seconds[OCTAVO] / limit
        results.append(
            Result(
                label,
                seconds,
                {runner: _decibels(outputs[REFERENCE], found) for runner, found in outputs.items()},
                share,
            )
        )
    return results


def _peer_predict(source: Source, run: Runner, items: Items, batch_size: int, max_length: int) -> Array:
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


def _predict_workloads(setup: Setup) -> Iterator[tuple[str, str, Items]]:
    squad = setup.rows("squad")
    paragraphs = spread(list(dict.fromkeys(row["context"] for row in squad)), 100)
    yield (
        "minilm",
        "MiniLM, all STS-B sentences",
        [(row[field],) for row in setup.rows("stsb") for field in ("text", "text_pair")],
    )
    yield "e5", "e5-small-v2, 100 paragraphs", [(f"passage: {paragraph}",) for paragraph in paragraphs]
    yield "reranker", "reranker, 100 passages", [(squad[0]["question"], paragraph) for paragraph in paragraphs]


def _predict(loaded: tuple[Source, Any], items: Items, batch_size: int, max_length: int) -> Array:
    source, engine = loaded
    if callable(engine):
        return _peer_predict(source, engine, items, batch_size, max_length)
    found = engine.predict([item if len(item) == 2 else item[0] for item in items])
    return np.array([[result["score"]] for result in found] if engine.task == "rerank" else found)


def _race_predict(name: str, label: str, items: Items, setup: Setup, processes: Processes) -> Result:
    max_length = setup.octavo(name).max_length or 512
    _load_everywhere(name, setup, processes)

    def call(engine: str, batch_size: int, part: Items) -> tuple[Any, ...]:
        return processes[engine], _predict, part, batch_size, max_length

    # A heat on 32 items of middling length picks each peer's best batch size, and the two peers for the final.
    heat = sorted(items, key=lambda item: sum(map(len, item)))[len(items) // 2 - 16 :][:32]
    peers = [engine for engine in processes if engine not in (REFERENCE, OCTAVO)]
    times = time_isolated({(peer, size): call(peer, size, heat) for peer in peers for size in PEER_BATCH_SIZES}, 3, 0)
    best_sizes: dict[str, int] = {}
    for peer, size in sorted(times, key=times.__getitem__):
        best_sizes.setdefault(peer, size)
    finalists = [*list(best_sizes.items())[:2], (OCTAVO, 0)]

    seconds = time_isolated({engine: call(engine, size, items) for engine, size in finalists}, 3, 0)
    expected, *outputs = (Isolated.call(*call(*entrant, spread(items, 32))) for entrant in [(REFERENCE, 8), *finalists])
    return Result(
        label, seconds, {engine: _decibels(expected, output) for engine, output in zip(seconds, outputs, strict=True)}
    )


def race_predict(setup: Setup, processes: Processes) -> list[Result]:
    return [_race_predict(*workload, setup, processes) for workload in _predict_workloads(setup)]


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
