"""Tabulates a bias or a mask that depends only on how far a key is behind its query."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.interpreter import evaluate, run_node
from octavo.graph.ir import Array, Graph, Node, Trait
from octavo.graph.meanings import only_moves_ones
from octavo.graph.ops.record import following
from octavo.graph.patterns import number_in
from octavo.graph.sizes import Size

_LONGEST_WHOLE = 2048  # where the table has to be read off a whole [heads, length, length] bias
_DEEPEST = 64


def by_distance(builder: Builder, value: str, length: Size, unlimited: int) -> Array | None:
    """A [1, heads, length, length] value as [heads, 2 * radius + 1], at `radius + query - key`.

    The radius covers the longest input, but at most `unlimited` tokens.
    """
    shape, name = builder.shape(value), sizes.symbol_name(length)
    if (shape[0], *shape[2:]) != (1, length, length) or not isinstance(shape[1], int):
        return None
    longest = builder.limits[name].most if name else length if isinstance(length, int) else None
    found = _Shifter(builder, min(longest or unlimited, unlimited) - 1).at(value, 2, 3)
    if found is not None and found.drift == 0:
        return found.array[0, :, :, 0]
    return _read_off_whole(builder, value, name, longest) if longest and longest <= _LONGEST_WHOLE else None


class _Shifted(NamedTuple):
    """A value for one key, at column 0, and queries on both sides. It grows by `drift` when all move on by one."""

    array: Array
    drift: int


class _Shifter:
    """Proves from its arithmetic that moving queries and keys together leaves a value alone, at any length."""

    def __init__(self, builder: Builder, radius: int) -> None:
        self.builder, self.queries = builder, np.arange(-radius, radius + 1, dtype=np.int64)
        self.at = functools.cache(self._at)

    def _at(self, value: str, query_axis: int | None, key_axis: int | None, depth: int = 0) -> _Shifted | None:
        b, node = self.builder, self.builder.producers.get(value)
        if value in b.constants and query_axis is key_axis is None:
            return _Shifted(b.constants[value], 0)
        if node is None or node.casts or depth > _DEEPEST or query_axis == key_axis is not None:
            return None
        if node.op == "range" and (query_axis, key_axis) != (None, None):
            start, step = node.attrs["start"], node.attrs["step"]
            columns = self.queries if key_axis is None else np.zeros(1, np.int64)
            return _Shifted(start + step * columns, step) if isinstance(start, int) else None
        by_query, by_key = (
            [None] * len(node.inputs) if axis is None else following(node, b.types, axis)
            for axis in (query_axis, key_axis)
        )
        if by_query is None or by_key is None:
            return None
        operands = []
        for name, *axes in zip(node.inputs, by_query, by_key, strict=True):
            operands.append(None if name is None else self.at(name, *axes, depth + 1))
            if name is not None and operands[-1] is None:
                return None
        lengths = {query_axis: len(self.queries), key_axis: 1}
        if "shape" in node.attrs:
            shape = tuple(lengths.get(axis, size) for axis, size in enumerate(node.attrs["shape"]))
            node = replace(node, attrs={"shape": shape})
        drift = self._drift(node, [operand.drift for operand in operands if operand])
        if drift is None or sizes.symbols_in(tuple(node.attrs.values())):
            return None
        try:
            return _Shifted(run_node(node, [operand and operand.array for operand in operands], b.stored, {}), drift)
        except OctavoError:  # a lookup that only short inputs stay inside
            return None

    def _drift(self, node: Node, drifts: list[int]) -> int | None:
        if not any(drifts):
            return 0
        if node.has(Trait.VIEW):
            return drifts[0]
        if node.kind in ("less", "less_equal", "equal"):
            return 0 if drifts[0] == drifts[1] else None
        if node.kind == "mul":
            factors = [number for name in node.operands if (number := number_in(self.builder, name)) is not None]
            return sum(drifts) * int(factors[0]) if factors else None
        signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(node.kind)
        return None if signs is None else sum(sign * drift for sign, drift in zip(signs, drifts, strict=True))


def _read_off_whole(builder: Builder, value: str, length: str | None, longest: int) -> Array | None:
    """Tabulates by evaluating at the longest length, for a value cut from a stored matrix or computed in floats."""
    graph = builder.graph({"bias": value})
    if graph.ancestors([value]) & graph.inputs.keys():
        return None
    if not all(_only_counts_to(graph, node, length) for node in graph.nodes):
        return None
    whole = evaluate(graph, [value], {}, {length: longest} if length else {})[0][0]
    if not np.array_equal(whole[:, 1:, 1:], whole[:, :-1, :-1]):
        return None
    return np.concatenate([whole[:, 0, :0:-1], whole[:, :, 0]], axis=1)


def _only_counts_to(graph: Graph, node: Node, length: str | None) -> bool:
    """Whether a shorter input just cuts the node's result short, so that one table serves every length."""
    whole_axes = all(
        isinstance(size, int) or sizes.symbol_name(size) == length for size in graph.types[node.name].shape
    )
    if "start" in node.attrs:
        return whole_axes and isinstance(node.attrs["start"], int)
    local = node.has(Trait.POINTWISE | Trait.VIEW) or node.op == "embedding"
    return whole_axes and local and (node.op != "reshape" or only_moves_ones(graph, node))
