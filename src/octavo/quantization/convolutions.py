"""Judges a convolution's casts, and corrects its bias for them. It is not smoothed: its padding must stay zero."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from octavo.graph.builder import Builder
from octavo.graph.casts import apply_cast
from octavo.graph.ir import Array, Graph, Node
from octavo.graph.uncasting import stored_values
from octavo.quantization.assignment import Choice
from octavo.quantization.statistics import Channels


def rounded_convolutions(graph: Graph, choices: Mapping[str, Choice]) -> list[Node]:
    return [
        node
        for node in graph.nodes_of("conv")
        if node.name in choices
        and choices[node.name].casts.keys() & {"input", "weight"}
        and all(name in graph.constants for name in node.operands[1:])
    ]


def _weight_and_error(builder: Builder, plain: Node, filled: Node) -> tuple[Array, Array]:
    """Each as [groups, outputs, taps, channels]."""
    groups, weight = plain.attrs["groups"], builder.constants[plain.operands[1]]
    shape = groups, len(weight) // groups, math.prod(plain.attrs["kernel"]), -1
    return weight.reshape(shape), (weight - stored_values(builder.stored, filled, 1)).reshape(shape)


def estimated_noise(builder: Builder, plain: Node, filled: Node, seen: Channels) -> float:
    """The share of the output's power that is error, if taps and channels were unrelated."""
    if (sampled := seen.sampled) is None:
        return 0.0
    cast, rows = filled.casts.get("input"), sampled.rows
    # The rows stand for one image, as far as a scale by sample goes.
    errors = rows * 0 if cast is None else apply_cast(rows[None], cast, builder.stored)[0] - rows
    power, noise = (sampled.counts @ np.square(own, dtype=np.float64) for own in (rows, errors))
    weights, mistakes = (
        np.square(own, dtype=np.float64).sum(axis=(1, 2)).ravel() for own in _weight_and_error(builder, plain, filled)
    )
    return float((noise @ weights + power @ mistakes) / (power @ weights or 1))


def corrected_bias(builder: Builder, plain: Node, filled: Node, seen: Channels) -> Array:
    """Adds what the weights' rounding takes off the output for the mean input."""
    error = _weight_and_error(builder, plain, filled)[1]
    lost = np.einsum("gotc,gc->go", error, (seen.sums / seen.count).reshape(len(error), -1)).ravel()
    return (lost + (builder.constants[plain.inputs[2]] if plain.inputs[2] else 0)).astype(np.float32)
