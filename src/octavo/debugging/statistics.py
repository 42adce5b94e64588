"""What the debugger keeps of the values that stream past. None of it grows with their number."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from octavo.graph.ir import Array
from octavo.support.noise import SignalAndNoise

_BINS = 192
_MOST_BINNED = 1 << 16  # of one input's values; a larger tensor is sampled evenly
_OUTLIER = 8  # times the median channel's absmax
_MOST_OUTLIERS = 8


@dataclass
class Agreement(SignalAndNoise):
    """Signal and noise summed in float32 where that is safe, with what a cosine and the largest error need."""

    other_power: float = 0.0
    largest: float = 0.0

    def add(self, reference: Array, other: Array) -> None:
        with np.errstate(all="ignore"):
            ours, theirs = reference.ravel(), other.ravel()
            error = ours - theirs
            sums = [float(np.dot(part, part)) for part in (ours, error, theirs)]
            if math.isfinite(sum(sums)) and (sums[0] > 1e-20 or not ours.any()):
                self.signal, self.noise = self.signal + sums[0], self.noise + sums[1]
            else:  # beyond what float32 can sum
                super().add(ours, theirs)
                sums[2] = float(np.square(theirs[np.isfinite(theirs)], dtype=np.float64).sum())
                error = np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, error)
            self.other_power += sums[2]
            self.largest = float(np.maximum(self.largest, np.abs(error).max(initial=0)))

    @property
    def l2(self) -> float:
        return math.sqrt(self.noise / self.signal) if self.signal else 0.0 if self.noise == 0 else math.inf

    @property
    def cosine(self) -> float:
        lengths = math.sqrt(self.signal) * math.sqrt(self.other_power)
        if not lengths:
            return float(self.noise == 0)
        return float(np.clip((self.signal + self.other_power - self.noise) / (2 * lengths), -1, 1))


class Histograms:
    """Histograms of both sides' values over [-limit, limit], which doubles whenever a value lies beyond it."""

    def __init__(self) -> None:
        self.limit = 0.0
        self.counts = np.zeros((2, _BINS))

    def add(self, reference: Array, other: Array) -> None:
        for side, values in enumerate((reference, other)):
            step = values.size // _MOST_BINNED | 1
            values = values.ravel()[::step]
            if not math.isfinite(peak := float(np.abs(values).max(initial=0))):
                values = values[np.isfinite(values)]
                peak = float(np.abs(values).max(initial=0))
            self.limit = self.limit or peak
            while peak > self.limit:
                self.counts = np.pad(self.counts.reshape(2, -1, 2).sum(axis=2), ((0, 0), (_BINS // 4,) * 2))
                self.limit *= 2
            bins = ((values / np.float32(self.limit or 1) + 1) * (_BINS / 2)).astype(np.intp)
            self.counts[side] += np.bincount(bins.clip(0, _BINS - 1), minlength=_BINS) * step


def outliers(absmax: Array) -> tuple[list[int], float]:
    """The channels whose absmax is furthest above the median, and the largest one's ratio to it."""
    absmax = np.nan_to_num(absmax, posinf=0)
    if not absmax.any():
        return [], 1.0
    ratios = absmax / np.median(absmax[absmax > 0])
    furthest = np.argsort(-ratios)[:_MOST_OUTLIERS]
    return [int(channel) for channel in furthest if ratios[channel] > _OUTLIER], float(ratios.max())
