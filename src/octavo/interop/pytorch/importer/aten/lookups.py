"""Embeddings, and bags of them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import expect
from octavo.graph.patterns import call, match, producer
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.movement import take_along
from octavo.interop.pytorch.importer.aten.registry import handles

_SUM, _MEAN, _MAX = range(3)

handles("embedding")(lambda b, out, table, ids, *_, **__: b.emit("embedding", ids, table, None))


@handles("embedding_renorm")
def _renorm(b: Builder, out: Type, table: str, ids: str, max_norm: float, norm_type: float) -> str:
    """PyTorch shortens each row just before it is looked up, so shortening them all gives the same lookups."""
    expect(table in b.constants, "on a table that is not a constant")
    lengths = np.linalg.norm(b.constants[table], norm_type, axis=1, keepdims=True)
    factors = np.where(lengths > max_norm, max_norm / (lengths + 1e-7), 1).astype(np.float32)
    return b.shared_constant(b.constants[table] * factors, f"{table}.renormed")


@handles("embedding_bag")
def _embedding_bag(
    b: Builder,
    out: list[Type],
    table: str,
    ids: str,
    offsets: str,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: str | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[str]:
    bags: _RowBags | _RaggedBags
    if _are_rows(b, ids, offsets) and not include_last_offset:
        bags, ids = _RowBags(b), b.producers[ids].input
    else:
        bags = _RaggedBags(b, ids, offsets, out[0].shape[0])
    column = (*b.shape(ids), 1)
    rows, counted = b.emit("embedding", ids, table, None), b.filled(True, "bool", column)
    if per_sample_weights is not None:
        rows = b.apply("mul", rows, b.reshape(per_sample_weights, column))
    if padding_idx is not None:
        padding_idx %= sizes.evaluate(b.shape(table)[0], {})
        counted = b.reshape(b.apply("not", b.apply("equal", ids, padding_idx)), column)
        rows = b.apply("where", counted, rows, -math.inf if mode == _MAX else 0.0)
    counts = b.convert(bags.sums(b.convert(counted, "int64")), "float32")
    if mode == _MAX:
        result = b.apply("where", b.apply("equal", counts, 0), 0.0, bags.maxima(rows))
    else:
        result = b.apply("div", bags.sums(rows), b.apply("maximum", counts, 1) if mode == _MEAN else 1)
    return [b.reshape(result, out[0].shape)]


@handles("_embedding_bag _embedding_bag_forward_only")
def _inner_embedding_bag(b: Builder, out: list[Type], *arguments: Any) -> list[str]:
    """The same, once a negative `padding_idx` has been counted from the end. Here -1 means that there is none."""
    return _embedding_bag(b, out, *(arguments[:8] if arguments[8:] == (-1,) else arguments))


def _are_rows(b: Builder, ids: str, offsets: str) -> bool:
    """Whether these are a flattened matrix and the starts of its rows, which is how PyTorch passes one."""
    flat = producer(b, ids, "reshape")
    if flat is None or b.types[flat.input].rank != 2:
        return False
    count, length = b.shape(flat.input)
    if isinstance(length, int):
        return offsets == b.range(count, 0, length)
    found = match(b, offsets, call("add", call("mul", "counter", "step"), 0))
    return found == {"counter": b.range(count), "step": b.size_value(length)}


class _RowBags:
    """Bags that lie along the second axis."""

    def __init__(self, b: Builder) -> None:
        self.b = b

    def sums(self, rows: str) -> str:
        return self.b.reduce("sum", rows, 1)

    def maxima(self, rows: str) -> str:
        return self.b.reduce("max", rows, 1)


class _RaggedBags:
    """Bags that follow each other along the first axis. Memory stays linear, however many there are."""

    def __init__(self, b: Builder, ids: str, offsets: str, count: Size) -> None:
        self.b, self.offsets, (self.length,) = b, offsets, b.shape(ids)
        bounds = b.emit("concat", offsets, b.range(1, self.length), axis=0)
        self.starts, self.ends = b.slice(bounds, 0, 0, count), b.slice(bounds, 0, 1, count)

    def sums(self, rows: str) -> str:
        """Each bag's sum, as a difference of running sums. A second pass adds what the first lost to rounding."""
        b, parts = self.b, []
        zero = b.filled(0, b.dtype(rows), (1, b.shape(rows)[1]))
        for _ in range(2 if b.dtype(rows) == "float32" else 1):
            after = b.emit("cumsum", rows, axis=0)
            before = b.emit("concat", zero, after, axis=0)
            parts.append(b.apply("sub", *(b.emit("gather", before, at, axis=0) for at in (self.ends, self.starts))))
            rows = b.apply("sub", rows, b.apply("sub", after, b.slice(before, 0, 0, self.length)))
        return b.apply("add", *parts) if len(parts) == 2 else parts[0]

    def maxima(self, rows: str) -> str:
        """Each bag's maximum, which is its last entry once sorted by value and then, stably, by bag."""
        b, places = self.b, self.b.range(self.length)

        def order(x: Any) -> str:
            return b.emit("argsort", x, descending=False)

        ranks = order(order(b.emit("concat", self.offsets, places, axis=0)))
        bags = b.apply("sub", b.slice(ranks, 0, b.shape(self.offsets)[0], self.length), places)
        features = b.swap_axes(rows, 0, 1)
        by_value = order(features)
        last = b.emit("gather", order(b.emit("gather", bags, by_value, axis=0)), b.apply("sub", self.ends, 1), axis=1)
        return b.swap_axes(take_along(b, features, 1, take_along(b, by_value, 1, last)), 0, 1)
