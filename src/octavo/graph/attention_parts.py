"""Writes attention out as the products, masks and softmax that it stands for, each with its casts."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Cast, Graph, Node
from octavo.graph.ops.attention import HIDDEN, QUERY_KEY_VALUE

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

    def masked(self, scores: str) -> str:
        b, attrs = self.builder, self.node.attrs
        if self.distance_bias:
            span = b.shape(self.distance_bias)[1]
            assert isinstance(span, int)
            places = b.apply("add", self.behind(), span // 2)
            scores = b.apply("add", scores, b.emit("gather", self.distance_bias, places, axis=1))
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
        (keys, _), (values, mean) = self.about_mean(self.key, "key"), self.about_mean(self.value, "value")
        first = self.casts(input="query", multiplier="key", output="product")
        product = b.emit("matmul", self.by_head(self.query, attrs["heads"]), b.swap_axes(keys, 2, 3), casts=first)
        scores = self.masked(b.apply("mul", product, attrs["scale"]))
        may_see_nothing = self.bias or (not self.lean and (self.key_mask or attrs["window"] is not None))
        blind = b.apply("equal", b.reduce("max", scores, 3), -math.inf) if may_see_nothing else None
        scores = b.apply("where", blind, 0.0, scores) if blind else scores
        weights = b.emit("softmax", scores, casts=self.casts(output="probabilities"))
        mixed = b.emit("matmul", weights, values, casts=self.casts(input="weights", multiplier="value"))
        mixed = b.apply("add", mixed, mean) if mean else mixed
        mixed = b.swap_axes(b.apply("where", blind, 0.0, mixed) if blind else mixed, 1, 2)
        _, _, heads, depth = b.shape(mixed)
        return self.cast(b.reshape(mixed, (self.batch, self.queries, heads * depth)), "output")
