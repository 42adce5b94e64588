"""Shows how a job is going: as a bar on a terminal, and as a line now and then in a log."""

from __future__ import annotations

import datetime
import time

from octavo.cli.terminal import complain, progress_bar

_SECONDS_BETWEEN_LINES = 15


class JobProgress:
    def __init__(self, shown: bool) -> None:
        self._bar, self._is_shown = progress_bar(shown, of_rows=True), shown
        self._task = self._bar.add_task("Reading", total=None)
        self._total: int | None = None
        self._done = self._resumed = self._bad = 0
        self._began = self._last_line = time.monotonic()

    @property
    def has_bar(self) -> bool:
        return not self._bar.disable

    def __enter__(self) -> JobProgress:
        if self.has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.has_bar:
            self._bar.stop()
        if self._bad:
            complain("warning", f"{self._bad:,} of {self._done:,} rows were bad, and have null for a result")

    def start(self, total: int | None, resumed: int) -> None:
        self._total, self._done, self._resumed = total, resumed, resumed
        self._began = self._last_line = time.monotonic()
        if resumed:
            complain("note", f"resuming after {resumed:,} of {total:,} rows")
        self._bar.reset(self._task, total=total, completed=resumed, description="Running")
        self._bar.advance(self._task, 0)  # the rate counts from here

    def advance(self, rows: int) -> None:
        self._done += rows
        self._bar.advance(self._task, rows)
        now = time.monotonic()
        if self._is_shown and not self.has_bar and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line, rate = now, (self._done - self._resumed) / (now - self._began)
            line = f"{self._done:,} rows, {rate:,.1f} rows/s"
            if self._total:
                left = datetime.timedelta(seconds=round((self._total - self._done) / rate))
                line += f", {self._done / self._total:.0%} done, {left} left"
            complain("progress", line)

    def bad_row(self, where: str, reason: str) -> None:
        self._bad += 1
        complain("warning", f"{where}: {reason}")
