"""Finds the range of a static cast: the extremes, a percentile, or the least squared error.

A range is written as the shares of the lowest and of the highest value that it reaches. Each side has its own, so
rare spikes on one never cost the other.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from octavo.errors import OctavoError
from octavo.formats import Format, Scaled, Scaling
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Cast, Node
from octavo.quantization.statistics import Sampled

_TAIL = 1e-4  # of all values, on each side
_BINS = 4096  # on each side
_SHARES = 2.0 ** (-np.arange(49) / 8)
# Clipping must beat the extremes by this much, since the sample that it is fitted to flatters it.
_MARGIN = 0.9

Shares = tuple[float, float]


@dataclass(frozen=True)
class Range:
    """A static cast's scale and zero point, and the share of calibration values that they clip."""

    scaling: Scaling
    clipped: float

    def bounds(self, format: Format) -> tuple[float, float]:
        """The lowest and highest values that it holds, for one scale over a whole tensor."""
        lowest, highest = format.dequantize(
            np.array([format.grid.lowest, format.grid.highest], np.float32), self.scaling
        )
        return float(lowest), float(highest)

    def stored_in(self, cast: Cast, builder: Builder, stem: str) -> Cast:
        scale, zero_point = self.scaling
        named = None if zero_point is None else builder.constant(zero_point, f"{stem}:zero_point")
        return replace(cast, scale=builder.constant(scale, f"{stem}:scale"), zero_point=named)


def no_real_tokens(node: Node) -> OctavoError:
    return OctavoError(f"the calibration data has no real token to give {node} its static scale")


def choose_range(
    format: Scaled,
    seen: Sampled,
    method: str,
    effect: Callable[[Array], Array] = np.asarray,
    importance: Array | None = None,
) -> Range:
    """Calibrates a static range. With "auto", each method is judged by its error's `effect`, such as a layer's output.

    `importance` is the same in short: what a squared error costs in each channel.
    """
    lowest, highest = format.extremes(np.stack([seen.lowest, seen.highest]))
    measured = seen.with_extremes()

    def relative(rows: Array) -> Array:
        """Each value's place in the range, from -1 at the lowest to 1 at the highest."""
        blocks = format.blocks(rows)
        extent = np.where(blocks < 0, -lowest[:, None], highest[:, None])
        places = np.divide(blocks, extent, np.zeros_like(blocks), where=extent > 0)
        return places.reshape(len(rows), -1)[:, : rows.shape[1]]

    def scaling(shares: Shares) -> Scaling:
        return format.scaling_for(lowest * np.float32(shares[0]), highest * np.float32(shares[1]))

    def error(shares: Shares) -> float:
        noise = measured.power(effect(format.round_trip(measured.rows, scaling(shares)) - measured.rows))
        return noise * (_MARGIN if shares == (1, 1) else 1)

    places = relative(measured.rows)
    points, counts = _histogram(places[: len(seen.rows)], seen.counts[:, None])
    candidates: list[Shares] = [(1, 1)] if method in ("auto", "minmax") else []
    if method in ("auto", "percentile"):
        candidates.append((_percentile_share(-points[::-1], counts[::-1]), _percentile_share(points, counts)))
    if method in ("auto", "mse"):
        costs = measured.counts[:, None] * (1 if importance is None else importance)
        candidates.append(_least_squares(format, *_histogram(places, costs), lowest.mean(), highest.mean()))
    below, above = min(dict.fromkeys(candidates), key=error) if len(set(candidates)) > 1 else candidates[0]
    clipped = counts[(points < -below) | (points > above)].sum() / counts.sum()
    return Range(scaling((below, above)), float(clipped))


def _histogram(places: Array, weights: Array) -> tuple[Array, Array]:
    """The mean place and the total weight of each bin that has any, in order."""
    bins = np.rint((places.ravel() + 1) * _BINS).astype(np.intp)
    weights = np.broadcast_to(weights, places.shape).ravel()
    totals, moments = np.bincount(bins, weights), np.bincount(bins, weights * places.ravel())
    return np.clip(moments[totals > 0] / totals[totals > 0], -1, 1), totals[totals > 0]


def _percentile_share(points: Array, counts: Array) -> float:
    """The share of one side's extent that leaves out only the tail. A side that is all tail is kept whole."""
    edge = points[np.searchsorted(np.cumsum(counts), (1 - _TAIL) * counts.sum()).clip(max=len(points) - 1)]
    return float(edge) if edge > 0 else 1


def _least_squares(format: Scaled, points: Array, costs: Array, lowest: Array, highest: Array) -> Shares:
    values = (points * np.where(points < 0, -lowest, highest)).astype(np.float32)[:, None]

    def error(shares: Shares) -> float:
        scaling = format.scaling_for(*np.array([[lowest * shares[0]], [highest * shares[1]]], np.float32))
        return float(np.square(format.round_trip(values, scaling) - values, dtype=np.float64)[:, 0] @ costs)

    best: Shares = min(((share, share) for share in _SHARES), key=error)
    for _ in range(2):
        best = min(((share, best[1]) for share in _SHARES), key=error)
        best = min(((best[0], share) for share in _SHARES), key=error)
    return best
