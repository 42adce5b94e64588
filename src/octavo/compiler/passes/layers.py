"""Recognises activations and norms that a model spells out."""

from __future__ import annotations

import numpy as np

from octavo.graph.builder import Builder, Declined, rewrite
from octavo.graph.casts import family_of
from octavo.graph.ir import Graph, Node, Trait
from octavo.graph.meanings import as_function_of, chain_sources
from octavo.graph.ops.elementwise import elementwise
from octavo.graph.patterns import Bindings, Pattern, call, match, number_in, producer

_ACTIVATIONS = ("gelu", "gelu_tanh", "silu")
_NEAR = 0.1  # a chain that stays this close to one of those is probably meant to approximate it
_GRID = np.concatenate([np.linspace(-12, 12, 2401), [-1e4, -100, 100, 1e4]]).astype(np.float32)


def recognise_layers(graph: Graph) -> Graph:
    return rewrite(graph, *LAYER_REWRITES)


def _is_smooth(builder: Builder, node: Node, source: str) -> bool:
    inner = (builder.producers[name] for name in set(node.operands) - {source} if name in builder.producers)
    return node.has(Trait.SMOOTH) and all(_is_smooth(builder, other, source) for other in inner)


def as_activation(builder: Builder, node: Node) -> str | Declined | None:
    """Recognises a smooth chain by its values, since agreeing on a fine grid then means agreeing everywhere."""
    declined = None
    for source in chain_sources(builder, node) if family_of(node) == "mul" else ():
        function = as_function_of(builder, node, source)
        same_shape = all(builder.types[name].rank <= builder.types[source].rank for name in node.operands)
        if function and same_shape and builder.dtype(source) == "float32" and _is_smooth(builder, node, source):
            found = function(_GRID)
            for name in _ACTIVATIONS:
                wanted = elementwise(_GRID, function=name)
                if np.allclose(found, wanted, rtol=2e-6, atol=2e-6):
                    return builder.apply(name, source)
                if declined is None and (gap := np.abs(found - wanted).max()) < _NEAR:
                    declined = Declined(f"it differs from {name} by up to {gap:.1g}")
    return declined


def as_norm(builder: Builder, node: Node) -> str | Declined | None:
    """Recognises `x / sqrt(mean(x * x) + epsilon)` over the last axis, where x may be `y - mean(y)`."""
    if family_of(node) != "mul":
        return None
    shape = max((builder.shape(name) for name in node.operands), key=lambda shape: (len(shape), shape[-1:] != (1,)))
    width = shape[-1] if shape else None
    if not isinstance(width, int):
        return None

    def mean(of: Pattern) -> Pattern:
        return call("div", call("reduce", of, axis=len(shape) - 1, reduction="sum"), width)

    def divided_by(root: Pattern) -> Bindings | None:
        return match(builder, node, call("div", "x", root)) or match(
            builder, node, call("mul", "x", call("div", 1, root))
        )

    found = divided_by(call("sqrt", call("add", mean(call("mul", "x", "x")), "epsilon")))
    epsilon = number_in(builder, found["epsilon"]) if found else None
    if found is None or epsilon is None or builder.shape(found["x"]) != shape:
        variance = call("div", call("reduce", "squares", reduction="sum"), "count")
        if divided_by(call("add", call("sqrt", variance), "epsilon")):
            return Declined("its epsilon is added after the square root")
        is_near = divided_by(call("sqrt", call("add", variance, "epsilon")))
        return (
            Declined("its variance is not the mean square, over the last axis, of what it divides") if is_near else None
        )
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


LAYER_REWRITES = (as_activation, as_norm, _norm_gain_or_shift)
