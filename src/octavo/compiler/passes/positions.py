"""Reads the terms of attention's bias in which a query or a key meets a vector that their distance picks.

Models multiply each token by a whole table, and then gather from those products. As operands of attention, the tables
need no [batch, heads, queries, keys] tensor, and only the distances that an input holds are multiplied.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octavo.compiler.passes.attention import unscaled
from octavo.compiler.passes.simplify import counted_axis
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Node
from octavo.graph.ops.attention import POSITION_TABLES
from octavo.graph.patterns import before_views, producer, scaled_by_number

_DEEPEST = 16


class PositionTerm(NamedTuple):
    operand: str  # one of POSITION_TABLES
    table: Array  # [rows, heads * depth], scaled as attention's own keys or queries are
    rows: Array  # [2 * radius + 1], by how far the key is behind the query


def with_positions(builder: Builder, attention: Node, terms: list[PositionTerm]) -> Node:
    by_operand = {term.operand: term for term in terms}
    rows = [by_operand[name].rows if name in by_operand else np.zeros_like(terms[0].rows) for name in POSITION_TABLES]
    tables = {term.operand: builder.constant(term.table, f"{attention.name}.{term.operand}") for term in terms}
    return attention.with_operands(**tables, position_rows=builder.shared_constant(np.stack(rows), "position_rows"))


class PositionReader:
    """Reads the terms of an attention's bias that come from tables of relative positions.

    `by_distance` tabulates a [1, 1, tokens, tokens] value, if it can.
    """

    def __init__(self, builder: Builder, attention: Node, by_distance: Callable[[str], Array | None]) -> None:
        self.builder, self.attention, self.by_distance = builder, attention, by_distance
        self.batch, self.tokens, _ = builder.shape(attention.operand("query"))
        self.heads = attention.attrs["heads"]

    def terms(self, value: str) -> list[PositionTerm] | None:
        """The terms that add up to a value, if they are all of this kind."""
        attrs = self.attention.attrs
        is_free = attrs["key_heads"] == self.heads and attrs["scale"] and not self.attention.optional("position_rows")
        return self._terms(value, 1 / attrs["scale"], False, 0) if is_free else None

    def _terms(self, value: str, factor: float, is_turned: bool, depth: int) -> list[PositionTerm] | None:
        b, node = self.builder, self.builder.producers.get(value)
        if node is None or node.casts or depth > _DEEPEST or not self._is_by_head(value, self.tokens):
            return None
        if node.op == "gather":
            term = self._gathered(node, factor, is_turned)
            return term and [term]
        if node.kind == "add":
            first, second = (self._terms(name, factor, is_turned, depth + 1) for name in node.operands)
            return first and second and first + second
        if node.op == "reshape":
            return self._terms(node.input, factor, is_turned, depth + 1)
        if node.op == "transpose" and node.attrs["order"] in ((0, 2, 1), (0, 1, 3, 2)):
            return self._terms(node.input, factor, not is_turned, depth + 1)
        scaled = scaled_by_number(b, node)
        return self._terms(scaled[0], factor * scaled[1], is_turned, depth + 1) if scaled else None

    def _is_by_head(self, value: str, width: sizes.Size) -> bool:
        """Whether it has a matrix of this width, with a row for each token, for each sequence's each head."""
        shape = self.builder.shape(value)
        stacks = ((self.batch, self.heads), (self.batch * self.heads,))
        return shape[-2:] == (self.tokens, width) and shape[:-2] in stacks

    def _gathered(self, gather: Node, factor: float, is_turned: bool) -> PositionTerm | None:
        """`(tokens @ table).gather(-1, index)`. The tokens are the keys if the result is then transposed."""
        b, (products, *counters, index) = self.builder, gather.operands
        *stack, count = b.shape(products)
        if gather.attrs["axis"] + len(counters) != len(stack) or not self._is_by_head(products, count):
            return None
        for axis, counter in enumerate(counters, -1 - len(counters)):
            if counted_axis(b, counter) != axis or b.shape(counter)[axis] != b.shape(products)[axis]:
                return None
        product = producer(b, before_views(b, products, "reshape"), "matmul")
        if product is None or product.casts or b.shape(product.name) != (self.batch, self.heads, self.tokens, count):
            return None
        tokens, own_factor = unscaled(b, product.input)
        table, rows = self._table(product.operand("multiplier")), self._rows(index)
        if table is None or rows is None or not self._are_heads_of(tokens, "key" if is_turned else "query"):
            return None
        if not isinstance(count, int) or len(table) != 1 or rows.min() < -count or rows.max() >= count:
            return None
        by_head = np.broadcast_to(table[0], (self.heads, sizes.evaluate(b.shape(tokens)[-1], {}), count))
        by_row = by_head.reshape(-1, count).T * np.float32(factor * own_factor)
        return PositionTerm(POSITION_TABLES[is_turned], by_row, (rows[::-1] if is_turned else rows) % count)

    def _are_heads_of(self, value: str, operand: str) -> bool:
        b = self.builder
        if b.shape(value)[:-1] != (self.batch, self.heads, self.tokens):
            return False
        if self.heads > 1:
            turn = producer(b, value, "transpose")
            if turn is None or turn.attrs["order"] != (0, 2, 1, 3):
                return False
            value = turn.input
        return before_views(b, value, "reshape") == before_views(b, self.attention.operand(operand), "reshape")

    def _table(self, value: str) -> Array | None:
        """A constant with four axes, of which those that it is only repeated along have size 1."""
        b = self.builder
        if value in b.constants:
            return b.constants[value].reshape((1,) * (4 - b.types[value].rank) + b.constants[value].shape)
        view = producer(b, value, "broadcast", "transpose") if b.types[value].rank == 4 else None
        if view is None or (table := self._table(view.input)) is None:
            return None
        return table.transpose(view.attrs["order"]) if view.op == "transpose" else table

    def _rows(self, index: str) -> Array | None:
        b, index = self.builder, before_views(self.builder, index, "broadcast")
        if b.shape(index)[-2:] != (self.tokens, self.tokens) or sizes.product(b.shape(index)[:-2]) != 1:
            return None
        rows = self.by_distance(b.with_rank(index, 4))
        return None if rows is None else rows[0]
