"""Special functions that distributions and windows need: the tails of erf, the gamma family, and Bessel's I."""

from __future__ import annotations

import functools
import math

from numpy.polynomial import Polynomial

from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.interop.pytorch.importer.aten.elementwise import of_floats, polynomial
from octavo.interop.pytorch.importer.aten.registry import as_value, handles
from octavo.interop.pytorch.importer.aten.trigonometry import copysign

# erfcx(x) / t in powers of 2t - 1, where t = 2 / (2 + x): its Chebyshev interpolant, within 3e-8.
_ERFCX = [
    *(4.42884145e-05, -3.67643617e-05, -3.04719086e-04, 4.31040022e-04, 1.53384704e-03, -3.24373307e-03),
    *(-1.07533109e-02, 1.82217491e-02, 0.139735946, 0.343580313, 0.510791353),
]
_NEWTON_STEPS = 4
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30}
_SHIFT = 6  # from here on, the gamma family's asymptotic series are exact
_BESSEL_SPLIT, _BESSEL_TERMS, _BESSEL_FAR_TERMS = 9, 17, 10


def _erfcx_of_magnitude(b: Builder, x: str) -> str:
    t = b.apply("div", 2, b.apply("add", b.apply("abs", x), 2))
    return b.apply("mul", t, polynomial(b, b.apply("sub", b.apply("mul", t, 2), 1), _ERFCX))


@of_floats("erfc")
def _erfc(b: Builder, x: str) -> str:
    tail = b.apply("mul", b.apply("exp", b.apply("neg", b.apply("mul", x, x))), _erfcx_of_magnitude(b, x))
    return b.apply("where", b.apply("less", x, 0), b.apply("sub", 2, tail), tail)


@of_floats("special_erfcx")
def _erfcx(b: Builder, x: str) -> str:
    tail, whole = _erfcx_of_magnitude(b, x), b.apply("mul", b.apply("exp", b.apply("mul", x, x)), 2)
    return b.apply("where", b.apply("less", x, 0), b.apply("sub", whole, tail), tail)


def _inverse_erfc(b: Builder, tail: str) -> str:
    """The x at which erfc is `tail`, for a tail of at most 1, by Newton's method on the logarithm."""
    wanted = b.apply("log", tail)
    x = b.apply("sqrt", b.apply("neg", wanted))
    for _ in range(_NEWTON_STEPS):
        scaled = _erfcx_of_magnitude(b, x)
        excess = b.apply("sub", b.apply("sub", b.apply("log", scaled), b.apply("mul", x, x)), wanted)
        x = b.apply("add", x, b.apply("mul", excess, b.apply("mul", scaled, math.sqrt(math.pi) / 2)))
    return b.apply("where", b.apply("equal", tail, 0), math.inf, x)


@of_floats("erfinv")
def _erfinv(b: Builder, x: str) -> str:
    near = b.apply("mul", x, math.sqrt(math.pi) / 2)
    series = b.apply(
        "mul", near, polynomial(b, b.apply("mul", near, near), [4369 / 22680, 127 / 630, 7 / 30, 1 / 3, 1])
    )
    far = copysign(b, _inverse_erfc(b, b.apply("sub", 1, b.apply("abs", x))), x)
    return b.apply("where", b.apply("less", b.apply("abs", x), 0.25), series, far)


@of_floats("special_ndtri")
def _ndtri(b: Builder, share: str) -> str:
    tails = b.apply("mul", b.apply("minimum", share, b.apply("sub", 1, share)), 2)
    return copysign(b, b.apply("mul", _inverse_erfc(b, tails), math.sqrt(2)), b.apply("sub", share, 0.5))


def _reflected(b: Builder, x: str) -> tuple[str, str, str]:
    """Where `x` is negative, the positive argument that gives it by reflection, and an angle with the sine of pi x."""
    is_negative = b.apply("less", x, 0)
    angle = b.apply("mul", b.apply("sub", x, b.apply("round", x)), math.pi)
    return is_negative, b.apply("where", is_negative, b.apply("sub", 1, x), x), angle


