"""Writes attention out as the products, masks and softmax that it stands for, each with its casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Cast, Graph, Node
from octavo.graph.ops.attention import HIDDEN, POSITION_TABLES, QUERY_KEY_VALUE

_LEAN_MASK = -1e30  # finite, and still so when several are added


def spell_out_attention(graph: Graph, lean: bool = False) -> Graph:
    """Replaces each attention node with its parts.

    `lean` is for other runtimes, where each pass over the scores counts. It only adds its masks, so a query that
    sees no key gets the mean value and not zero, and it is for attention that has no casts inside."""

    def rule(builder: Builder, node: Node) -> str | None:
        return _Speller(builder, node, lean).result() if node.op == "attention" else None

    return rewrite(graph, rule)


class _Speller:
    def __init__(self, builder: Builder, node: Node, lean: bool) -> None:
        self.builder, self.node, self.lean = builder, node, lean
        self.query, self.key, self.value = map(node.operand, QUERY_KEY_VALUE)
        self.key_mask, self.bias, self.distance_bias = map(node.optional, ("key_mask", "bias", "distance_bias"))
        self.batch, self.queries, _ = builder.shape(self.query)
        self.keys = builder.shape(self.key)[1]

    def casts(self, **slots: str) -> dict[str, Cast]:
        """A part's slots, each filled from one of attention's."""
        casts = self.node.casts
        return {slot: replace(casts[inner], centred=False) for slot, inner in slots.items() if inner in casts}

    def cast(self, x: str, slot: str) -> str:
        return self.builder.emit("identity", x, casts=self.casts(input=slot)) if slot in self.node.casts else x

    def by_head(self, x: str, distinct: int) -> str:
        b, heads = self.builder, self.node.attrs["heads"]
        batch, tokens, width = b.shape(x)
        assert isinstance(width, int)
        x = b.swap_axes(b.reshape(x, (batch, tokens, distinct, width // distinct)), 1, 2)
        if distinct == heads:
            return x
        rest = b.shape(x)[2:]
        shared = b.broadcast(b.reshape(x, (batch, distinct, 1, *rest)), (batch, distinct, heads // distinct, *rest))
        return b.reshape(shared, (batch, heads, *rest))

    def about_mean(self, x: str, slot: str) -> tuple[str, str | None]:
        """Keys or values, with masked ones as zeros, and the mean that was taken off them, if any."""
        b, x = self.builder, self.by_head(x, self.node.attrs["key_heads"])
        real = b.reshape(self.key_mask, (self.batch, 1, self.keys, 1)) if self.key_mask and not self.lean else None
        x = b.apply("where", real, x, 0.0) if real else x
        if slot not in self.node.casts or not self.node.casts[slot].centred:
            return x, None
        count = b.reduce("sum", b.convert(real, "int64"), 2) if real else b.size_value(self.keys)
        mean = b.apply("div", b.reduce("sum", x, 2), b.convert(b.apply("maximum", count, 1), "float32"))
        x = b.apply("sub", x, mean)
        return b.apply("where", real, x, 0.0) if real else x, mean

    def query_columns(self) -> str:
        return self.builder.reshape(self.builder.range(self.queries, self.node.attrs["query_start"]), (self.queries, 1))

    def behind(self) -> str:
        """[queries, keys]: how many columns each key is before each query."""
        return self.builder.apply("sub", self.query_columns(), self.builder.range(self.keys))

    def by_distance(self, table: str) -> str:
        """[rows, queries, keys], from [rows, 2 * radius + 1]."""
        b, span = self.builder, self.builder.shape(table)[1]
        assert isinstance(span, int)
        return b.emit("gather", table, b.apply("add", self.behind(), span // 2), axis=1)

    def product(self, left: str, right: str, **slots: str) -> str:
        """Each vector of the one times each of the other."""
        return self.builder.emit("matmul", left, self.builder.swap_axes(right, 2, 3), casts=self.casts(**slots))

    def position_terms(self, queries: str, keys: str, mean_key: str | None) -> Iterator[str]:
        b = self.builder
        for side, name in enumerate(POSITION_TABLES):
            if not (stored := self.node.optional(name)):
                continue
            table = self.by_head(b.with_rank(stored, 3), self.node.attrs["heads"])
            rows = self.by_distance(b.slice(self.node.operand("position_rows"), 0, side, 1))
            if name == "position_keys":
                terms = self.product(queries, table, input="query", multiplier="key")
                tokens = b.reshape(b.range(self.queries), (self.queries, 1))
            else:
                terms = self.product(keys, table, input="key", multiplier="query")
                terms = b.apply("add", terms, self.product(mean_key, table)) if mean_key else terms
                tokens = b.range(self.keys)
            yield b.emit("gather", terms, tokens, b.reshape(rows, (self.queries, self.keys)), axis=2)

    def scores(self, keys: str, mean_key: str | None) -> str:
        b, scale, cap = self.builder, self.node.attrs["scale"], self.node.attrs["soft_cap"]
        queries = self.by_head(self.query, self.node.attrs["heads"])
        product = self.product(queries, keys, input="query", multiplier="key", output="product")
        if cap:
            product = b.apply("add", product, self.product(queries, mean_key)) if mean_key else product
            scores = b.apply("mul", b.apply("tanh", b.apply("mul", product, scale / cap)), cap)
        else:
            scores = b.apply("mul", product, scale)
        for term in self.position_terms(queries, keys, mean_key):
            scores = b.apply("add", scores, b.apply("mul", term, scale))
        return scores

    def with_masked_queries(self, mixed: str) -> str:
        b, attrs = self.builder, self.node.attrs
        real = b.slice(self.node.operand("key_mask"), 1, attrs["query_start"], self.queries)
        total = b.reduce("sum", self.by_head(self.value, attrs["key_heads"]), 2)
        mean = b.apply("div", total, b.convert(b.size_value(self.keys), "float32"))
        return b.apply("where", b.reshape(real, (self.batch, 1, self.queries, 1)), mixed, mean)

    def masked(self, scores: str) -> str:
        b, attrs = self.builder, self.node.attrs
        if self.distance_bias:
            scores = b.apply("add", scores, self.by_distance(self.distance_bias))
        if self.bias:
            scores = b.apply("add", scores, self.bias)
        seen = [b.reshape(self.key_mask, (self.batch, 1, 1, self.keys))] if self.key_mask else []
        if attrs["causal"]:
            seen.append(b.apply("less_equal", b.reshape(b.range(self.keys), (1, self.keys)), self.query_columns()))
        if attrs["window"] is not None:
            seen.append(b.apply("less_equal", b.apply("abs", self.behind()), attrs["window"]))
        if seen:
            visible = functools.reduce(functools.partial(b.apply, "and"), seen)
            if self.lean:
                return b.apply("add", scores, b.apply("where", visible, 0.0, _LEAN_MASK))
            scores = b.apply("where", visible, scores, -math.inf)
        if "scores" not in self.node.casts:
            return scores
        hidden = b.apply("less_equal", scores, HIDDEN)
        return b.apply("where", hidden, scores, self.cast(b.apply("where", hidden, 0.0, scores), "scores"))

    def result(self) -> str:
        b, attrs = self.builder, self.node.attrs
        (keys, mean_key), (values, mean) = self.about_mean(self.key, "key"), self.about_mean(self.value, "value")
        scores = self.masked(self.scores(keys, mean_key))
        may_see_nothing = self.bias or (not self.lean and (self.key_mask or attrs["window"] is not None))
        blind = b.apply("equal", b.reduce("max", scores, 3), -math.inf) if may_see_nothing else None
        scores = b.apply("where", blind, 0.0, scores) if blind else scores
        weights = b.emit("softmax", scores, casts=self.casts(output="probabilities"))
        mixed = b.emit("matmul", weights, values, casts=self.casts(input="weights", multiplier="value"))
        mixed = b.apply("add", mixed, mean) if mean else mixed
        mixed = b.apply("where", blind, 0.0, mixed) if blind else mixed
        mixed = b.swap_axes(self.with_masked_queries(mixed) if attrs["masks_queries"] else mixed, 1, 2)
        _, _, heads, depth = b.shape(mixed)
        return self.cast(b.reshape(mixed, (self.batch, self.queries, heads * depth)), "output")
