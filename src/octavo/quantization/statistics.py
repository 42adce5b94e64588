"""Calibration statistics of a value, gathered as its rows stream past. None grows with their number."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from octavo.graph.ir import Array
from octavo.quantization.correlations import Correlations, tempering


class Needs(NamedTuple):
    """Which statistics to gather for a value, beyond its channels' extremes."""

    rows: int = 0  # how many to sample
    rare_rows: bool = False  # favours large ones, for a range that must not miss them
    hessian: bool = False

    def joined(self, other: Needs) -> Needs:
        return Needs(max(self.rows, other.rows), self.rare_rows or other.rare_rows, self.hessian or other.hessian)


@dataclass(frozen=True)
class Sampled:
    """A weighted sample of rows: each stands for `counts` of them. Each channel's extremes are exact."""

    rows: Array
    counts: Array
    lowest: Array
    highest: Array

    def map(self, increasing: Callable[[Array], Array]) -> Sampled:
        return Sampled(increasing(self.rows), self.counts, increasing(self.lowest), increasing(self.highest))

    def with_extremes(self) -> Sampled:
        """Adds the extremes as rows. Each did occur, so a range that clips it must pay even if it was not drawn."""
        rows = np.concatenate([self.rows, [self.lowest, self.highest]])
        return Sampled(rows, np.append(self.counts, [1, 1]), self.lowest, self.highest)

    def tempered(self) -> Sampled:
        """The same sample, in which outsized rows count for less."""
        return Sampled(self.rows, self.counts * tempering(self.rows) ** 2, self.lowest, self.highest)

    def power(self, rows: Array) -> float:
        """The sum of squares over all that was seen, of something that has a row for each of ours."""
        return float(np.einsum("ij,ij->i", rows, rows, dtype=np.float64) @ self.counts)


class _PrioritySample:
    """Duffield, Lund and Thorup's priority sampling: large rows are likelier to be kept, and count for fewer."""

    def __init__(self, size: int, by_absmax: bool) -> None:
        self.size, self.by_absmax = size, by_absmax
        self.rows: Array | None = None
        self.importance, self.priority = np.zeros(0), np.zeros(0)
        self.threshold = 0.0
        self._random = np.random.default_rng(0)

    def add(self, rows: Array) -> None:
        if self.rows is None:
            self.rows = np.empty((self.size, rows.shape[1]), np.float32)
        peaks = np.square(np.abs(rows).max(axis=1), dtype=np.float64) + 1e-100 if self.by_absmax else np.ones(len(rows))
        held = len(self.priority)
        importance = np.concatenate([self.importance, peaks])
        priority = np.concatenate([self.priority, peaks / (1 - self._random.random(len(rows)))])
        order = np.argsort(-priority)
        self.threshold = priority[order[self.size :]].max(initial=self.threshold)
        # Rows that stay keep their places, so that only the new ones are copied.
        kept, places = order[: self.size], np.arange(min(self.size, len(order)))
        free = np.setdiff1d(places, kept[kept < held], assume_unique=True)
        places[free] = kept[kept >= held]
        self.rows[free] = rows[places[free] - held]
        self.importance, self.priority = importance[places], priority[places]

    def drawn(self) -> tuple[Array, Array]:
        """The rows and their counts, in an order that does not depend on how they were batched."""
        assert self.rows is not None
        order = np.argsort(self.priority)
        return self.rows[order], np.maximum(1, self.threshold / self.importance[order])


class Channels:
    """Statistics by channel of a value's real tokens. Rows that are not representative only fill an empty sample."""

    def __init__(self, needs: Needs) -> None:
        self.count = 0
        self.sums: Any = 0.0
        self.squares: Any = 0.0
        self.lowest: Any = np.float32(np.inf)
        self.highest: Any = np.float32(-np.inf)
        self._sample = _PrioritySample(needs.rows, needs.rare_rows) if needs.rows else None
        self._stand_in_means: list[Array] = []
        self.correlations = Correlations() if needs.hessian else None

    def add(self, rows: Array, representative: bool) -> None:
        if not rows.size or (self.count and not representative):
            return
        self.lowest, self.highest = np.minimum(self.lowest, rows.min(0)), np.maximum(self.highest, rows.max(0))
        if self._sample is not None:
            self._sample.add(rows)
        if not representative:
            self._stand_in_means.append(rows.mean(axis=0, dtype=np.float64))
            return
        self.count += len(rows)
        if self._sample is not None:
            wide = rows.astype(np.float64)
            self.sums = self.sums + wide.sum(axis=0)
            self.squares = self.squares + np.einsum("ij,ij->j", wide, wide)

    @property
    def mean(self) -> Array:
        """Each channel's mean over the representative rows, or if there were none, over the others."""
        return self.sums / self.count if self.count else np.mean(self._stand_in_means, axis=0)

    def forget_rows(self) -> None:
        """Frees the statistics that are larger than a row."""
        self._sample = self.correlations = None

    @property
    def sampled(self) -> Sampled | None:
        if self._sample is None or self._sample.rows is None:
            return None
        return Sampled(*self._sample.drawn(), self.lowest, self.highest)
