"""Reads attention's additive bias by what it means, into a key mask, causality, a window and a distance table.

Those fields let the runtime skip padding and keep memory linear in length. Whatever is not understood stays
in the bias, which is slower and still right.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from octavo.graph import sizes
from octavo.graph.builder import Builder, rewrite
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Array, Graph, Node
from octavo.graph.meanings import as_function_of, chain_sources, only_moves_ones
from octavo.graph.ops.attention import BIAS, DISTANCE_BIAS, HIDDEN, KEY, KEY_MASK, QUERY
from octavo.graph.patterns import call, match, number_in, producer
from octavo.passes.simplify import counted_axis, reshape_alike

_LONGEST_TABLE = 2048  # the table is read off a whole [heads, length, length] bias


def read_masks(graph: Graph) -> Graph:
    tables: dict[str, str | None] = {}  # layers usually share one

    def rule(builder: Builder, node: Node) -> str | None:
        bias = node.inputs[BIAS] if node.op == "attention" else None
        if bias is None or node.attrs["query_start"]:
            return None
        reader = _Reader(builder, node, tables)
        for term in _split(builder, bias, "add"):
            reader.read_term(term)
        return reader.attention()

    return rewrite(graph, rule)


def _split(builder: Builder, value: str, function: str) -> Iterator[str]:
    """The operands of a nest of one function, each with the axes that it depends on and the nest's rank."""
    rank = builder.types[value].rank
    node = builder.producers.get(value)
    if node is not None and node.kind in (function, "broadcast"):
        for operand in node.operands:
            yield from _split(builder, builder.with_rank(operand, rank), function)
    elif (
        node is not None
        and only_moves_ones(builder, node)
        and (inner := producer(builder, node.operands[0], function, "broadcast"))
    ):
        for part in _split(builder, inner.name, function):
            yield reshape_alike(builder, part, builder.shape(inner.name), builder.shape(value))
    else:
        yield value


def _truth_table(builder: Builder, value: str) -> tuple[str, Array] | None:
    """A boolean and what `value` is where that is false and true, if it is a function of one boolean or mask."""
    shape = builder.shape(value)
    node = builder.producers.get(value)
    if node is not None and only_moves_ones(builder, node):
        found = _truth_table(builder, node.operands[0])
        return found and (builder.reshape(found[0], shape), found[1])
    if value in builder.inputs and builder.inputs[value].is_mask:
        return builder.convert(value, "bool"), np.array([0, 1], builder.dtype(value))
    for source in reversed(chain_sources(builder, value)):
        function, found = as_function_of(builder, value, source), _truth_table(builder, source)
        if function and found:
            return builder.reshape(found[0], shape), function(found[1])
    return (value, np.array([False, True])) if builder.dtype(value) == "bool" else None


def _true_where(builder: Builder, flag: str, table: Array) -> str:
    """The boolean that is `table[flag]`."""
    if table[0] == table[1]:
        return builder.scalar(bool(table[0]), "bool")
    return flag if table[1] else builder.apply("not", flag)


