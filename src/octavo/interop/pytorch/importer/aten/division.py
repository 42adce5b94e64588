"""Division, its roundings and its remainders."""

from __future__ import annotations

from typing import Any

from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.interop.pytorch.importer.aten.elementwise import call_function, sign, truncate
from octavo.interop.pytorch.importer.aten.registry import as_value, handles

_SPLITTER = 2**12 + 1  # Veltkamp's, which cuts a float32 into halves whose products are exact


def _halves(b: Builder, x: str) -> tuple[str, str]:
    spread = b.apply("mul", x, _SPLITTER)
    high = b.apply("sub", spread, b.apply("sub", spread, x))
    return high, b.apply("sub", x, high)


def _left_over(b: Builder, x: str, times: str, y: str) -> str:
    """`x - times * y`, with Dekker's correction for the rounding of the product."""
    product = b.apply("mul", times, y)
    error = b.apply("neg", product)
    for left in _halves(b, times):
        for right in _halves(b, y):
            error = b.apply("add", error, b.apply("mul", left, right))
    return b.apply("where", b.apply("equal", times, 0), x, b.apply("sub", b.apply("sub", x, product), error))


def _floor_and_rest(b: Builder, x: str, y: str) -> tuple[str, str]:
    if b.dtype(x) == "int64":
        times = b.apply("floor_div", x, y)
        return times, b.apply("sub", x, b.apply("mul", times, y))
    # A quotient can round up to a whole number: 1 / 0.1 is 10, but 1 // 0.1 is 9.
    times = b.apply("floor", b.apply("div", x, y))
    rest = _left_over(b, x, times, y)
    too_many = b.apply("less", b.apply("mul", rest, sign(b, b.types[y], y)), 0)
    return (
        b.apply("where", too_many, b.apply("sub", times, 1), times),
        b.apply("where", too_many, b.apply("add", rest, y), rest),
    )


@handles("div true_divide")
def _div(b: Builder, out: Type, x: Any, y: Any, rounding_mode: str | None = None) -> str:
    if rounding_mode is None:
        return call_function("div", b, out, x, y)
    x, y = as_value(b, x, out.dtype), as_value(b, y, out.dtype)
    if rounding_mode == "floor":
        return _floor_and_rest(b, x, y)[0]
    if out.dtype == "float32":
        return truncate(b, out, b.apply("div", x, y))
    signs = b.apply("mul", sign(b, out, x), sign(b, out, y))
    return b.apply("mul", signs, b.apply("floor_div", b.apply("abs", x), b.apply("abs", y)))


handles("floor_divide")(lambda b, out, x, y: _div(b, out, x, y, "floor"))


@handles("remainder")
def _remainder(b: Builder, out: Type, x: Any, y: Any) -> str:
    x, y = as_value(b, x, out.dtype), as_value(b, y, out.dtype)
    if out.dtype == "float32":  # a quotient past 2**24 is not exact, so most of it comes off first
        x = _left_over(b, x, truncate(b, out, b.apply("div", x, y)), y)
    return _floor_and_rest(b, x, y)[1]


@handles("fmod")
def _fmod(b: Builder, out: Type, x: Any, y: Any) -> str:
    x, y = as_value(b, x, out.dtype), as_value(b, y, out.dtype)
    return b.apply("mul", sign(b, out, x), _remainder(b, out, b.apply("abs", x), b.apply("abs", y)))
