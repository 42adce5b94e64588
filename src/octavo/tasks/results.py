"""One call's items and their results, of which any may be a failure."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from octavo.errors import ItemError, OctavoError

T = TypeVar("T")


class Results:
    """The results of one `predict`. A bad item's ItemError is raised, or with `keep_errors`, is its result."""

    def __init__(
        self, items: Any, keep_errors: bool, on_done: Callable[[int], object] | None = None, verb: str = "predict"
    ) -> None:
        if isinstance(items, str | bytes | Mapping) or not np.iterable(items):
            raise OctavoError(f"{verb} takes a list of items, not a {type(items).__name__}. For one item, pass [item].")
        self.items, self._keep_errors, self._on_done = list(items), keep_errors, on_done
        self.found: list[Any] = [None] * len(self.items)

    def fail(self, index: int, reason: str) -> None:
        self.found[index] = ItemError(index, reason)
        if not self._keep_errors:
            raise self.found[index] from None

    def each(self, indices: Iterable[int], work: Callable[[int], T]) -> dict[int, T]:
        """What `work` gives for the items that it does not fail on."""
        done = {}
        for index in indices:
            try:
                done[index] = work(index)
            except OctavoError as error:
                self.fail(index, str(error))
        return done

    def fill(self, indices: Collection[int], results: Iterable[Any]) -> None:
        for index, result in zip(indices, results, strict=True):
            self.found[index] = result
        if self._on_done:
            self._on_done(len(indices))
