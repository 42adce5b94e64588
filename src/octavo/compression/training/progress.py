"""How far a job has come, and how long it has to go."""

from __future__ import annotations

import contextlib
import math
import numbers
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from octavo.errors import OctavoError


class Status(NamedTuple):
    doing: str
    seconds: float
    seconds_left: float | None  # unknown until some work has been timed
    share: float


class Allowance(NamedTuple):
    """How long to train: until the job's clock shows `until` seconds, or for `passes` over the data if that is less."""

    until: float
    passes: int | None = None
    least_steps: int = 0


def check_minutes(minutes: object) -> None:
    if minutes is not None and not (isinstance(minutes, numbers.Real) and 0 <= float(minutes) < math.inf):
        raise OctavoError(f"minutes must be a number of at least 0, not {minutes!r}")


OnStatus = Callable[[Status], None]
RESUMING = "Resuming"


class Progress:
    """Forecasts from the pace of the work so far. A job that fills its time goes on at least `until` those seconds."""

    def __init__(self, on_status: OnStatus, until: float = 0.0) -> None:
        self._on_status, self.until = on_status, until
        self._began = self._last_work = time.monotonic()
        self._stage, self._doing, self._share = "", "", 0.0
        self._work_left = self._work_done = self._working_seconds = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def resume_at(self, seconds: float) -> None:
        self._began = min(self._began, time.monotonic() - seconds)

    def expect(self, work: float) -> None:
        """Sets the work that is still to do, in any unit that `advance` uses too."""
        self._work_left = work

    @contextlib.contextmanager
    def within(self, stage: str) -> Iterator[None]:
        """Names a larger stage before whatever is started in this context."""
        self._stage = f"{stage}. "
        try:
            yield
        finally:
            self._stage = ""

    def start(self, doing: str) -> None:
        self._doing, self._last_work = self._stage + doing, time.monotonic()
        self._report()

    def advance(self, work: float) -> None:
        now = time.monotonic()
        self._working_seconds, self._last_work = self._working_seconds + now - self._last_work, now
        self._work_done, self._work_left = self._work_done + work, max(0.0, self._work_left - work)
        self._report()

    def _report(self) -> None:
        seconds, pace = self.seconds, self._working_seconds / self._work_done if self._work_done else None
        left = max(self.until - seconds, (pace or 0) * self._work_left)
        if left > 0:
            self._share = max(self._share, min(0.99, seconds / (seconds + left)))
        self._on_status(Status(self._doing, seconds, left if left > 0 else None, self._share))
