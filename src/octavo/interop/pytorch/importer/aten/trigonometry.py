"""Trigonometric and hyperbolic functions and their inverses, composed so that every CPU gives the same bits."""

from __future__ import annotations

import math

from octavo.graph.builder import Builder
from octavo.interop.pytorch.importer.aten.elementwise import log1p, of_floats, polynomial

_ARCTANGENT_SERIES = [(-1) ** power / (2 * power + 1) for power in reversed(range(9))]  # enough up to tan(pi / 8)
_LARGE = 1e8  # beside its square, 1 is lost


@of_floats("signbit")
def signbit(b: Builder, x: str) -> str:
    return b.apply("less", b.apply("minimum", x, b.apply("div", 1, x)), 0)  # the reciprocal tells -0 from 0


@of_floats("copysign")
def copysign(b: Builder, x: str, sign: str) -> str:
    return b.apply("mul", b.apply("abs", x), b.apply("where", signbit(b, sign), -1.0, 1.0))


def _larger_and_ratio(b: Builder, x: str, y: str) -> tuple[str, str]:
    """The larger of two magnitudes, and the smaller over it. Two zeros have a ratio of 0, and two infinities of 1."""
    low, high = (b.apply(name, b.apply("abs", x), b.apply("abs", y)) for name in ("minimum", "maximum"))
    tied = b.apply("where", b.apply("equal", high, 0), 0.0, 1.0)
    return high, b.apply("where", b.apply("equal", low, high), tied, b.apply("div", low, high))


def _secant_of(b: Builder, tangent: str) -> str:
    return b.apply("sqrt", b.apply("add", b.apply("mul", tangent, tangent), 1))


@of_floats("hypot")
def _hypot(b: Builder, x: str, y: str) -> str:
    high, ratio = _larger_and_ratio(b, x, y)
    return b.apply("mul", high, _secant_of(b, ratio))


@of_floats("atan2 arctan2")
def _atan2(b: Builder, y: str, x: str) -> str:
    """The angle is folded into the first octant, and halved, where a short series is exact."""
    _, ratio = _larger_and_ratio(b, x, y)
    halved = b.apply("div", ratio, b.apply("add", _secant_of(b, ratio), 1))
    series = polynomial(b, b.apply("mul", halved, halved), _ARCTANGENT_SERIES)
    angle = b.apply("mul", b.apply("mul", halved, 2), series)
    is_steep = b.apply("less", b.apply("abs", x), b.apply("abs", y))
    angle = b.apply("where", is_steep, b.apply("sub", math.pi / 2, angle), angle)
    return copysign(b, b.apply("where", signbit(b, x), b.apply("sub", math.pi, angle), angle), y)


def _other_side(b: Builder, x: str) -> str:
    """`sqrt(1 - x * x)`, factored so that nothing cancels near 1."""
    return b.apply("sqrt", b.apply("mul", b.apply("sub", 1, x), b.apply("add", x, 1)))


of_floats("tan")(lambda b, x: b.apply("div", b.apply("sin", x), b.apply("cos", x)))
of_floats("atan")(lambda b, x: _atan2(b, x, b.scalar(1, "float32")))
of_floats("asin")(lambda b, x: _atan2(b, x, _other_side(b, x)))
of_floats("acos")(lambda b, x: _atan2(b, _other_side(b, x), x))
of_floats("angle")(
    lambda b, x: b.apply("where", b.apply("less", x, 0), math.pi, b.apply("minimum", b.apply("abs", x), 0))
)


@of_floats("cosh")
def _cosh(b: Builder, x: str) -> str:
    root = b.apply("exp", b.apply("mul", b.apply("abs", x), 0.5))  # `exp` itself would overflow before the result
    half = b.apply("mul", b.apply("mul", root, 0.5), root)
    return b.apply("add", half, b.apply("div", 0.25, half))


of_floats("sinh")(lambda b, x: b.apply("mul", b.apply("tanh", x), _cosh(b, x)))


def _log_of_sum(b: Builder, x: str, above_one: str) -> str:
    """`log(x + sqrt(x * x ± 1))`, given how far that sum is above 1."""
    return b.apply(
        "where", b.apply("less", _LARGE, x), b.apply("add", b.apply("log", x), math.log(2)), log1p(b, above_one)
    )


@of_floats("asinh")
def _asinh(b: Builder, x: str) -> str:
    size = b.apply("abs", x)
    root_less_one = b.apply("div", b.apply("mul", x, x), b.apply("add", _secant_of(b, x), 1))
    return copysign(b, _log_of_sum(b, size, b.apply("add", size, root_less_one)), x)


@of_floats("acosh")
def _acosh(b: Builder, x: str) -> str:
    excess = b.apply("sub", x, 1)
    root = b.apply("mul", b.apply("sqrt", excess), b.apply("sqrt", b.apply("add", x, 1)))
    return _log_of_sum(b, x, b.apply("add", excess, root))


of_floats("atanh")(lambda b, x: b.apply("mul", b.apply("sub", log1p(b, x), log1p(b, b.apply("neg", x))), 0.5))
