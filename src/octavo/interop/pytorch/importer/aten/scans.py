"""Running extremes, products and log-sums, by a scan whose reach doubles at each step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.elementwise import log1p
from octavo.interop.pytorch.importer.aten.registry import along, axis_of, common_dtype, count_from, handles
from octavo.support import limits


def powers_of_two(length: Size) -> list[int]:
    """Those up to a length, or if it varies, up to the longest that an axis may be."""
    return [2**power for power in range((length if isinstance(length, int) else limits.ELEMENTS).bit_length())]


def _scan(b: Builder, x: str, axis: int, combine: Callable[[str, str], str]) -> str:
    length, rank = b.shape(x)[axis], b.types[x].rank
    for reach in powers_of_two(length - 1):
        sources = count_from(b, -reach, length)
        earlier = b.emit("gather", x, b.apply("maximum", sources, 0), axis=axis)
        x = b.apply("where", along(b, b.apply("less", sources, 0), axis, rank), x, combine(earlier, x))
    return x


def _running_extreme(function: str, b: Builder, out: list[Type], x: str, dim: int) -> list[str]:
    """The extremes so far, and the last place of each."""
    x, axis = b.convert(x, common_dtype(b, [x, 0])), axis_of(b, x, dim)
    extremes = _scan(b, x, axis, functools.partial(b.apply, function))
    is_extreme = b.apply("or", b.apply("equal", x, extremes), b.apply("not", b.apply("equal", x, x)))
    places = b.apply("where", is_extreme, along(b, b.range(b.shape(x)[axis]), axis, out[0].rank), 0)
    return [b.convert(extremes, out[0].dtype), _scan(b, places, axis, functools.partial(b.apply, "maximum"))]


handles("cummax")(functools.partial(_running_extreme, "maximum"))
handles("cummin")(functools.partial(_running_extreme, "minimum"))


@handles("cumprod")
def _cumprod(b: Builder, out: Type, x: str, dim: int, dtype: Any = None) -> str:
    return _scan(b, b.convert(x, out.dtype), axis_of(b, x, dim), functools.partial(b.apply, "mul"))


@handles("logcumsumexp")
def _logcumsumexp(b: Builder, out: Type, x: str, dim: int) -> str:
    def log_of_sum(left: str, right: str) -> str:
        high, low = b.apply("maximum", left, right), b.apply("minimum", left, right)
        total = b.apply("add", high, log1p(b, b.apply("exp", b.apply("sub", low, high))))
        return b.apply("where", b.apply("equal", b.apply("abs", high), math.inf), high, total)

    return _scan(b, x, axis_of(b, x, dim), log_of_sum)
