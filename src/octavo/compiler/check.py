"""Runs a compiled model against its source, so that no recipe fails silently."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from octavo.data.samples.comparison import Comparison
from octavo.errors import blaming
from octavo.graph.ir import Array
from octavo.model import Model, entry_of
from octavo.support.timing import speed_up

Reference = Callable[[Mapping[str, Array]], Mapping[str, Array]]

POOR_SQNR = 20.0  # dB; a cosine of 0.995
_LEAST_FLOAT_SQNR = 60.0


@dataclass(frozen=True)
class Check:
    """A compiled model's comparison with its source."""

    model: Model
    reference: Reference
    inputs: list[dict[str, Array]]
    checked_on: str
    sqnr: float  # the worst among the outputs that the task reads, over real tokens
    runs_in: str

    @property
    def warning(self) -> str | None:
        found = f"signal-to-noise against the float model is only {self.sqnr:.1f} dB on {self.checked_on}"
        if self.model.recipe.changes_nothing and not self.model.graph.has_casts:
            fault = "The captured graph does not compute what the source does."
            return None if self.sqnr >= _LEAST_FLOAT_SQNR else f"{found}. {fault}"
        advice = 'Give calibration data like your real inputs, or use a recipe with more bits, such as "float".'
        return None if self.sqnr >= POOR_SQNR else f"{found}, so answers may change. {advice}"

    def speed_up(self) -> float:
        """The speed-up over the source in float, on as many threads and the same inputs."""
        timed = self.inputs[:: max(1, len(self.inputs) // 4)]
        with contextlib.ExitStack() as restoring:
            if torch := sys.modules.get("torch"):
                restoring.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.model.threads)
            return speed_up(self.reference, self.model.run, timed, rounds=2, turn_seconds=0.1)


def check_against_source(
    model: Model, reference: Reference, samples: Iterable[Any], checked_on: str, runs_in: str
) -> Check:
    run_source = blaming(f"the source model fails on {checked_on}", Exception)(reference)
    comparison = Comparison(entry_of(model).engine, model.task, samples)
    return Check(model, reference, comparison.inputs, checked_on, comparison.decibels_as_copy_of(run_source), runs_in)
