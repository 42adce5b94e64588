"""Measures a model against a budget, on some of the user's data."""

from __future__ import annotations

import functools
import math
import numbers
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from octavo.compiler.check import Reference
from octavo.compiler.pipeline import Source
from octavo.data.files import Row
from octavo.data.samples.comparison import outputs_read
from octavo.data.samples.user_data import InputReader
from octavo.debugging.probe import output_rows
from octavo.debugging.statistics import Agreement
from octavo.debugging.subjects.graph_subject import GraphSubject
from octavo.debugging.subjects.opening import as_items, labelled
from octavo.debugging.subjects.subject import Arrays
from octavo.errors import OctavoError, blaming, positive_integer
from octavo.graph.ir import Array
from octavo.inspection.evaluate import evaluate
from octavo.jobs.scoring import predict_rows
from octavo.model import Model, entry_of
from octavo.runtime.signature import Signature
from octavo.storage.task_settings import EMBEDDING
from octavo.support.arrays import single_rows
from octavo.support.noise import worst_decibels
from octavo.tasks.registry import task_class

_REMEMBERED_BYTES = 1 << 30
_ROWS_FOR_NOISE, _ROWS_FOR_METRIC = 400, 2000
_TIMED_INPUTS, _TIMED_TOKENS = range(4, 33), 512
_NEARLY_ALL = 97  # points
UNCONFIRMED = "held-out data missed the budget and joined the search, so none is left to confirm the result"


class Case(NamedTuple):
    """One item of the data. `row` has its label, if the budget needs one."""

    number: int
    row: Row
    inputs: list[Arrays]


class Judge(Protocol):
    """Measures a model as one `figure`. Its `slack` is how far inside the budget that is."""

    def figure(self, model: Model, cases: Sequence[Case]) -> float: ...

    def slack(self, figure: float) -> float: ...

    def spent(self, figure: float) -> float:
        """The share of the budget that a figure uses, on a scale on which errors add up."""

    def spell(self, figure: float) -> str: ...

    def may_flatter(self, cases: Sequence[Case]) -> bool:
        """Whether new rows are likely to give a worse figure than these."""


def check_budget(max_drop: Any, min_sqnr: Any) -> None:
    if (max_drop is None) == (min_sqnr is None):
        raise OctavoError("give one budget: max_drop, in points on labelled data, or min_sqnr, in dB")
    budget = min_sqnr if max_drop is None else max_drop
    if not isinstance(budget, numbers.Real) or isinstance(budget, bool) or not math.isfinite(budget):
        raise OctavoError(f"the budget must be a number, not {budget!r:.40}")


def judged_outputs(plain: Model) -> list[str]:
    outputs = outputs_read(plain.outputs, plain.task)
    return [*outputs, EMBEDDING] if EMBEDDING in GraphSubject(plain).outputs else outputs


def judge_for(source: Source, plain: Model, max_drop: float | None, min_sqnr: float | None) -> Judge:
    """The judge of a budget. `plain` is the source, compiled in float."""
    if min_sqnr is not None:
        return NoiseJudge(min_sqnr, plain, source.reference(plain.threads)[0], judged_outputs(plain))
    return MetricJudge(max_drop or 0.0, plain)


def rows_to_draw(rows: int | None, max_drop: float | None) -> int:
    default = _ROWS_FOR_NOISE if max_drop is None else _ROWS_FOR_METRIC
    return default if rows is None else positive_integer("rows", rows)


