"""Octavo against every peer, taking turns, with accuracy beside each time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import pruned
from benchmarks.catalogue import CATALOGUE, Images, Sentences, Texts, Workload
from benchmarks.field import Entrant, Field, Loaded, Processes, Trial, finalists
from benchmarks.models import Setup, spread
from benchmarks.peers import PEERS, REFERENCE
from benchmarks.peers.source import Batch, Source
from benchmarks.results import OCTAVO, Result
from octavo.graph.ir import Array
from octavo.inspection.bench import multiply_adds
from octavo.support.noise import SignalAndNoise

PREDICT_MODELS = ("minilm", "e5", "reranker")

_LONG_INPUT_TOKENS = 4096  # from here on, each runtime races only in its fastest set-up at the shape before
_CHECKED_ITEMS = 16

Items = list[tuple[str, ...]]


def _decibels(expected: Array, found: Array) -> float:
    total = SignalAndNoise()
    total.add(expected, found)
    return total.decibels


def _batch(workload: Workload, source: Source) -> tuple[str, Batch]:
    match workload:
        case Images(count):
            paths = [row["image"] for row in source.setup.images()[::100][:count]]
            return f"{count} image{'s' * (count > 1)}", source.pixels(paths)
        case Sentences(count):
            return f"{count} sentences", source.encode([row["text"] for row in source.setup.rows("sst2")[:count]])
        case Texts(rows, tokens):
            paragraphs = [row["text"] for row in source.setup.rows("wikitext2") if len(row["text"]) > 900]
            each = max(3, tokens // 100)  # each paragraph has more than 100 tokens
            texts = [" ".join(paragraphs[each * row : each * (row + 1)]) for row in range(rows)]
            return f"{rows}x{tokens}", source.encode(texts, max_length=tokens)


def _run(loaded: Loaded, entrant: Entrant, batch: Batch) -> list[Array]:
    return loaded.runners[entrant.setting](batch)[: len(loaded.source.reference.outputs)]


def _multiply_adds(loaded: Loaded, batch: Batch) -> int:
    """Those of the real tokens."""
    assert loaded.model
    is_vision = loaded.source.reference.is_vision
    lengths = [0] * len(batch["pixel_values"]) if is_vision else batch["attention_mask"].sum(axis=1).tolist()
    return sum(sum(multiply_adds(loaded.model, {"batch": 1, "tokens": length})) for length in lengths)


def _fastest_of_each_runtime(field: Field, heat: Mapping[str, Trial]) -> list[Entrant]:
    """Retires the others, which also frees their memory. The reference stays, to measure accuracy against."""
    kept: dict[str, Entrant] = {}
    for engine, trial in heat.items():
        runtime = engine if engine in (OCTAVO, REFERENCE) else PEERS[engine].runtime
        if runtime not in kept:
            kept[runtime] = trial.entrant
        elif engine in field.engines:
            field.retire(engine, f"it trailed {kept[runtime].engine} at the shape before")
    return list(kept.values())


def race_run(name: str, setup: Setup, processes: Processes, limit: float) -> list[Result]:
    return _race_workloads(Source(name, setup), CATALOGUE[name].workloads, processes, limit)


def race_pruned(setup: Setup, processes: Processes, limit: float) -> list[Result]:
    """The models that benchmarks.pruning has made, against the peers' dense ones."""
    results = []
    for label in pruned.RACED:
        name, reference = pruned.CASES[label].model, CATALOGUE[pruned.CASES[label].model]
        if (record := pruned.record_of(label, setup)) is None:
            print(f"{label} is left out: `make pruning` has not made it.", flush=True)
            continue
        workloads = reference.workloads if reference.is_vision else (Texts(1, 128), Texts(8, 128))
        found = _race_workloads(Source(name, setup), workloads, processes, limit, pruned.file_of(label, setup))
        title = f"{name}, pruned {record.removed:.0%} ({pruned.scores_in_words(label, setup)})"
        results += [replace(result, workload=f"{title}, {result.workload}") for result in found]
    return results


def _real(output: Array, batch: Batch) -> Array:
    """An output without its padding, if it has a row for each token."""
    mask = batch.get("attention_mask")
    return output[mask == 1] if mask is not None and output.shape[:2] == mask.shape else output


