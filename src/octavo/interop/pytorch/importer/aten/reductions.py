"""Sums, extremes and their places."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import expect, resized
from octavo.interop.pytorch.importer.aten.registry import as_value, axis_of, common_dtype, handles


def _axes(b: Builder, x: str, dim: Any) -> list[int]:
    """The axes that `dim` names, last first. Naming none means all."""
    dims = [dim] if isinstance(dim, int) else dim or range(b.types[x].rank)
    return sorted((axis_of(b, x, dim) for dim in dims), reverse=True) if b.types[x].rank else []


def _over(b: Builder, reduction: str, x: str, axes: Iterable[int]) -> str:
    return functools.reduce(functools.partial(b.reduce, reduction), axes, x)


def mean_over(b: Builder, x: str, axes: Iterable[int], correction: float = 0) -> str:
    """The mean over some axes, which stay with a size of 1."""
    axes = sorted(axes, reverse=True)
    count = as_value(b, sizes.product(b.shape(x)[axis] for axis in axes), "float32")
    count = b.apply("maximum", b.apply("sub", count, correction), 0) if correction else count
    return b.apply("div", _over(b, "sum", x, axes), count)


def reduce(
    reduction: str, b: Builder, out: Type, x: str, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    """A sum, mean, max or min. `any` and `all` are the max and the min of zeros and ones."""
    x = b.convert(b.convert(x, out.dtype), "int64" if out.dtype == "bool" else out.dtype)
    x = mean_over(b, x, _axes(b, x, dim)) if reduction == "mean" else _over(b, reduction, x, _axes(b, x, dim))
    return b.reshape(b.convert(x, out.dtype), out.shape)


for _names, _name in (
    ("sum", "sum"),
    ("mean", "mean"),
    ("amax any max.default", "max"),
    ("amin all min.default", "min"),
):
    handles(_names)(functools.partial(reduce, _name))


def first_place_of(reduction: str, b: Builder, out: Type, x: str, dim: int | None = None, keepdim: bool = False) -> str:
    x = b.reshape(x, (sizes.product(b.shape(x)),)) if dim is None else x
    x, axis = b.convert(x, common_dtype(b, [x, 0])), axis_of(b, x, dim or 0)
    length = b.shape(x)[axis]
    places = b.reshape(b.range(length), resized((1,) * b.types[x].rank, axis, length))
    extreme = b.apply("or", b.apply("equal", x, b.reduce(reduction, x, axis)), b.apply("not", b.apply("equal", x, x)))
    return b.reshape(b.reduce("min", b.apply("where", extreme, places, b.size_value(length)), axis), out.shape)


def _extreme_and_place(
    reduction: str, b: Builder, out: list[Type], x: str, dim: int, keepdim: bool = False
) -> list[str]:
    return [reduce(reduction, b, out[0], x, dim), first_place_of(reduction, b, out[1], x, dim)]


for _name in ("max", "min"):
    handles(f"arg{_name}")(functools.partial(first_place_of, _name))
    handles(f"{_name}.dim")(functools.partial(_extreme_and_place, _name))


@handles("linalg_vector_norm")
def vector_norm(
    b: Builder, out: Type, x: str, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    if math.isinf(ord):
        return reduce("max" if ord > 0 else "min", b, out, b.apply("abs", x), dim)
    if ord == 2:
        return b.apply("sqrt", reduce("sum", b, out, b.apply("mul", x, x), dim))
    if ord in (0, 1):
        return reduce("sum", b, out, b.apply("abs", x) if ord else b.convert(x, "bool"), dim)
    return b.apply("pow", reduce("sum", b, out, b.apply("pow", b.apply("abs", x), ord), dim), 1 / ord)


def _spread_and_mean(
    root: bool,
    b: Builder,
    out: list[Type],
    x: str,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> list[str]:
    """The variance, or its `root`. One overload has `unbiased` where the others have `dim`."""
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    axes = _axes(b, x, dim)
    mean = mean_over(b, x, axes)
    centred = b.apply("sub", x, mean)
    variance = mean_over(b, b.apply("mul", centred, centred), axes, unbiased if correction is None else correction)
    return [b.reshape(value, out[0].shape) for value in (b.apply("sqrt", variance) if root else variance, mean)]


def _spread(root: bool, b: Builder, out: Type, *arguments: Any, **options: Any) -> str:
    return _spread_and_mean(root, b, [out], *arguments, **options)[0]


for _name in ("var", "std"):
    handles(_name)(functools.partial(_spread, _name == "std"))
    handles(f"{_name}_mean")(functools.partial(_spread_and_mean, _name == "std"))


@handles("prod")
def product(b: Builder, out: Type, x: str, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> str:
    """The product along axes: one half is multiplied by the other, until one place is left."""
    x = b.convert(x, out.dtype)
    for axis in _axes(b, x, dim):
        expect(isinstance(b.shape(x)[axis], int), "along an axis that varies")
        if b.shape(x)[axis] == 0:
            return b.filled(1, out.dtype, out.shape)
        while (length := sizes.evaluate(b.shape(x)[axis], {})) > 1:
            half = length // 2
            pairs = b.apply("mul", b.slice(x, axis, 0, half), b.slice(x, axis, half, half))
            x = b.emit("concat", pairs, b.slice(x, axis, length - 1, 1), axis=axis) if length % 2 else pairs
    return b.reshape(x, out.shape)
