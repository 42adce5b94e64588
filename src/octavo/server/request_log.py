"""A line of JSON on standard output for each request. It has counts and our own names, and never a client's text."""

from __future__ import annotations

import contextlib
import datetime
import os
import queue
import threading

from starlette.types import Scope

from octavo.support.json_text import to_json

_WAITING_LINES = 10_000
_CLOSING_SECONDS = 1
_NOTES = "octavo.log"


def note(scope: Scope, **facts: str | int) -> None:
    """Adds to the request's line."""
    scope.setdefault(_NOTES, {}).update(facts)


class RequestLog:
    """Writes on a thread of its own, and drops lines if nobody reads them, so that a full pipe stops no request."""

    def __init__(self, descriptor: int = 1) -> None:
        self._descriptor, self._dropped = descriptor, 0
        self._lines = queue.Queue[bytes | None](_WAITING_LINES)
        self._writer = threading.Thread(target=self._write, name="octavo log", daemon=True)
        self._writer.start()

    def add(self, scope: Scope, route: str, status: int, seconds: float) -> None:
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
        line = {"time": now, "method": scope["method"], "route": route, "status": status, "ms": round(1e3 * seconds, 1)}
        line |= scope.get(_NOTES, {}) | ({"dropped_lines": self._dropped} if self._dropped else {})
        try:
            self._lines.put_nowait(to_json(line) + b"\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(None, timeout=_CLOSING_SECONDS)
        self._writer.join(_CLOSING_SECONDS)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with contextlib.suppress(OSError):  # not through sys.stdout, whose lock a stuck write would hold at exit
                os.write(self._descriptor, line)
