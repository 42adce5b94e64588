"""What a search within a budget found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from octavo.compiler.pipeline import Source
from octavo.compression.judges import UNCONFIRMED, Case
from octavo.compression.pruning.index_check import IndexCheck
from octavo.compression.pruning.student import Student
from octavo.model import Model


@dataclass(frozen=True)
class Point:
    """One model on the curve. `speed_up` is over the dense one, and `figure` is the budget's measure in the search."""

    removed: float
    speed_up: float
    figure: float
    is_within_budget: bool
    is_fine_tuned: bool = False
    is_chosen: bool = False


@dataclass(frozen=True)
class Winner:
    """The chosen model. `held_out` is its figure on the rows that confirmed it, if any were left to."""

    point: Point
    student: Student
    source: Source
    model: Model
    cuts: Mapping[str, str]  # in words, by their kind
    held_out: float | None
    held_out_rows: int
    index: IndexCheck | None


@dataclass(frozen=True)
class Found:
    """The `curve` starts with the dense model. There is no `best` if no pruned model met the budget."""

    curve: Sequence[Point]
    best: Winner | None
    cases: list[Case]
    searched_rows: int
    is_in_decibels: bool
    budget: float
    index_items: Sequence[Any]  # an embedder's held-out inputs
    is_in_float: bool  # since int8 itself missed the budget

    @property
    def warnings(self) -> list[str]:
        if self.best is None:
            return []
        rows, found = self.best.held_out_rows, []
        if not rows:
            found.append(UNCONFIRMED)
        if not self.is_in_decibels and 0 < rows * self.budget < 100:
            found.append(
                f"only {rows} rows confirmed the budget, and one of them can move the metric by more. Give more data"
            )
        if self.is_in_float:
            found.append('int8 misses the budget even unpruned, so it holds only with the recipe "float"')
        return found