@of_floats("lgamma")
def _lgamma(b: Builder, x: str) -> str:
    """Stirling's series, after the recurrence has moved a small argument up."""
    is_negative, positive, angle = _reflected(b, x)
    is_small = b.apply("less", positive, _SHIFT)
    rising = functools.reduce(functools.partial(b.apply, "mul"), (b.apply("add", positive, k) for k in range(_SHIFT)))
    z = b.apply("where", is_small, b.apply("add", positive, _SHIFT), positive)
    terms = [number / (k * (k - 1)) for k, number in reversed(_BERNOULLI.items())]
    series = b.apply("div", polynomial(b, b.apply("div", 1, b.apply("mul", z, z)), terms), z)
    leading = b.apply("mul", b.apply("sub", z, 0.5), b.apply("sub", b.apply("log", z), 1))
    total = b.apply("add", leading, b.apply("add", series, (math.log(2 * math.pi) - 1) / 2))
    total = b.apply("sub", total, b.apply("log", b.apply("where", is_small, rising, 1.0)))
    mirror = b.apply("sub", math.log(math.pi), b.apply("log", b.apply("abs", b.apply("sin", angle))))
    total = b.apply("where", is_negative, b.apply("sub", mirror, total), total)
    return b.apply("where", b.apply("equal", b.apply("abs", x), math.inf), math.inf, total)


@handles("polygamma")
def _polygamma(b: Builder, out: Type, order: int, x: str) -> str:
    """A derivative of digamma: a few terms of its sum, and Euler and Maclaurin's formula for the rest."""
    is_negative, positive, angle = _reflected(b, as_value(b, x, "float32"))
    shift = _SHIFT + order
    z = b.apply("add", positive, shift)
    terms = [number * math.perm(k + order - 1, order) / k for k, number in _BERNOULLI.items()]
    series = polynomial(b, b.apply("div", 1, b.apply("mul", z, z)), terms[::-1])
    series = b.apply("div", b.apply("add", b.apply("div", series, z), math.factorial(order) / 2), z)
    if order:
        total = b.apply("mul", b.apply("add", series, math.factorial(order - 1)), b.apply("pow", z, -order))
    else:
        total = b.apply("sub", series, b.apply("log", z))
    for k in reversed(range(shift)):
        term = b.apply("pow", b.apply("add", positive, k) if k else positive, -order - 1)
        total = b.apply("add", total, b.apply("mul", term, math.factorial(order)))
    # Each derivative of the cotangent is a polynomial in it.
    derivative = Polynomial([0, math.pi])
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    sine = b.apply("sin", angle)
    mirror = polynomial(b, b.apply("div", b.apply("cos", angle), sine), derivative.coef[::-1].tolist())
    mirror = b.apply("where", b.apply("equal", sine, 0), (-1) ** order * math.inf if order else math.nan, mirror)
    below = b.apply("neg", b.apply("add", total, mirror))
    return b.apply("where", is_negative, below, total if order % 2 else b.apply("neg", total))


handles("digamma")(lambda b, out, x: _polygamma(b, out, 0, x))


def _scaled_bessel(order: int, b: Builder, x: str) -> str:
    """`exp(-|x|)` times the modified Bessel function of order 0 or 1: its power series, and far out, Hankel's."""
    size, half = b.apply("abs", x), b.apply("mul", x, 0.5)
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in reversed(range(_BESSEL_TERMS))]
    near = b.apply("mul", polynomial(b, b.apply("mul", half, half), terms), b.apply("exp", b.apply("neg", size)))
    terms = [
        math.prod(((2 * j - 1) ** 2 - 4 * order) / (8 * j) for j in range(1, k + 1)) / math.sqrt(2 * math.pi)
        for k in reversed(range(_BESSEL_FAR_TERMS))
    ]
    far = b.apply("div", polynomial(b, b.apply("div", 1, size), terms), b.apply("sqrt", size))
    if order:
        near, far = b.apply("mul", near, half), copysign(b, far, x)
    return b.apply("where", b.apply("less", size, _BESSEL_SPLIT), near, far)


def _bessel(order: int, b: Builder, x: str) -> str:
    return b.apply("mul", _scaled_bessel(order, b, x), b.apply("exp", b.apply("abs", x)))


for _order, _names in enumerate(("i0 special_modified_bessel_i0", "special_i1 special_modified_bessel_i1")):
    of_floats(_names)(functools.partial(_bessel, _order))
    of_floats(f"special_i{_order}e")(functools.partial(_scaled_bessel, _order))
