"""Prunes real models as a user would, and scores them in int8 on whole dev sets. Each case is a part.

A case's model and scores are kept, and `make bench` then races it. All the cases take about an hour and a half.
"""

from __future__ import annotations

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import octavo
from benchmarks import accuracy
from benchmarks.models import MODELS, Setup, print_markdown, setup_from_arguments, spread
from benchmarks.pruned import CASES, Case, Record, file_of, record_of, save_record, scores_in_words
from benchmarks.results import machine
from octavo.runtime.signature import made_up_inputs
from octavo.support.timing import speed_up

Rows = list[dict[str, Any]]

_PAIRS, _CANDIDATES = 6000, 5


def _pairs(setup: Setup) -> Rows:
    """Training questions, each with one of the paragraphs that an embedder finds, as a reranker meets them."""
    rows, chance, embedder = setup.rows("squad-train")[:_PAIRS], random.Random(0), setup.octavo("minilm")
    paragraphs = list(dict.fromkeys(row["context"] for row in rows))
    queries, index = (np.stack(embedder.predict(texts)) for texts in ([row["question"] for row in rows], paragraphs))
    pairs = []
    for row, scores in zip(rows, queries @ index.T, strict=True):
        found = [paragraphs[place] for place in np.argsort(-scores)[:_CANDIDATES]]
        paragraph = chance.choice([row["context"], chance.choice(found)])
        pairs.append({"text": row["question"], "text_pair": paragraph, "label": int(paragraph == row["context"])})
    return pairs


def _general_text(setup: Setup) -> Rows:
    """Paragraphs and sentences, none of which is from STS-B or SQuAD."""
    paragraphs = [row for row in setup.rows("wikitext2") if len(row["text"]) > 100]
    tweets = [{"text": " ".join(row["tokens"])} for row in setup.rows("wnut17-train")]
    return [{"text": row["text"]} for row in (*paragraphs, *setup.rows("sst2-train"), *tweets)]


_DATA: dict[str, Callable[[Setup], Rows]] = {
    "squad": lambda setup: setup.rows("squad-train"),
    "sst2": lambda setup: setup.rows("sst2-train"),
    "reranker": _pairs,
    "minilm": _general_text,
    "vit": lambda setup: setup.images()[1::2],
}


def _scores(name: str, model: octavo.Model, setup: Setup) -> dict[str, float]:
    if name == "reranker":
        return {"nDCG@10": accuracy.Search(setup).reranked(model)}
    if name == "minilm":
        search, original = accuracy.Search(setup), setup.octavo(name, "float")
        found = {"search": search.points(model, model), "on the old index": search.points(model, original)}
        return {"STS-B": accuracy.task_metric(model, setup.rows("stsb"))[1], **found}
    return dict([accuracy.task_metric(model, setup.images()[::2] if name == "vit" else setup.rows(name))])


def _octavo(*arguments: object) -> dict[str, Any]:
    done = subprocess.run([sys.executable, "-m", "octavo", *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def _prune(label: str, case: Case, setup: Setup) -> Record:
    file, rows = file_of(label, setup), _DATA[case.model](setup)
    data, few = file.with_suffix(".jsonl"), file.with_suffix(".few.jsonl")
    for path, part in ((data, rows), (few, spread(rows, 16))):
        path.write_text("".join(json.dumps(row) + "\n" for row in part), encoding="utf-8")
    command, *flags = case.command.split()
    shared, began = [command, MODELS[case.model], data, *flags, "--threads", setup.threads, "--json"], time.monotonic()
    if command == "tune":
        report = _octavo(*shared, "-o", file)
    else:
        report = _octavo(*shared, "-o", file.with_suffix(""), "--eval", few)
    minutes = (time.monotonic() - began) / 60
    if command != "tune":
        octavo.compile(file.with_suffix("")).save(file)
    file.with_suffix(".report.json").write_text(json.dumps(report, indent=1))
    removed = report["removed" if command == "tune" else "sparsity"]
    return Record(minutes, removed, _scores(case.model, octavo.load(file, setup.threads), setup))


def _speed_over_dense(name: str, model: octavo.Model, setup: Setup) -> list[str]:
    dense = setup.octavo(name)
    inputs = (made_up_inputs(model.graph, {"batch": batch, "tokens": 128}) for batch in (1, 8))
    return [f"{speed_up(dense.run, model.run, [one], rounds=7, settling_seconds=0):.2f}x" for one in inputs]


def main() -> None:
    setup, table = setup_from_arguments(__doc__), []
    print(f"{machine(setup)}\n", flush=True)
    for label in filter(setup.wants, CASES):
        case, file = CASES[label], file_of(label, setup)
        if record_of(case.model, setup) is None:
            save_record(case.model, Record(0, 0, _scores(case.model, setup.octavo(case.model), setup)), setup)
        if (record := record_of(label, setup)) is None:
            save_record(label, record := _prune(label, case, setup), setup)
        scores = scores_in_words(label, setup)
        speeds = _speed_over_dense(case.model, octavo.load(file, setup.threads), setup)
        work = [f"`{case.command}`", f"{record.minutes:.0f}", f"{record.removed:.0%}"]
        table.append([case.model, *work, scores, *speeds, f"{file.stat().st_size / 1e6:.0f}"])
    print_markdown(["model", "command", "minutes", "removed", "dense int8 to pruned", "1x128", "8x128", "MB"], table)


if __name__ == "__main__":
    main()
