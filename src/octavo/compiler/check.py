"""Runs a compiled model against its source, so that no recipe fails silently."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from octavo.data.samples.comparison import Comparison
from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Array
from octavo.model import Model, entry_of
from octavo.support.timing import time_in_turns

Reference = Callable[[Mapping[str, Array]], Mapping[str, Array]]

POOR_SQNR = 20.0  # dB; a cosine of 0.995
_LEAST_FLOAT_SQNR = 60.0


@dataclass(frozen=True)
class Check:
    """`sqnr` is the worst among the outputs that the task reads, over real tokens."""

    model: Model
    reference: Reference
    inputs: list[dict[str, Array]]
    checked_on: str
    sqnr: float
    runs_in: str

    @property
    def warning(self) -> str | None:
        found = f"signal-to-noise against the float model is only {self.sqnr:.1f} dB on {self.checked_on}"
        if self.model.recipe.changes_nothing and not self.model.graph.has_casts:
            return (
                None
                if self.sqnr >= _LEAST_FLOAT_SQNR
                else f"{found}. The captured graph does not compute what the source does."
            )
        advice = 'Give calibration data like your real inputs, or use a recipe with more bits, such as "float".'
        return None if self.sqnr >= POOR_SQNR else f"{found}, so answers may change. {advice}"

    def speed_up(self) -> float:
        """Over the source in float, on as many threads and the same inputs."""
        timed = self.inputs[:: max(1, len(self.inputs) // 4)]
        runs: list[Callable[[Any], object]] = [self.reference, self.model.run]
        calls = {index: lambda run=run: list(map(run, timed)) for index, run in enumerate(runs)}
        with _torch_threads(self.model.threads):
            seconds = time_in_turns(calls, rounds=2, turn_seconds=0.1, least_calls=1)
        return seconds[0] / seconds[1]


@contextlib.contextmanager
def _torch_threads(threads: int) -> Iterator[None]:
    torch = sys.modules.get("torch")
    with contextlib.ExitStack() as restoring:
        if torch is not None:
            restoring.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield


def check_against_source(
    model: Model, reference: Reference, samples: Iterable[Any], checked_on: str, runs_in: str
) -> Check:
    def run_source(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        try:
            return reference(inputs)
        except Exception as error:
            raise OctavoError(f"the source model fails on {checked_on}: {first_line(error)}") from error

    comparison = Comparison(entry_of(model).engine, model.task, samples)
    return Check(model, reference, comparison.inputs, checked_on, comparison.decibels_as_copy_of(run_source), runs_in)
