"""The pruned reference models, and the records of those that have been made."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.models import Setup


class Case(NamedTuple):
    model: str
    command: str


CASES = {
    "squad-blocks-50": Case("squad", "prune --sparsity 0.5 --minutes 0"),
    "squad-units-30": Case("squad", "prune --structure units --sparsity 0.3 --minutes 0"),
    "squad-blocks-80": Case("squad", "prune --sparsity 0.8 --minutes 12"),
    "squad-budget": Case("squad", "tune --prune --max-drop 1 --minutes 22"),
    "sst2-budget": Case("sst2", "tune --prune --max-drop 1 --minutes 7"),
    "reranker-budget": Case("reranker", "tune --prune --max-drop 1 --minutes 6"),
    "minilm-budget": Case("minilm", "tune --prune --min-sqnr 10 --minutes 4"),
    "vit-units-30": Case("vit", "prune --structure units --sparsity 0.3 --minutes 0"),
}
RACED = ("squad-budget", "sst2-budget", "reranker-budget", "minilm-budget", "vit-units-30")


class Record(msgspec.Struct):
    minutes: float
    removed: float
    scores: dict[str, float]


def file_of(label: str, setup: Setup) -> Path:
    (setup.cache / "pruned").mkdir(exist_ok=True)
    return setup.cache / "pruned" / f"{label}.octavo"


def record_of(label: str, setup: Setup) -> Record | None:
    """That of a case, or by a model's own name, the dense one's."""
    path = file_of(label, setup).with_suffix(".json")
    return msgspec.json.decode(path.read_bytes(), type=Record) if path.exists() else None


def save_record(label: str, record: Record, setup: Setup) -> None:
    file_of(label, setup).with_suffix(".json").write_bytes(msgspec.json.encode(record))


def scores_in_words(label: str, setup: Setup) -> str:
    """Those of a case that has been made, from the dense int8 model's to its own."""
    dense, own = record_of(CASES[label].model, setup), record_of(label, setup)
    assert dense and own
    return "; ".join(f"{metric} {dense.scores[metric]:.2f} to {points:.2f}" for metric, points in own.scores.items())
