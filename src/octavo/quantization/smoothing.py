"""Moves range from a layer's input channels into its weights, where that measurably helps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from octavo.formats import INT8_CHANNEL, UINT8_TOKEN
from octavo.graph.ir import Array
from octavo.quantization.observe import Channels

_MEASURED_COLUMNS = 1024  # of a wider layer, such as a vocabulary, an even sample


@dataclass(frozen=True)
class Smoothing:
    """The input becomes `(x - offset) * multiplier`."""

    offset: Array
    multiplier: Array

    def weight(self, weight: Array) -> Array:
        return weight / self.multiplier

    def bias(self, weight: Array, bias: Array | None) -> Array:
        """Takes the offset back with the float weights, so that its share of the output has no rounding error."""
        return (np.einsum("ij,j->i", weight, self.offset, dtype=np.float64) + (0 if bias is None else bias)).astype(
            np.float32
        )


def propose_smoothing(inputs: Sequence[Channels], weights: Sequence[Array]) -> Smoothing | None:
    """Centres each channel and divides it by sqrt(its rms / its weights' rms). None without statistics."""
    count = sum(channels.count for channels in inputs)
    if not count:
        return None
    mean = np.asarray(sum(channels.sums for channels in inputs)) / count
    squares = np.asarray(sum(channels.squares for channels in inputs)) / count
    spread = np.sqrt(np.maximum(squares - mean**2, 0))
    # A channel that was quiet in the samples may not stay so, and must not be amplified on their word.
    spread = np.maximum(spread, np.median(spread))
    weight_spread = np.sqrt(sum(np.einsum("ij,ij->j", weight, weight, dtype=np.float64) for weight in weights))
    if not (np.all(spread > 0) and np.any(weight_spread > 0)):
        return None
    multiplier = np.sqrt(np.maximum(weight_spread, 1e-4 * weight_spread.max()) / spread)
    return Smoothing(mean.astype(np.float32), (multiplier / np.median(multiplier)).astype(np.float32))


def int8_noise(uses: Sequence[tuple[Array, Array]], smoothing: Smoothing | None) -> float:
    """The share of output power that int8 turns to error, averaged over (rows, weight) pairs."""
    shares = []
    for rows, whole_weight in uses:
        weight = whole_weight[:: -(-len(whole_weight) // _MEASURED_COLUMNS)]
        power = np.square(rows @ weight.T).sum(dtype=np.float64)
        if smoothing is not None:
            rows, weight = (rows - smoothing.offset) * smoothing.multiplier, smoothing.weight(weight)
        error = UINT8_TOKEN.round_trip(rows) @ INT8_CHANNEL.round_trip(weight).T - rows @ weight.T
        shares.append(np.square(error).sum(dtype=np.float64) / power if power else 0.0)
    return float(np.mean(shares))
