"""Sorting, top-k, medians and searches. The sort is stable, so the first of equal elements wins."""

from __future__ import annotations

import functools
from typing import Any

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.movement import take_along
from octavo.interop.pytorch.importer.aten.registry import as_value, axis_of, common_dtype, handles
from octavo.interop.pytorch.importer.aten.scans import powers_of_two


def _first_in_order(b: Builder, out: Type, x: str, dim: int, descending: bool) -> list[str]:
    """As many elements as the result holds, and their places."""
    x = b.with_rank(x, max(out.rank, 1))
    axis = axis_of(b, x, dim)
    order = b.emit("argsort", b.swap_axes(b.convert(x, common_dtype(b, [x, 0])), axis, -1), descending=bool(descending))
    places = b.swap_axes(b.slice(order, b.types[x].rank - 1, 0, (out.shape or (1,))[axis]), axis, -1)
    return [b.reshape(take_along(b, x, axis, places), out.shape), b.reshape(places, out.shape)]


@handles("sort")
def _sort(b: Builder, out: list[Type], x: str, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _first_in_order(b, out[0], x, dim, descending)


@handles("argsort")
def _argsort(b: Builder, out: Type, x: str, dim: int = -1, descending: bool = False, stable: Any = None) -> str:
    return _first_in_order(b, out, x, dim, descending)[1]


@handles("topk")
def _topk(b: Builder, out: list[Type], x: str, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _first_in_order(b, out[0], x, dim, largest)


@handles("kthvalue")
def _kth_value(b: Builder, out: list[Type], x: str, k: Size, dim: int = -1, keepdim: bool = False) -> list[str]:
    ordered = _first_in_order(b, b.types[x], x, dim, False)
    return [b.reshape(b.slice(part, axis_of(b, x, dim), k - 1, 1), out[0].shape) for part in ordered]


def _median_along(skips_nan: bool, b: Builder, out: list[Type], x: str, dim: int, keepdim: bool = False) -> list[str]:
    """The lower of the middle values, and its place. Unless it `skips_nan`, a NaN is the median."""
    axis = axis_of(b, x, dim)
    length, numbers = b.size_value(b.shape(x)[axis]), b.reduce("sum", b.convert(b.apply("equal", x, x), "int64"), axis)
    counted = b.apply("where", b.apply("equal", numbers, 0), length, numbers)
    middle = b.apply("floor_div", b.apply("sub", counted, 1), 2)
    middle = middle if skips_nan else b.apply("where", b.apply("less", numbers, length), numbers, middle)
    ordered = _first_in_order(b, b.types[x], x, dim, False)
    return [b.reshape(take_along(b, part, axis, middle), out[0].shape) for part in ordered]


def _median(skips_nan: bool, b: Builder, out: Type, x: str) -> str:
    return _median_along(skips_nan, b, [out], b.reshape(x, (sizes.product(b.shape(x)),)), 0)[0]


for _name in ("median", "nanmedian"):
    handles(f"{_name}.default")(functools.partial(_median, _name == "nanmedian"))
    handles(f"{_name}.dim")(functools.partial(_median_along, _name == "nanmedian"))


@handles("searchsorted")
def _search_sorted(
    b: Builder,
    out: Type,
    sequence: str,
    values: Any,
    right: bool = False,
    side: str | None = None,
    sorter: str | None = None,
    out_int32: bool = False,
) -> str:
    """A binary search, which finds each bit of the place in turn, highest first."""
    dtype, axis, length = common_dtype(b, [sequence, values, 0]), b.types[sequence].rank - 1, b.shape(sequence)[-1]
    sequence, values = b.convert(sequence, dtype), as_value(b, values, dtype)
    sequence = take_along(b, sequence, axis, sorter) if sorter else sequence
    places, end = b.filled(0, "int64", out.shape), b.size_value(length)
    for step in reversed(powers_of_two(length)):
        tried = b.apply("minimum", b.apply("add", places, step), end)
        before = b.apply("sub", tried, 1)
        passed = take_along(b, sequence, axis, before) if axis else b.emit("gather", sequence, before, axis=0)
        overshoots = b.apply("less" if right or side == "right" else "less_equal", values, passed)
        places = b.apply("where", overshoots, places, tried)
    return places


handles("bucketize")(lambda b, out, values, bounds, **options: _search_sorted(b, out, bounds, values, **options))