def _race_workloads(
    source: Source, workloads: Sequence[Workload], processes: Processes, limit: float, file: Path | None = None
) -> list[Result]:
    batches = [_batch(workload, source) for workload in workloads]
    field = Field(source, processes, batches[0][1], file)
    entrants, heat, results = field.entrants(field.engines), dict[str, Trial](), []
    for label, batch in batches:
        if heat and not source.reference.is_vision and batch["input_ids"].shape[1] >= _LONG_INPUT_TOKENS:
            entrants = _fastest_of_each_runtime(field, heat)
        heat = field.heat(entrants, _run, batch)
        final = field.final(heat, _run, batch)
        outputs = {engine: np.stack([_real(one, batch) for one in trial.output]) for engine, trial in heat.items()}
        expected = outputs.get(REFERENCE)
        results.append(
            Result(
                label,
                {engine: final.get(engine, trial.seconds) for engine, trial in heat.items()},
                [engine for engine in final if engine != OCTAVO],
                {engine: _decibels(expected, found) for engine, found in outputs.items() if expected is not None},
                {engine: trial.entrant.describe() for engine, trial in heat.items()},
                dict(field.absent),
                field.call(OCTAVO, _multiply_adds, batch) / final[OCTAVO] / limit,
            )
        )
    return results


@dataclass(frozen=True)
class _Job:
    label: str
    items: Items
    batch_sizes: tuple[int, ...]  # those that each peer tries


def _jobs(setup: Setup) -> Iterator[_Job]:
    """One for each of `PREDICT_MODELS`."""
    squad = setup.rows("squad")
    paragraphs = spread(list(dict.fromkeys(row["context"] for row in squad)), 100)
    sentences: Items = [(row[field],) for row in setup.rows("stsb") for field in ("text", "text_pair")]
    yield _Job("MiniLM, all STS-B sentences", sentences, (1, 8, 32, 64))
    yield _Job("e5-small-v2, 100 paragraphs", [(f"passage: {paragraph}",) for paragraph in paragraphs], (1, 4, 8))
    yield _Job("reranker, 100 passages", [(squad[0]["question"], paragraph) for paragraph in paragraphs], (1, 4, 8))


def _predict(loaded: Loaded, entrant: Entrant, data: tuple[Items, int]) -> Array:
    """Peers do as sentence-transformers does: sort by length, tokenize by the batch, pool and normalize."""
    items, max_length = data
    if loaded.model:
        found = loaded.model.predict([item if len(item) == 2 else item[0] for item in items])
        return np.array([[result["score"]] for result in found] if loaded.model.task == "rerank" else found)
    order = np.argsort([-sum(map(len, item)) for item in items], kind="stable")
    parts, size = [], entrant.batch_size or 1
    for first in range(0, len(items), size):
        columns = zip(*(items[index] for index in order[first : first + size]), strict=True)
        batch = loaded.source.encode(*map(list, columns), max_length=max_length)
        output = loaded.runners[entrant.setting](batch)[0]
        if output.ndim == 3:
            output = np.einsum("bsf,bs->bf", output, batch["attention_mask"].astype(np.float32))
            output /= np.linalg.norm(output, axis=1, keepdims=True)
        parts.append(output)
    return np.concatenate(parts)[np.argsort(order)]


def _max_length(loaded: Loaded) -> int:
    assert loaded.model
    return loaded.model.max_length or 512


def _load_tokenizer(loaded: Loaded) -> None:
    loaded.source.encode(["a line"])


def _race_predict(name: str, job: _Job, setup: Setup, processes: Processes) -> Result:
    source = Source(name, setup)
    field = Field(source, processes, warm_up=source.encode(["a line"]))
    max_length = field.call(OCTAVO, _max_length)
    settings = field.entrants(engine for engine in field.engines if engine not in (REFERENCE, OCTAVO))
    for entrant in settings:
        field.call(entrant.engine, _load_tokenizer)

    # The heat is on one largest batch of middling length, and picks each peer's batch size too.
    count = max(job.batch_sizes)
    middling = sorted(job.items, key=lambda item: sum(map(len, item)))[(len(job.items) - count) // 2 :][:count]
    entrants = [entrant._replace(batch_size=size) for entrant in settings for size in job.batch_sizes]
    chosen = [trial.entrant for trial in finalists(field.heat(entrants, _predict, (middling, max_length)))]

    rehearsal = field.heat([*chosen, Entrant(OCTAVO)], _predict, (job.items, max_length))
    final = field.final(rehearsal, _predict, (job.items, max_length))
    checked = spread(list(range(len(job.items))), _CHECKED_ITEMS)
    expected = field.call(REFERENCE, _predict, Entrant(REFERENCE), ([job.items[i] for i in checked], max_length))
    return Result(
        job.label,
        {engine: final.get(engine, trial.seconds) for engine, trial in rehearsal.items()},
        [engine for engine in final if engine != OCTAVO],
        {engine: _decibels(expected, trial.output[checked]) for engine, trial in rehearsal.items()},
        {engine: trial.entrant.describe() for engine, trial in rehearsal.items()},
        {engine: "it trailed in the heat" for engine in field.engines if engine not in (*rehearsal, REFERENCE)}
        | field.absent,
    )


def race_predict(setup: Setup, processes: Processes) -> list[Result]:
    return [_race_predict(name, job, setup, processes) for name, job in zip(PREDICT_MODELS, _jobs(setup), strict=True)]
