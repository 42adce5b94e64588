"""The lists in a result that can grow far larger than their item, which a server must be able to stop making."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LazyList:
    """A list of records, or of such lists, that are made as they are read."""

    parts: Iterable[dict[str, Any] | LazyList]
    least_records: int = 0  # how many it is known to hold, before any is made

    def made(self, on_record: Callable[[dict[str, Any]], None] = lambda _: None) -> list[Any]:
        """The plain list. `on_record` sees each record, and may raise."""
        listed: list[Any] = []
        for part in self.parts:
            if isinstance(part, LazyList):
                listed.append(part.made(on_record))
            else:
                on_record(part)
                listed.append(part)
        return listed
