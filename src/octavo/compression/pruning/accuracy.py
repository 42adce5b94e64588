"""What pruning cost, on rows that it did not train on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from octavo.compression.training.data import PartedData
from octavo.compression.training.progress import Progress
from octavo.data.files import Row
from octavo.data.samples.comparison import Comparison
from octavo.errors import OctavoError
from octavo.inspection.evaluate import evaluate, has_labels
from octavo.jobs.scoring import predict_rows
from octavo.model import Model, entry_of
from octavo.tasks.registry import task_class

_MOST_ROWS, _COMPARED_ROWS = 400, 64


@dataclass(frozen=True)
class Result:
    """Scores need labels, and `same_answer`, in percent, a task that picks one answer."""

    rows: int
    before: dict[str, float]
    after: dict[str, float]
    same_answer: float | None
    sqnr: float


class BeforeAndAfter:
    """Measures on the rows of `other` data if there is any, and else on those that `data` holds out."""

    def __init__(self, original: Model, data: PartedData, other: Any, progress: Progress) -> None:
        self._original, self._data, self._progress = original, data, progress
        self._other = list(data.reader.items(other)) if other else None
        if self._other == []:
            raise OctavoError("the data to measure on has no rows")

    def measure_original(self) -> None:
        """Comes first, so that a fault in the labels shows before the long part."""
        self._progress.start("Measuring the original")
        self._rows = self._other or self._data.held_out[:_MOST_ROWS]
        self._before = _scores_and_decisions(self._original, self._rows)

    def against(self, pruned: Model) -> Result:
        self._progress.until = 0
        self._progress.start("Measuring the pruned model")
        (before, expected), (after, found) = self._before, _scores_and_decisions(pruned, self._rows)
        same = [ours == theirs for ours, theirs in zip(found, expected, strict=True)]
        items = [one for row in self._rows[:_COMPARED_ROWS] for one in self._data.inputs_in(row)]
        samples = [sample.inputs for sample in self._data.reader.samples(items)]
        sqnr = Comparison(entry_of(pruned).engine, pruned.task, samples).decibels_as_copy_of(self._original.run)
        return Result(len(self._rows), before, after, 100 * sum(same) / len(same) if same else None, sqnr)


def _scores_and_decisions(model: Model, rows: Sequence[Row]) -> tuple[dict[str, float], list[Any]]:
    decided, plain = task_class(model.task).decision_field, []

    def predict(items: Sequence[Row], **options: Any) -> list[Any]:
        results = list(predict_rows(model, items, options))
        if items is rows and not options:
            plain.extend(results)
        return results

    # An image's label is its folder's name, which is no class if they all lie in one.
    is_one_folder = task_class(model.task).takes_images and len({str(row.fields.get("label")) for row in rows}) == 1
    scores = evaluate(model, rows, predict).scores if has_labels(model, rows) and not is_one_folder else {}
    return scores, [result[decided] for result in plain or predict(rows)] if decided else []
