"""SmoothQuant-style smoothing: moves range from a layer's input channels into its weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from octavo.graph.hadamard import rotate
from octavo.graph.ir import Array
from octavo.quantization.statistics import Channels

_STATIC_STRENGTHS = (0.5, 0.75)


@dataclass(frozen=True)
class Smoothing:
    """A shift and a scale for each channel: the input becomes `(x - offset) * multiplier`, and may then be rotated."""

    offset: Array
    multiplier: Array
    rotated: bool = False

    def with_rotation(self) -> Smoothing:
        """The signs are mixed first, or what a token's channels have in common would gather in one of each run."""
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(self.multiplier))
        return Smoothing(self.offset, self.multiplier * signs, True)

    def _turned(self, rows: Array) -> Array:
        return rotate(rows) if self.rotated else rows

    def hessian(self, centred: Array) -> Array:
        """The smoothed input's, from that of the input about the offset."""
        return self._turned(self._turned(centred * np.outer(self.multiplier, self.multiplier)).T)

    def input(self, x: Array) -> Array:
        return self._turned((x - self.offset) * self.multiplier)

    def original_input(self, smoothed: Array) -> Array:
        return self._turned(smoothed) / self.multiplier + self.offset

    def weight(self, weight: Array) -> Array:
        return self._turned(weight / self.multiplier)

    def bias(self, weight: Array, bias: Array | None) -> Array:
        """The bias that takes the offset back. It uses the float weight, so that this adds no rounding error."""
        shift = np.einsum("ij,j->i", weight, self.offset, dtype=np.float64)
        return (shift + (0 if bias is None else bias)).astype(np.float32)


def propose_smoothings(inputs: Sequence[Channels], weights: Sequence[Array], static: bool) -> list[Smoothing]:
    """Candidate smoothings. Each centres the channels, and the first divides them by sqrt(rms / their weights' rms).

    A static scale is set by the largest value ever seen, so for that some go by each channel's absmax instead.
    """
    inputs = [channels for channels in inputs if channels.count]
    if not inputs:
        return []
    count = sum(channels.count for channels in inputs)
    mean = np.asarray(sum(channels.sums for channels in inputs)) / count
    squares = np.asarray(sum(channels.squares for channels in inputs)) / count
    absmax = np.max([np.maximum(channels.highest - mean, mean - channels.lowest) for channels in inputs], axis=0)
    weight_spread = np.sqrt(sum(np.einsum("ij,ij->j", weight, weight, dtype=np.float64) for weight in weights))
    weight_spread = np.maximum(weight_spread, 1e-4 * weight_spread.max())

    proposals = []
    by_absmax = [(absmax, strength) for strength in _STATIC_STRENGTHS if static]
    for spread, strength in [(np.sqrt(np.maximum(squares - mean**2, 0)), 0.5), *by_absmax]:
        # A channel that was quiet in the samples may not stay so, and must not be amplified on their word.
        spread = np.maximum(spread, np.median(spread))
        if np.all(spread > 0) and np.all(weight_spread > 0):
            multiplier = weight_spread ** (1 - strength) / spread**strength
            multiplier /= np.median(multiplier)
            proposals.append(Smoothing(mean.astype(np.float32), multiplier.astype(np.float32)))
    return proposals
