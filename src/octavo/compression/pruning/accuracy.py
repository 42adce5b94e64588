"""What pruning cost, on rows that it did not train on."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from octavo.data.files import Row
from octavo.data.samples.comparison import Comparison
from octavo.inspection.evaluate import evaluate, has_labels
from octavo.jobs.scoring import predict_rows
from octavo.model import Model, entry_of
from octavo.tasks.registry import task_class

_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.1, 10, 400
_COMPARED_ROWS = 64


def hold_out(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """The rows to train on and those to measure on. With too few to spare any, all do both."""
    count = min(int(_HELD_OUT_SHARE * len(rows)), _MOST_HELD_OUT)
    count = count if count >= _FEWEST_HELD_OUT else 0
    held = set(random.Random(0).sample(range(len(rows)), count))
    return [row for place, row in enumerate(rows) if place not in held], [rows[i] for i in sorted(held)] or list(rows)


@dataclass(frozen=True)
class Measured:
    """A model's results on some rows. `scores` need labels, and `decisions` a task that picks one answer."""

    scores: dict[str, float]
    decisions: list[Any]

    def agreement(self, other: Measured) -> float | None:
        same = [ours == theirs for ours, theirs in zip(self.decisions, other.decisions, strict=True)]
        return 100 * sum(same) / len(same) if same else None


def measure(model: Model, rows: Sequence[Row]) -> Measured:
    decided, plain = task_class(model.task).decision_field, []

    def predict(items: Sequence[Row], **options: Any) -> list[Any]:
        results = list(predict_rows(model, items, options))
        if items is rows and not options:
            plain.extend(results)
        return results

    scores = evaluate(model, rows, predict).scores if has_labels(model, rows) else {}
    return Measured(scores, [result[decided] for result in plain or predict(rows)] if decided else [])


def signal_to_noise(model: Model, job: Any, rows: Sequence[Row]) -> float:
    samples = [sample.inputs for sample in job.reader.samples(rows[:_COMPARED_ROWS])]
    return Comparison(entry_of(model).engine, model.task, samples).decibels_as_copy_of(job.original)
