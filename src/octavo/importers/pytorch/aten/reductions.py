"""Sums, extremes and their places."""

from __future__ import annotations

import functools
from typing import Any

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import resized
from octavo.graph.sizes import Size
from octavo.importers.pytorch.aten.registry import as_value, axis_of, common_dtype, handles, refuse_unless


def reduce(
    reduction: str, b: Builder, out: Type, x: str, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    """`any` and `all` are the max and the min of zeros and ones."""
    x = b.convert(b.convert(x, out.dtype), "int64" if out.dtype == "bool" else out.dtype)
    dims = [dim] if isinstance(dim, int) else dim or range(b.types[x].rank)
    count: Size = 1
    for axis in sorted((axis_of(b, x, dim) for dim in dims), reverse=True):
        count *= b.shape(x)[axis]
        x = b.reduce("sum" if reduction == "mean" else reduction, x, axis)
    x = b.apply("div", x, as_value(b, count, "float32")) if reduction == "mean" else x
    return b.reshape(b.convert(x, out.dtype), out.shape)


for _names, _name in (
    ("sum", "sum"),
    ("mean", "mean"),
    ("amax any max.default", "max"),
    ("amin all min.default", "min"),
):
    handles(_names)(functools.partial(reduce, _name))


def _first_place_of(
    reduction: str, b: Builder, out: Type, x: str, dim: int | None = None, keepdim: bool = False
) -> str:
    x = b.reshape(x, (sizes.product(b.shape(x)),)) if dim is None else x
    x, axis = b.convert(x, common_dtype(b, [x, 0])), axis_of(b, x, dim or 0)
    length = b.shape(x)[axis]
    places = b.reshape(b.range(length), resized((1,) * b.types[x].rank, axis, length))
    extreme = b.apply("or", b.apply("equal", x, b.reduce(reduction, x, axis)), b.apply("not", b.apply("equal", x, x)))
    return b.reshape(b.reduce("min", b.apply("where", extreme, places, b.size_value(length)), axis), out.shape)


def _extreme_and_place(
    reduction: str, b: Builder, out: list[Type], x: str, dim: int, keepdim: bool = False
) -> list[str]:
    return [reduce(reduction, b, out[0], x, dim), _first_place_of(reduction, b, out[1], x, dim)]


for _name in ("max", "min"):
    handles(f"arg{_name}")(functools.partial(_first_place_of, _name))
    handles(f"{_name}.dim")(functools.partial(_extreme_and_place, _name))

handles("cumsum")(lambda b, out, x, dim, dtype=None: b.emit("cumsum", b.convert(x, out.dtype), axis=axis_of(b, x, dim)))


@handles("linalg_vector_norm")
def _vector_norm(
    b: Builder, out: Type, x: str, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    refuse_unless(ord in (1, 2), f"of order {ord}")
    total = reduce("sum", b, out, b.apply("abs", x) if ord == 1 else b.apply("mul", x, x), dim)
    return total if ord == 1 else b.apply("sqrt", total)
