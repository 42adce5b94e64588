"""The second moments of a layer's input, which GPTQ and sparsity masks correct its weights by."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from octavo.graph.ir import Array

_ROWS_AN_UPDATE = 1024  # with fewer, an update spends its time on the addition
_OUTSIZED = 4  # times the median row's norm


def tempering(rows: Array) -> Array:
    """For each row, the factor that brings it down to a few times the median's norm, if it is larger.

    A transformer gives a few tokens activations thousands of times the others'. The next norm scales those back, error
    and all, so in a plain sum of squares they would stand for far more than they matter, and hide every other token.
    """
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    most = _OUTSIZED * np.median(norms)
    return most / np.maximum(norms, most) if most else np.ones(len(rows))


class Correlations:
    """Sums over a layer's tempered input rows X, and over their drift D: the float model's rows less X."""

    def __init__(self) -> None:
        self.count = 0
        self._waiting: list[tuple[Array, Array | None]] = []
        self._origin: Any = None  # a point near the mean, about which float32 does not lose the spread
        self._weight = 0.0
        self._sums: Any = 0.0
        self._hessian: Any = 0.0
        self._drift_sums: Any = None
        self._drift: Any = 0.0

    def add(self, rows: Array, drifted: Array | None = None) -> None:
        """Adds the float model's rows, or if they are given, those of the rounded model."""
        self.count += len(rows)
        self._waiting.append((rows, None) if drifted is None else (drifted, rows - drifted))
        if sum(len(rows) for rows, _ in self._waiting) >= _ROWS_AN_UPDATE:
            self._update()

    def _update(self) -> None:
        if not self._waiting:
            return
        rows = np.concatenate([rows for rows, _ in self._waiting])
        drifts, self._waiting = [drift for _, drift in self._waiting if drift is not None], []
        factors = tempering(rows).astype(np.float32)
        if self._origin is None:
            self._origin = factors**2 @ rows / (factors @ factors)
        rows -= self._origin
        rows *= factors[:, None]
        self._weight += float(factors @ factors)
        self._sums += factors @ rows
        self._hessian += rows.T @ rows
        if drifts:
            drift = np.concatenate(drifts) * factors[:, None]
            self._drift_sums = factors @ drift + (0 if self._drift_sums is None else self._drift_sums)
            self._drift += drift.T @ rows

    def hessian_about(self, centre: Array | float) -> Array | None:
        """XᵀX, with `centre` taken off X first."""
        self._update()
        if self._origin is None:
            return None
        shift = (self._origin - centre).astype(np.float32)
        middle = self._sums + self._weight / 2 * shift
        hessian = np.stack([shift, middle], 1) @ np.stack([middle, shift])
        hessian += self._hessian
        return hessian

    def drift_about(self, centre: Array | float) -> Array | None:
        """DᵀX, with `centre` taken off X first. None if the rows were the float model's."""
        self._update()
        if self._drift_sums is None:
            return None
        drift = np.outer(self._drift_sums, (self._origin - centre).astype(np.float32))
        drift += self._drift
        return drift


class JointCorrelations:
    """The correlations of all the inputs that one weight multiplies, added up. A sum is None if no input has it."""

    def __init__(self, parts: Iterable[Correlations | None]) -> None:
        self._parts = [part for part in parts if part is not None]
        self.count = sum(part.count for part in self._parts)

    def hessian_about(self, centre: Array | float) -> Array | None:
        return _total(part.hessian_about(centre) for part in self._parts)

    def drift_about(self, centre: Array | float) -> Array | None:
        return _total(part.drift_about(centre) for part in self._parts)


def _total(parts: Iterable[Array | None]) -> Array | None:
    present = [part for part in parts if part is not None]
    return functools.reduce(np.add, present) if present else None
