"""Computes only the tokens that are used. A classifier reads one token of its last layer.

A slice of a few tokens moves up the graph for as long as each token is computed by itself. Through attention
it moves to the queries, while keys and values stay whole.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from octavo.graph.builder import Builder, Missed, rewrite
from octavo.graph.ir import Following, Graph, Node, op_of
from octavo.graph.ops.record import following, resized


class _Columns(NamedTuple):
    start: int
    length: int


def _columns_read(node: Node) -> _Columns | None:
    if node.op != "slice" or (node.attrs["axis"], node.attrs["step"]) != (1, 1):
        return None
    start, length = node.attrs["start"], node.attrs["length"]
    return _Columns(start, length) if isinstance(start, int) and isinstance(length, int) else None


def _token_axes(graph: Graph, node: Node) -> Following:
    if graph.types[node.name].rank < 3:
        return None
    if node.op == "attention" and following(node, graph.types, 0) is not None:
        axes = {"query": 1, "bias": 2 if node.bias and graph.types[node.bias].shape[2] != 1 else None}
        return [axes.get(operand) for operand in op_of(node).places]
    return following(node, graph.types, 1)


def _narrowed(graph: Graph) -> dict[str, _Columns]:
    """The values of which only a few tokens are needed, and which can be computed for just those."""
    # What each value's readers need of it. None is everything.
    needs: dict[str, set[_Columns | None]] = defaultdict(set, {value: {None} for value in graph.results})
    narrowed: dict[str, _Columns] = {}
    for node in reversed(graph.nodes):
        axes = _token_axes(graph, node)
        columns = next(iter(needs[node.name])) if len(needs[node.name]) == 1 else None
        if axes is not None and columns is not None:
            narrowed[node.name] = columns
            for name, axis in zip(node.inputs, axes, strict=True):
                needs[name or ""].add(columns if axis == 1 else None)
        else:
            for name in node.operands:
                needs[name].add(_columns_read(node))
    return narrowed


def missed_slices(graph: Graph) -> Iterator[Missed]:
    """The slices of a few tokens after attention that stay where they are."""
    narrowed, after_attention = _narrowed(graph), set[str]()
    for node in graph.nodes:
        if node.op == "attention" or not after_attention.isdisjoint(node.operands):
            after_attention.add(node.name)
        is_few = node.op == "slice" and node.attrs["axis"] == 1 and isinstance(node.attrs["length"], int)
        if is_few and node.name in after_attention and graph.types[node.name].rank > 2 and node.input not in narrowed:
            if not _columns_read(node):
                why = "the slice has a stride, or a start that depends on the length"
            elif _token_axes(graph, graph.producers[node.input]) is None:
                why = f"the {graph.producers[node.input].kind} before the slice does not compute each token by itself"
            else:
                why = "an output or another node reads the other tokens"
            yield Missed(node, "Tokens that a slice drops are computed", why)


def compute_only_used_tokens(graph: Graph) -> Graph:
    if not any(map(_columns_read, graph.nodes)):
        return graph
    narrowed = _narrowed(graph)

    def rule(builder: Builder, node: Node) -> str | None:
        old = graph.producers[node.name]
        if node.name not in narrowed:
            return node.input if _columns_read(old) and old.input in narrowed else None
        columns = narrowed[node.name]
        inputs = [
            name if name is None or axis is None or before in narrowed else builder.slice(name, axis, *columns)
            for name, before, axis in zip(node.inputs, old.inputs, _token_axes(graph, old) or (), strict=True)
        ]
        attrs = dict(node.attrs)
        if "shape" in attrs:
            attrs["shape"] = resized(attrs["shape"], 1, columns.length)
        if node.op == "attention":
            attrs["query_start"] += columns.start
        return builder.emit(node.op, *inputs, casts=node.casts, **attrs)

    return rewrite(graph, rule)