def search_and_confirmations(cases: Sequence[Case]) -> list[int]:
    """Where the half to search on ends, and then each quarter that may confirm the result."""
    if len(cases) < 2:
        raise OctavoError(f"tune needs data to search on and data to hold out, and this has {len(cases)} rows")
    return sorted({len(cases) // 2, max(len(cases) // 2, 3 * len(cases) // 4), len(cases)})


def timed_inputs(cases: Sequence[Case]) -> Iterator[Arrays]:
    tokens = 0
    for count, inputs in enumerate(inputs for case in cases for inputs in case.inputs):
        if count >= _TIMED_INPUTS.start and (count not in _TIMED_INPUTS or tokens >= _TIMED_TOKENS):
            return
        first = next(iter(inputs.values()))
        tokens += first.size if first.dtype.kind != "f" else first.size // max(first.shape[-1:] or (1,))
        yield inputs


def draw_cases(model: Model, data: Any, most: int) -> list[Case]:
    """A uniform sample of the data in a fixed random order, since files are often sorted."""
    reader, chance = InputReader(model.graph, entry_of(model).settings, "tuning"), random.Random(0)
    items = reader.items(as_items(data))
    drawn: list[tuple[int, Any]] = []
    for index, item in enumerate(items):
        if (place := index if index < most else chance.randrange(index + 1)) < most:
            drawn[place : place + 1] = [(index, item)]
    signature = Signature(model.graph.extract(model.graph.outputs))
    cases: list[Case] = []
    for index, item in drawn:
        row, inputs = _row_and_inputs(model, item, f"tuning sample {index}")
        samples = reader.samples_of(Row(row.where, inputs) if isinstance(item, Row) else inputs, index)
        bound: list[Arrays] = [
            dict(zip(model.inputs, signature.bind(sample.inputs)[0], strict=True)) for sample in samples
        ]
        for case_row, batches in _rows_apart(row, bound) if reader.splits_batches else [(row, bound)]:
            cases.append(Case(len(cases), case_row, batches))
    chance.shuffle(cases)
    return cases[:most] if len(drawn) >= most else cases


def _row_and_inputs(model: Model, item: Any, where: str) -> tuple[Row, Any]:
    row = item if isinstance(item, Row) else Row.of(where, item) if isinstance(item, Mapping) else Row(where, {})
    if model.task is not None:
        asks = task_class(model.task).embeds and "text" not in row.fields and "question" in row.fields
        return row, {"text": row.fields["question"]} if asks else row.fields or item
    inputs, label = labelled(item.fields if isinstance(item, Row) else item, model.inputs)
    return Row(row.where, {"label": label}), inputs


def _rows_apart(row: Row, parts: list[Arrays]) -> Iterable[tuple[Row, list[Arrays]]]:
    """Splits batches into single rows with their labels, so that even one batch has some rows to hold out."""
    singles = [single for part in parts for single in single_rows(part)]
    if (count := len(singles)) == 1:
        return [(row, parts)]
    labels = np.ravel(row.fields["label"]).tolist() if row.fields.get("label") is not None else [None] * count
    if len(labels) != count:
        raise OctavoError(f"{row.where} has {count} rows, and {len(labels)} labels")
    return [(Row(row.where, {"label": label}), [single]) for label, single in zip(labels, singles, strict=True)]


class NoiseJudge:
    """The worst signal-to-noise of some outputs against the source's, or the float graph's where it has none."""

    def __init__(self, least: float, plain: Model, source: Reference, outputs: Sequence[str]) -> None:
        self._least, self._plain, self._source = least, GraphSubject(plain), source
        self._values = {name: self._plain.outputs[name] for name in outputs}
        self._expected: dict[tuple[int, int], Arrays] = {}
        self._bytes = 0

    def _seen(self, key: tuple[int, int], inputs: Arrays) -> Arrays:
        if key in self._expected:
            return self._expected[key]
        values = self._values
        seen = dict(self._plain.observe(inputs, list(values.values())))
        with blaming("the source model fails on the data", Exception):
            theirs = self._source(inputs)
        seen |= {value: theirs[name].reshape(seen[value].shape) for name, value in values.items() if name in theirs}
        self._bytes += sum(array.nbytes for array in seen.values())
        if self._bytes < _REMEMBERED_BYTES:
            self._expected[key] = seen
        return seen

    def figure(self, model: Model, cases: Sequence[Case]) -> float:
        return worst_decibels(self._results(model, cases), Agreement)

    def _results(self, model: Model, cases: Sequence[Case]) -> Iterator[tuple[str, Array, Array]]:
        plan = entry_of(model).engine.plan(self._values)
        for case in cases:
            for place, inputs in enumerate(case.inputs):
                seen, found = self._seen((case.number, place), inputs), plan.run(inputs)
                for name, value in self._values.items():
                    yield name, *output_rows(self._plain, value, seen, found[name])

    def slack(self, figure: float) -> float:
        return figure - self._least

    def spent(self, figure: float) -> float:
        return 10 ** (min(-self.slack(figure), 100) / 10)

    def spell(self, figure: float) -> str:
        return f"{figure:.1f} dB"

    def may_flatter(self, cases: Sequence[Case]) -> bool:
        return False


class MetricJudge:
    """How far the task's metric falls below the float model's. Without a task, the metric is accuracy."""

    def __init__(self, most: float, plain: Model) -> None:
        self._most, self._plain, self._metric = most, plain, "accuracy"
        self._expected: dict[tuple[int, ...], float] = {}

    def _points(self, model: Model, cases: Sequence[Case]) -> float:
        if model.task is None:
            return 100 * float(np.mean([_is_right(model, case) for case in cases]))
        predict = functools.partial(_predict, model)
        self._metric, points = next(iter(evaluate(model, [case.row for case in cases], predict).scores.items()))
        return points if self._metric != "perplexity" else -points

    def _points_in_float(self, cases: Sequence[Case]) -> float:
        key = tuple(case.number for case in cases)
        if key not in self._expected:
            self._expected[key] = self._points(self._plain, cases)
        return self._expected[key]

    def figure(self, model: Model, cases: Sequence[Case]) -> float:
        return round(self._points_in_float(cases) - self._points(model, cases), 9)

    def may_flatter(self, cases: Sequence[Case]) -> bool:
        """A model that gets nearly all of them right was probably trained on them, and is too sure to change."""
        return self._points_in_float(cases) >= _NEARLY_ALL

    def slack(self, figure: float) -> float:
        return self._most - figure

    def spent(self, figure: float) -> float:
        return 1 - self.slack(figure) / max(abs(self._most), 0.01)

    def spell(self, figure: float) -> str:
        return f"a drop of {figure:.2f} in {self._metric}"


def _predict(model: Model, rows: Sequence[Row], **options: Any) -> list[Any]:
    return list(predict_rows(model, rows, options))


def _is_right(model: Model, case: Case) -> float:
    scores = np.concatenate([next(iter(model.run(inputs).values())) for inputs in case.inputs])
    label = np.ravel(np.asarray(case.row.fields.get("label")))
    if scores.ndim != 2 or label.dtype.kind not in "iub" or len(label) != len(scores):
        raise OctavoError(
            f"{case.row.where}: for a model with no task, max_drop needs an output of class scores, and the class's "
            "number as the 'label'. Without those, use min_sqnr."
        )
    return float(np.mean(scores.argmax(axis=1) == label))
