"""SmoothQuant-style smoothing: moves range from a layer's input channels into its weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from octavo.graph.hadamard import MATRIX, RUN
from octavo.graph.ir import Array, Cast
from octavo.quantization.statistics import Channels, Sampled
from octavo.support.lazy_array import by_rows, slabs

ROTATION_PAYS = 10 ** (-1 / 10)  # if it leaves no more than this share of the noise

_STATIC_STRENGTHS = (0.5, 0.75)


@dataclass(frozen=True)
class Smoothing:
    """A shift and a scale for each channel: the input becomes `(x - offset) * multiplier`, and may then be rotated."""

    offset: Array
    multiplier: Array
    rotated: bool = False

    @classmethod
    def none(cls, width: int) -> Smoothing:
        return cls(np.zeros(width, np.float32), np.ones(width, np.float32))

    @classmethod
    def of(cls, cast: Cast | None, constants: Mapping[str, Array]) -> Smoothing | None:
        if cast is None or not (cast.offset and cast.multiplier):
            return None
        return cls(constants[cast.offset], constants[cast.multiplier], cast.rotated)

    def with_rotation(self) -> Smoothing:
        """The same smoothing, followed by a rotation.

        The signs are mixed first, or what a token's channels have in common would gather in one of each run.
        """
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(self.multiplier))
        return Smoothing(self.offset, self.multiplier * signs, True)

    def _turned(self, rows: Array) -> Array:
        return (rows.reshape(-1, RUN) @ MATRIX).reshape(rows.shape) if self.rotated else rows

    def correlation(self, centred: Array) -> Array:
        """A product such as XᵀX of smoothed inputs, from that of the inputs about the offset, which is overwritten."""
        centred *= self.multiplier
        centred *= self.multiplier[:, None]
        for first in range(0, len(centred), RUN) if self.rotated else ():
            centred[first : first + RUN] = MATRIX @ self._turned(centred[first : first + RUN])
        return centred

    def input(self, x: Array) -> Array:
        return self._turned((x - self.offset) * self.multiplier)

    def original_input(self, smoothed: Array) -> Array:
        return self._turned(smoothed) / self.multiplier + self.offset

    def weight(self, weight: Array) -> Array:
        return by_rows(weight, lambda rows: self._turned(rows / self.multiplier))

    def bias(self, weight: Array, bias: Array | None) -> Array:
        """The bias that takes the offset back. It uses the float weight, so that this adds no rounding error."""
        shift = np.concatenate([np.einsum("ij,j->i", slab, self.offset, dtype=np.float64) for slab in slabs(weight)])
        return (shift + (0 if bias is None else bias)).astype(np.float32)


def propose_smoothings(inputs: Sequence[Channels], weights: Sequence[Array], static: bool) -> list[Smoothing]:
    """Candidate smoothings. Each centres the channels, and the first divides them by sqrt(rms / their weights' rms).

    A static scale is set by the largest value ever seen, so for that some go by each channel's absmax instead. A
    dynamic one serves each token by itself, so if a few are outsized, another candidate goes by the ordinary ones.
    """
    inputs = [channels for channels in inputs if channels.count]
    if not inputs:
        return []
    count = sum(channels.count for channels in inputs)
    mean = np.asarray(sum(channels.sums for channels in inputs)) / count
    squares = np.asarray(sum(channels.squares for channels in inputs)) / count
    absmax = np.max([np.maximum(channels.highest - mean, mean - channels.lowest) for channels in inputs], axis=0)
    parts = (slab for weight in weights for slab in slabs(weight))
    weight_spread = np.sqrt(sum(np.einsum("ij,ij->j", slab, slab, dtype=np.float64) for slab in parts))
    weight_spread = np.maximum(weight_spread, 1e-4 * weight_spread.max())

    proposals = []
    candidates = [(mean, np.sqrt(np.maximum(squares - mean**2, 0)), 0.5)]
    if static:
        candidates += [(mean, absmax, strength) for strength in _STATIC_STRENGTHS]
    elif ordinary := _tempered_moments([sampled for channels in inputs if (sampled := channels.sampled)]):
        candidates.append((*ordinary, 0.5))
    for mean, spread, strength in candidates:
        # A channel that was quiet in the samples may not stay so, and must not be amplified on their word.
        spread = np.maximum(spread, np.median(spread))
        if np.all(spread > 0) and np.all(weight_spread > 0):
            multiplier = weight_spread ** (1 - strength) / spread**strength
            multiplier /= np.median(multiplier)
            proposals.append(Smoothing(mean.astype(np.float32), multiplier.astype(np.float32)))
    return proposals


def _tempered_moments(samples: Sequence[Sampled]) -> tuple[Array, Array] | None:
    """Each channel's mean and deviation with outsized rows tempered, if there are any."""
    if not samples:
        return None
    plain, counts = (
        np.concatenate([one.counts for one in group]) for group in (samples, map(Sampled.tempered, samples))
    )
    if np.array_equal(plain, counts):
        return None
    rows = np.concatenate([one.rows for one in samples])
    mean = np.average(rows, 0, counts)
    return mean, np.sqrt(np.average((rows - mean) ** 2, 0, counts))
