"""Error estimates and bias correction for convolutions, which are not smoothed, since padding must stay zero."""

from __future__ import annotations

import math

import numpy as np

from octavo.graph.builder import Builder
from octavo.graph.casts import apply_cast
from octavo.graph.ir import Array, Node
from octavo.graph.uncasting import stored_values
from octavo.quantization.statistics import Channels


def _by_group(node: Node, weight: Array) -> Array:
    """A weight as [groups, outputs, taps, channels]."""
    groups = node.attrs["groups"]
    return weight.reshape(groups, len(weight) // groups, math.prod(node.attrs["kernel"]), -1)


def channel_gains(node: Node, weight: Array) -> Array:
    """The power that each input channel gives the output, for each unit of its own."""
    return np.square(_by_group(node, weight), dtype=np.float64).sum(axis=(1, 2)).ravel()


def _weight_and_error(builder: Builder, plain: Node, filled: Node) -> tuple[Array, Array]:
    """The float weight and its rounding error."""
    weight = builder.constants[plain.weight]
    return weight, weight - stored_values(builder.stored, filled, "weight")


def estimated_noise(builder: Builder, plain: Node, filled: Node, seen: Channels) -> float:
    """The share of the output's power that is error, if taps and channels were unrelated."""
    if (sampled := seen.sampled) is None:
        return 0.0
    cast, rows = filled.casts.get("input"), sampled.rows
    # The rows stand for one image, as far as a scale by sample goes.
    errors = rows * 0 if cast is None else apply_cast(rows[None], cast, builder.stored)[0] - rows
    power, noise = (sampled.counts @ np.square(part, dtype=np.float64) for part in (rows, errors))
    weights, mistakes = (channel_gains(plain, part) for part in _weight_and_error(builder, plain, filled))
    return float((noise @ weights + power @ mistakes) / (power @ weights or 1))


def corrected_bias(builder: Builder, plain: Node, filled: Node, seen: Channels) -> Array:
    """Bias correction: the bias plus what the weight's rounding takes off the output for the mean input."""
    error = _by_group(plain, _weight_and_error(builder, plain, filled)[1])
    lost = np.einsum("gotc,gc->go", error, seen.mean.reshape(len(error), -1)).ravel()
    return (lost + (builder.constants[plain.bias] if plain.bias else 0)).astype(np.float32)
