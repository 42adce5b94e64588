"""Signal-to-noise, the measure of how far one result is from another."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_DECIBELS = 200.0  # stands for equal outputs, and keeps reports valid JSON


@dataclass
class SignalAndNoise:
    """The running sums of squares of a reference and of the error against it."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, reference: NDArray[np.generic], other: NDArray[np.generic]) -> None:
        """Adds to both sums. Infinities and NaN that both sides have are left out; any others are infinite noise."""
        reference, other = reference.astype(np.float64), other.astype(np.float64)
        counted = np.isfinite(reference) | ~((reference == other) | (np.isnan(reference) & np.isnan(other)))
        with np.errstate(invalid="ignore"):
            self.signal += float(np.square(reference[np.isfinite(reference)]).sum())
            self.noise += float(np.square(reference[counted] - other[counted]).sum())

    @property
    def decibels(self) -> float:
        if self.noise == 0:
            return MOST_DECIBELS
        ratio = self.signal / self.noise
        return min(MOST_DECIBELS, 10 * math.log10(ratio)) if ratio > 0 else -MOST_DECIBELS


def without_padding(values: NDArray[Any], real_tokens: NDArray[Any] | None) -> NDArray[Any]:
    """The values at the real tokens, which a boolean mask over the first axes marks. Without a mask, all of them."""
    return values if real_tokens is None else values[real_tokens]


def worst_decibels(
    results: Iterable[tuple[str, NDArray[Any], NDArray[Any]]], new_total: Callable[[], SignalAndNoise] = SignalAndNoise
) -> float:
    """The lowest signal-to-noise among some outputs. Each result is an output's name, its reference and its values."""
    totals: dict[str, SignalAndNoise] = defaultdict(new_total)
    for name, reference, other in results:
        totals[name].add(reference, other)
    return min((total.decibels for total in totals.values()), default=MOST_DECIBELS)
