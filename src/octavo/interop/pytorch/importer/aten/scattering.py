"""Scatters, and assignment through an index or a mask. Where an index repeats, the last update wins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import broadcast_shapes, expect, resized
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.elementwise import call_function
from octavo.interop.pytorch.importer.aten.registry import along, as_value, axis_of, count_from, handles

_REDUCTIONS = {None: "replace", "add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}
_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1}


def from_start(b: Builder, index: str, length: Size) -> str:
    """An index whose negative entries have been counted from the end. One outside the axis fails the call."""
    return b.emit("gather", count_from(b, 0, length), index, axis=0)


def scatter_along(
    b: Builder, x: str, axis: int, index: str, updates: str, reduction: str = "replace", includes_self: bool = True
) -> str:
    """`torch.scatter_reduce`. The index has the updates' shape, is not negative, and may be smaller than `x`.

    The reduction is "replace", "sum", "prod", "max", "min" or "mean".
    """
    shape, dtype = b.shape(x), b.dtype(x)
    for other, (length, covered) in enumerate(zip(shape, b.shape(index), strict=True)):
        if other != axis and covered != length:
            corner = scatter_along(b, b.slice(x, other, 0, covered), axis, index, updates, reduction, includes_self)
            return b.emit("concat", corner, b.slice(x, other, covered, length - covered), axis=other)
    if dtype == "bool" and reduction != "replace":
        x, updates = b.convert(x, "int64"), b.convert(updates, "int64")
        return b.convert(scatter_along(b, x, axis, index, updates, reduction, includes_self), "bool")

    def full(number: int, like: str) -> str:
        return b.filled(number, dtype, b.shape(like))

    if not includes_self:
        x = scatter_along(b, x, axis, index, full(_NEUTRAL[reduction], index) if reduction in _NEUTRAL else updates)
    if reduction != "mean":
        return b.emit("scatter", x, index, updates, axis=axis, reduction=reduction)
    counts = b.apply("maximum", scatter_along(b, full(includes_self, x), axis, index, full(1, index), "sum"), 1)
    return b.apply(
        "div" if dtype == "float32" else "floor_div", scatter_along(b, x, axis, index, updates, "sum"), counts
    )


def put(b: Builder, x: str, axis: int, indices: Sequence[str], values: str, reduction: str = "replace") -> str:
    """`x[:, ..., *indices] = values`, where integer indices take consecutive axes from `axis` on."""
    shape, end = b.shape(x), axis + len(indices)
    before, after, picked = shape[:axis], shape[end:], broadcast_shapes(*map(b.shape, indices))
    flat = from_start(b, indices[0], shape[axis])
    for index, length in zip(indices[1:], shape[axis + 1 : end], strict=True):
        flat = b.apply("add", b.apply("mul", flat, b.size_value(length)), from_start(b, index, length))
    listed = (*before, sizes.product(picked), *after)
    flat = b.broadcast(along(b, b.reshape(flat, (listed[axis],)), axis, len(listed)), listed)
    updates = b.reshape(b.broadcast(values, (*before, *picked, *after)), listed)
    joined = b.reshape(x, resized(listed, axis, sizes.product(shape[axis:end])))
    return b.reshape(scatter_along(b, joined, axis, flat, updates, reduction), shape)


@handles("scatter scatter_reduce")
def _scatter(
    b: Builder, out: Type, x: str, dim: int, index: str, src: Any, reduce: str | None = None, include_self: bool = True
) -> str:
    if 0 in b.shape(index):
        return x
    axis, rank = axis_of(b, x, dim), max(out.rank, 1)
    index, updates = b.with_rank(index, rank), as_value(b, src, out.dtype)
    for other, length in enumerate(b.shape(index) if b.shape(updates) else ()):
        updates = b.slice(updates, other, 0, length)
    updates, reduction = b.broadcast(updates, b.shape(index)), _REDUCTIONS.get(reduce, str(reduce))
    return b.reshape(scatter_along(b, b.with_rank(x, rank), axis, index, updates, reduction, include_self), out.shape)


handles("scatter_add")(lambda b, out, *operands: _scatter(b, out, *operands, reduce="sum"))


@handles("index_copy index_reduce")
def _scatter_slices(
    b: Builder, out: Type, x: str, dim: int, index: str, src: Any, reduce: str | None = None, include_self: bool = True
) -> str:
    axis, shape, count = axis_of(b, x, dim), out.shape or (1,), sizes.product(b.shape(index))
    places = b.broadcast(along(b, b.reshape(index, (count,)), axis, len(shape)), resized(shape, axis, count))
    return _scatter(b, out, x, dim, places, src, reduce, include_self)


@handles("index_add")
def _index_add(b: Builder, out: Type, x: str, dim: int, index: str, source: str, alpha: float = 1) -> str:
    return _scatter_slices(b, out, x, dim, index, call_function("mul", b, out, source, alpha), "sum")


@handles("index_fill")
def _index_fill(b: Builder, out: Type, x: str, dim: int, index: str, value: Any) -> str:
    return _scatter_slices(b, out, x, dim, from_start(b, index, (out.shape or (1,))[dim]), value)


@handles("index_put _unsafe_index_put")
def index_put(b: Builder, out: Type, x: str, indices: list[str | None], values: str, accumulate: bool = False) -> str:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given, values = [index for index in indices if index is not None], b.convert(values, out.dtype)
    if any(b.dtype(index) == "bool" for index in given):
        expect(len(given) == 1, "with a boolean index beside another")
        values = _spread_over_mask(b, out, axes[0], given[0], values)
        mask = along(b, given[0], axes[0] + b.types[given[0]].rank - 1, out.rank)
        return b.apply("where", mask, call_function("add", b, out, x, values) if accumulate else values, x)
    reduction = "sum" if accumulate else "replace"
    if axes == list(range(axes[0], axes[-1] + 1)):
        return put(b, x, axes[0], given, values, reduction)
    # Indices that are apart put their axes first.
    order = [*axes, *(axis for axis in range(out.rank) if axis not in axes)]
    changed = put(b, b.transpose(x, order), 0, given, values, reduction)
    return b.transpose(changed, [order.index(axis) for axis in range(out.rank)])


def _spread_over_mask(b: Builder, out: Type, axis: int, mask: str, values: str) -> str:
    """Values with one axis for a mask's true places, moved to those places so that they broadcast to the result."""
    mask_rank = b.types[mask].rank
    values = b.with_rank(values, out.rank - mask_rank + 1)
    shape = b.shape(values)
    if shape[axis] in (0, 1):
        spread = (*shape[:axis], *[1] * mask_rank, *shape[axis + 1 :])
        return b.reshape(values, spread) if shape[axis] else b.scalar(0, out.dtype)
    counts = b.emit("cumsum", b.reshape(b.convert(mask, "int64"), (sizes.product(b.shape(mask)),)), axis=0)
    return b.emit(
        "gather", values, b.reshape(b.apply("maximum", b.apply("sub", counts, 1), 0), b.shape(mask)), axis=axis
    )


@handles("masked_scatter")
def _masked_scatter(b: Builder, out: Type, x: str, mask: str, source: str) -> str:
    values = b.reshape(source, (sizes.product(b.shape(source)),))
    return index_put(b, out, b.broadcast(x, out.shape), [b.broadcast(mask, out.shape)], values)


@handles("put")
def _put_flat(b: Builder, out: Type, x: str, index: str, source: str, accumulate: bool = False) -> str:
    flat, values = b.reshape(x, (sizes.product(out.shape),)), b.reshape(source, b.shape(index))
    return b.reshape(put(b, flat, 0, [index], values, "sum" if accumulate else "replace"), out.shape)