class _Reader:
    def __init__(self, builder: Builder, node: Node, tables: dict[str, str | None]) -> None:
        self.builder, self.node, self.tables = builder, node, tables
        self.inputs, self.attrs = list(node.inputs), dict(node.attrs)
        self.batch, self.queries, _ = builder.shape(node.operands[QUERY])
        self.keys = builder.shape(node.operands[KEY])[1]
        self.unread: list[str] = []

    def attention(self) -> str:
        add = functools.partial(self.builder.apply, "add")
        self.inputs[BIAS] = functools.reduce(add, self.unread) if self.unread else None
        return self.builder.emit("attention", *self.inputs, casts=self.node.casts, **self.attrs)

    def read_term(self, term: str) -> None:
        builder = self.builder
        if number_in(builder, term) == 0:
            return
        found = _truth_table(builder, term)
        if found is not None and ((found[1] == 0) | (found[1] <= HIDDEN)).all():
            flag, biases = found
            visible = builder.with_rank(_true_where(builder, flag, biases == 0), 4)
            for condition in _split(builder, visible, "and"):
                if not self._read_condition(condition):
                    self.unread.append(builder.apply("where", condition, 0.0, float(biases.min())))
        elif not self._read_distances(term):
            self.unread.append(term)

    def _read_condition(self, condition: str) -> bool:
        builder = self.builder
        if number_in(builder, condition) is True:
            return True
        batch, heads, queries, keys = builder.shape(condition)
        if heads == queries == 1:
            found = _truth_table(builder, builder.reshape(condition, (batch, keys)))
            assert found is not None
            # Rebuilt from its source, so that every layer's mask, and pooling's, is the very same value.
            mask = builder.broadcast(
                _true_where(builder, _plainest(builder, found[0]), found[1]), (self.batch, self.keys)
            )
            earlier = self.inputs[KEY_MASK]
            self.inputs[KEY_MASK] = mask if earlier is None else builder.apply("and", earlier, mask)
            return True
        if (queries, keys) != (self.queries, self.keys):
            return False
        while (node := producer(builder, condition, "reshape")) and builder.shape(node.operands[0])[-2:] == (
            queries,
            keys,
        ):
            condition = node.operands[0]
        found_pair = match(builder, condition, call("less_equal", "key", "query"))
        if found_pair and [counted_axis(builder, found_pair[name]) for name in ("query", "key")] == [-2, -1]:
            self.attrs["causal"] = True
            return True
        near = match(builder, condition, call("less_equal", call("abs", call("sub", "a", "b")), "window"))
        window = number_in(builder, near["window"]) if near else None
        if (
            near
            and isinstance(window, int)
            and window >= 0
            and {counted_axis(builder, near[n]) for n in "ab"} == {-2, -1}
        ):
            self.attrs["window"] = min(window, window if self.attrs["window"] is None else self.attrs["window"])
            return True
        return False

    def _read_distances(self, term: str) -> bool:
        if self.inputs[DISTANCE_BIAS] is not None or self.queries != self.keys:
            return False
        if term not in self.tables:
            self.tables[term] = _distance_table(self.builder, term, self.keys)
        self.inputs[DISTANCE_BIAS] = self.tables[term]
        return self.tables[term] is not None


def _plainest(builder: Builder, value: str) -> str:
    """The same value, without reshapes that cancel."""
    shape = builder.shape(value)
    while node := producer(builder, value, "reshape"):
        value = node.operands[0]
    return builder.reshape(value, shape)


def _distance_table(builder: Builder, term: str, length: sizes.Size) -> str | None:
    """Tabulates a bias that depends only on how far apart the query and the key are."""
    name = sizes.symbol_name(length)
    longest = builder.limits[name].most if name else length
    if not isinstance(longest, int) or longest > _LONGEST_TABLE or builder.shape(term)[::2] != (1, length):
        return None
    graph = builder.graph({"bias": term})
    if builder.shape(term)[3] != length or graph.ancestors([term]) & graph.inputs.keys():
        return None
    if not all(_only_counts_to(graph, node, name) for node in graph.nodes):
        return None
    bias = evaluate(graph, [term], {}, {name: longest} if name else {})[0][0]
    if not np.array_equal(bias[:, 1:, 1:], bias[:, :-1, :-1]):
        return None
    return builder.constant(np.concatenate([bias[:, 0, :0:-1], bias[:, :, 0]], axis=1), "distance_bias")


def _only_counts_to(graph: Graph, node: Node, length: str | None) -> bool:
    """Whether a shorter input just cuts the node's result short, so that one table serves every length."""
    whole_axes = all(
        isinstance(size, int) or sizes.symbol_name(size) == length for size in graph.types[node.name].shape
    )
    if node.op in ("range", "slice"):
        return whole_axes and isinstance(node.attrs["start"], int)
    local = node.op in ("elementwise", "convert", "embedding", "transpose", "broadcast") or only_moves_ones(graph, node)
    return whole_axes and local
