"""Follows a linear layer's columns through the nodes after it, so that fusion sees arithmetic and not spelling.

Models cut, turn and join features in many ways to the same end. Running those nodes on column numbers says which
columns each feature is made of.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from octavo.graph import sizes
from octavo.graph.ir import Array, Graph, Node
from octavo.runtime.lowering.packing import Packing
from octavo.runtime.lowering.support import has_kernel

# A term is `sign * column`, times an entry of a table if it has one. With a sign of 0 it is absent.
TERM = np.dtype([("sign", np.int32), ("column", np.int32), ("table", np.int32), ("entry", np.int32)])
NO_TABLE = -1


@dataclass(frozen=True)
class Features:
    """A value whose features are each the sum of two terms, made from one row of a layer's result."""

    layer: Node
    terms: Array  # [*the axes after the rows', 2]
    nodes: frozenset[str]  # from the layer to the value
    norm: Node | None = None  # if it has one, the terms are of columns that this has normalized

    @property
    def is_one_term(self) -> bool:
        return not self.terms["sign"][..., 1].any()

    @property
    def first_column(self) -> int | None:
        """Where the features start among the columns, if they are a run of them and nothing more."""
        terms = self.terms.reshape(-1, 2)
        first = int(terms["column"][0, 0])
        return first if np.array_equal(terms, plain_terms(first, len(terms))) else None


def plain_terms(first: int, count: int) -> Array:
    terms = np.zeros((count, 2), TERM)
    terms["sign"][:, 0], terms["column"][:, 0], terms["table"][:, 0] = 1, np.arange(first, first + count), NO_TABLE
    return terms


def _numbers(shape: sizes.Shape) -> tuple[int, ...]:
    return tuple(sizes.evaluate(size, {}) for size in shape)


class FeatureFlow(dict[str, Features]):
    """The features of each value that can be followed. A term's `table` is an index into `tables`."""

    def __init__(self, graph: Graph, packing: Packing) -> None:
        self._graph = graph
        self.tables: list[str] = []
        for node in graph.nodes:
            if node.op == "linear" and has_kernel(graph, node):
                width = graph.stored[node.weight].shape[0]
                self[node.name] = Features(node, plain_terms(0, width), frozenset([node.name]))
            elif (sources := [self[name] for name in node.operands if name in self]) and not node.casts:
                first, shape = sources[0], graph.types[node.name].shape
                rows = graph.types[first.layer.name].shape[:-1]
                is_alike = all(each.layer is first.layer and each.norm is first.norm for each in sources)
                keeps_rows = shape[: len(rows)] == rows and (node.name in packing) == (first.layer.name in packing)
                features = shape[len(rows) :]
                is_fixed = features and all(isinstance(size, int) and size > 0 for size in features)
                if (
                    is_alike
                    and keeps_rows
                    and is_fixed
                    and (terms := self._terms(node, sources, len(rows))) is not None
                ):
                    nodes = frozenset([node.name]).union(*(each.nodes for each in sources))
                    norm = node if node.op == "norm" else first.norm
                    self[node.name] = replace(first, terms=terms, nodes=nodes, norm=norm)

    def _terms(self, node: Node, sources: list[Features], row_axes: int) -> Array | None:
        first, attrs, types = sources[0], node.attrs, self._graph.types
        shape, is_whole = _numbers(types[node.name].shape[row_axes:]), len(sources) == len(node.operands)
        if node.op == "reshape":
            return first.terms.reshape(*shape, 2) if math.prod(shape) * 2 == first.terms.size else None
        if node.op == "slice" and attrs["axis"] >= row_axes and isinstance(attrs["start"], int):
            places, axis = attrs["start"] + attrs["step"] * np.arange(attrs["length"]), attrs["axis"] - row_axes
            fits = places.min() >= 0 and places.max() < first.terms.shape[axis]
            return first.terms.take(places, axis) if fits else None
        if node.op == "concat" and attrs["axis"] >= row_axes and is_whole:
            return np.concatenate([each.terms for each in sources], attrs["axis"] - row_axes)
        if not all(each.is_one_term and each.terms.shape[:-1] == shape for each in sources):
            return None
        if node.op == "norm":
            is_fixed = all(name in self._graph.constants for name in node.parameters)
            return first.terms if is_fixed and not first.norm and first.first_column is not None else None
        terms = first.terms.copy()
        if node.kind == "neg":
            terms["sign"] *= -1
        elif node.kind in ("add", "sub") and is_whole:
            terms[..., 1] = sources[1].terms[..., 0]
            terms["sign"][..., 1] *= 1 if node.kind == "add" else -1
        elif node.kind == "mul" and not is_whole and (terms["table"][..., 0] == NO_TABLE).all():
            table = next(name for name in node.operands if name not in self)
            if table not in self.tables:
                self.tables.append(table)
            entries = _numbers(types[table].shape[-len(shape) :])
            terms["table"][..., 0] = self.tables.index(table)
            terms["entry"][..., 0] = np.arange(math.prod(entries)).reshape(entries)
        else:
            return None
        return terms


def is_read_only_by(graph: Graph, nodes: frozenset[str], reader: Node, read: set[str]) -> bool:
    """Whether nothing needs these nodes' values but each other, and the reader for those that are `read`."""
    return nodes.isdisjoint(graph.results) and all(
        user.name in nodes or (user is reader and name in read) for name in nodes for user in graph.users[name]
    )
