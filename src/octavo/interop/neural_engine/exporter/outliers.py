"""Narrows the range of an activation's result, which no smoothing can do here.

A few of a feed-forward layer's channels reach ten times as far as the rest, and would set the one scale. But GELU and
ReLU are the identity for large values and zero for very negative ones. So what a channel loses by being clipped at R
is what a copy of it gives, with R taken off its bias. Some dozens of such copies make the scale several times finer.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from octavo.formats import INT8_CHANNEL
from octavo.graph.builder import Builder
from octavo.graph.casts import stored_scaling
from octavo.graph.ir import Graph
from octavo.graph.patterns import producer
from octavo.graph.uncasting import bias_of
from octavo.interop.shared_fits import with_casts

_MOST_COPIES, _WIDTH_STEP = 32, 16
_LEAST_LIMIT = 5.0  # GELU of minus this is zero to six places
_WORTHWHILE = 1.25


@dataclass(frozen=True)
class Split:
    """A plan to clip an activation at `limit`. `peaks` has the highest value of each of the largest channels."""

    limit: float
    peaks: dict[int, float]

    def copies(self, limit: float) -> list[tuple[int, int]]:
        """The copies that a limit needs: each one's channel, and how many times the limit comes off its bias."""
        return [(channel, n) for channel, peak in self.peaks.items() for n in range(1, math.ceil(peak / limit))]


def plan_split(graph: Graph, value: str) -> Split | None:
    activation = producer(graph, value, "gelu_tanh", "relu")
    layer = activation and producer(graph, activation.input, "linear")
    peaks = {int(channel): peak for channel, peak in graph.peaks.get(value, {}).items()}
    if not (layer and layer.weight in graph.codes and peaks):
        return None
    limit = max(_LEAST_LIMIT, min(peaks.values()))  # the channels that are not listed stay below the least that is
    while len(Split(limit, peaks).copies(limit)) > _MOST_COPIES:
        limit *= 1.05
    return Split(limit, peaks) if graph.ranges[value][1] > _WORTHWHILE * limit else None


def widen(builder: Builder, value: str, copies: list[tuple[int, int]], limit: float) -> str:
    """The activation with the copies after its own channels, and then channels of zeros up to a round width."""
    activation = builder.producers[value]
    layer = builder.producers[activation.input]
    name, cast = layer.weight, layer.casts["weight"]
    codes, scaling = builder.codes[name], stored_scaling(cast, builder.stored)
    assert scaling is not None
    count = codes.shape[0]
    bias = bias_of(builder.stored, layer)
    rows, spare = [*range(count), *(channel for channel, _ in copies)], (0, -(count + len(copies)) % _WIDTH_STEP)
    lowered = bias[rows] - np.array([0] * count + [n * limit for _, n in copies], np.float32)
    scales = np.pad(np.broadcast_to(scaling.scale, (count, 1))[rows], (spare, (0, 0)), "edge")
    wider = layer.with_operands(
        weight=builder.quantized_constant(replace(codes, data=np.pad(codes.data[rows], (spare, (0, 0)))), name),
        bias=builder.constant(np.pad(lowered, spare), f"{name}:bias"),
    )
    cast = replace(cast, format=INT8_CHANNEL, scale=builder.constant(scales, f"{name}:scale"))
    wider = replace(with_casts(wider, weight=cast), name=builder.fresh_name(f"{layer.name}.split"))
    return builder.add(replace(activation, name=builder.fresh_name(f"{value}.split"), inputs=(builder.add(wider),)))
