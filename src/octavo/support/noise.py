"""Signal-to-noise, the measure of how far one result is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MOST_DECIBELS = 200.0  # stands for equal outputs, and keeps reports valid JSON


@dataclass
class SignalAndNoise:
    signal: float = 0.0
    noise: float = 0.0

    def add(self, reference: NDArray[np.generic], other: NDArray[np.generic]) -> None:
        """Infinities and NaN that both sides have are left out. Any others are endless noise."""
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
