"""One request's results, which are measured as they are made so that an answer never outgrows its limit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.support.json_text import to_json
from octavo.tasks.lazy_list import LazyList

_LEAST_RECORD_BYTES = 40
_BYTES_FOR_A_FLOAT = 20


@dataclass
class Answer:
    max_bytes: float
    results: list[Any] = field(default_factory=list)
    tokens: int = 0
    _bytes: int = 0  # of the results as JSON, single vectors aside
    _floats: int = 0  # in the vectors

    @classmethod
    def joined(cls, parts: Sequence[tuple[Sequence[int], Answer]]) -> Answer:
        """One answer from several, each with the places of its results."""
        if len(parts) == 1:
            return parts[0][1]
        by_place = {place: result for places, part in parts for place, result in zip(places, part.results, strict=True)}
        counts = (sum(getattr(part, name) for _, part in parts) for name in ("tokens", "_bytes", "_floats"))
        return cls(parts[0][1].max_bytes, [by_place[place] for place in sorted(by_place)], *counts)

    @property
    def size(self) -> int:
        """About how many bytes of JSON the results come to."""
        return self._bytes + _BYTES_FOR_A_FLOAT * self._floats

    def add(self, results: Iterable[Any]) -> None:
        for result in results:
            if isinstance(result, np.ndarray) and result.ndim > 1:  # a vector for each token, which no limit bounds
                self._bytes += _BYTES_FOR_A_FLOAT * result.size
                self._check(self._bytes)
            elif isinstance(result, np.ndarray):
                self._floats += result.size
            elif isinstance(result, LazyList):
                self._check(self._bytes + _LEAST_RECORD_BYTES * result.least_records)
                result = result.made(self._count)
            else:
                self._count(result)
            self.results.append(result)

    def _count(self, value: object) -> None:
        self._bytes += len(to_json(value)) + 1
        self._check(self._bytes)

    def _check(self, size: int) -> None:
        if size > self.max_bytes:
            raise OctavoError(
                f"the answer would be over the limit of {self.max_bytes:,} bytes. Send less, or ask for less."
            )
