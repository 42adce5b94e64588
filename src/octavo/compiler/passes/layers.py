"""Recognises activations and norms that a model spells out."""

from __future__ import annotations

import numpy as np

from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Graph, Node
from octavo.graph.meanings import as_function_of, chain_sources
from octavo.graph.ops.elementwise import elementwise
from octavo.graph.patterns import Pattern, call, match, number_in, producer

_ACTIVATIONS = ("gelu", "gelu_tanh", "silu")
# A chain of only these is smooth, so agreeing on a fine grid means agreeing everywhere.
_SMOOTH = {"add", "sub", "mul", "div", "neg", "exp", "erf", "tanh", "sigmoid"}
_GRID = np.concatenate([np.linspace(-12, 12, 2401), [-1e4, -100, 100, 1e4]]).astype(np.float32)


def recognise_layers(graph: Graph) -> Graph:
    return rewrite(graph, *LAYER_RULES)


def _is_smooth(builder: Builder, node: Node, source: str) -> bool:
    inner = (builder.producers[name] for name in set(node.operands) - {source} if name in builder.producers)
    return node.kind in _SMOOTH and all(_is_smooth(builder, other, source) for other in inner)


def _activation(builder: Builder, node: Node) -> str | None:
    if node.kind not in ("mul", "div"):
        return None
    for source in chain_sources(builder, node):
        function = as_function_of(builder, node, source)
        same_shape = all(builder.types[name].rank <= builder.types[source].rank for name in node.operands)
        if function and same_shape and builder.dtype(source) == "float32" and _is_smooth(builder, node, source):
            for name in _ACTIVATIONS:
                if np.allclose(function(_GRID), elementwise(_GRID, function=name), rtol=2e-6, atol=2e-6):
                    return builder.apply(name, source)
    return None


def _norm(builder: Builder, node: Node) -> str | None:
    """`x / sqrt(mean(x * x) + epsilon)` over the last axis, where x may be `y - mean(y)`."""
    if node.kind not in ("mul", "div"):
        return None
    shape = max((builder.shape(name) for name in node.operands), key=lambda shape: (len(shape), shape[-1:] != (1,)))
    width = shape[-1] if shape else None
    if not isinstance(width, int):
        return None

    def mean(of: Pattern) -> Pattern:
        return call("div", call("reduce", of, axis=len(shape) - 1, reduction="sum"), width)

    root = call("sqrt", call("add", mean(call("mul", "x", "x")), "epsilon"))
    found = match(builder, node, call("div", "x", root)) or match(builder, node, call("mul", "x", call("div", 1, root)))
    epsilon = number_in(builder, found["epsilon"]) if found else None
    if found is None or epsilon is None or builder.shape(found["x"]) != shape:
        return None
    centred = match(builder, found["x"], call("sub", "y", mean("y")))
    gain, shift = (builder.constant(np.full(width, fill, np.float32)) for fill in (1, 0))
    x = centred["y"] if centred else found["x"]
    return builder.emit("norm", x, gain, shift, epsilon=float(epsilon), centre=centred is not None)


def _norm_gain_or_shift(builder: Builder, node: Node) -> str | None:
    """Folds a following multiplication or addition into a norm that has none yet."""
    if node.kind not in ("mul", "add"):
        return None
    for normed, other in (node.operands, node.operands[::-1]):
        norm, vector = producer(builder, normed, "norm"), builder.constants.get(other)
        if norm is None or vector is None or vector.shape != builder.shape(normed)[-1:]:
            continue
        x, gain, shift = norm.operands
        if shift not in builder.constants or builder.constants[shift].any():
            continue
        if node.kind == "add":
            return builder.emit("norm", x, gain, other, **norm.attrs)
        if gain in builder.constants and (builder.constants[gain] == 1).all():
            return builder.emit("norm", x, other, shift, **norm.attrs)
    return None


LAYER_RULES = (_activation, _norm, _norm_gain_or_shift)
