"""What `tune` found."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from octavo.compression.judges import UNCONFIRMED
from octavo.compression.pruning.outcome import Found
from octavo.debugging.subjects.subject import Arrays
from octavo.model import Model
from octavo.support.timing import speed_up


class Training(NamedTuple):
    """What training did. `before` is the figure on the held-out rows without it."""

    steps: int
    before: float
    is_kept: bool


@dataclass(frozen=True)
class Tuned:
    """What tuning found. `held_out` is the figure on the rows that confirmed it; with none, `warning` says so."""

    model: Model
    choices: dict[str, int]
    searched: float
    searched_rows: int
    held_out: float | None
    held_out_rows: int
    spell: Callable[[float], str]
    speed_up: float
    pruning: Found | None = None
    training: Training | None = None

    @property
    def warning(self) -> str | None:
        of_pruning = [one for one in self.pruning.warnings if one != UNCONFIRMED] if self.pruning else []
        if not self.held_out_rows:
            return (
                "the data has too few items to hold any out, so its figure may flatter"
                if self.training
                else UNCONFIRMED
            )
        return next(iter(of_pruning), None)


def speed_over(plain: Model, model: Model, inputs: Sequence[Arrays]) -> float:
    return speed_up(plain.run, model.run, inputs, rounds=3, turn_seconds=0.05, settling_seconds=0)
