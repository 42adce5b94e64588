"""Functions of the elements at one place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.elementwise import FUNCTIONS
from octavo.graph.ops.record import expect
from octavo.interop.pytorch.importer.aten.registry import WIDTH, Handler, as_value, common_dtype, handles


def call_function(name: str, b: Builder, out: Type, *operands: Any) -> str:
    takes = FUNCTIONS[name].takes
    dtype = common_dtype(b, operands)
    if dtype not in takes:
        dtype = next((wider for wider in reversed(takes) if WIDTH[wider] > WIDTH[dtype]), takes[0])
    return b.convert(b.apply(name, *(as_value(b, x, dtype) for x in operands)), out.dtype)


def of_floats(names: str) -> Callable[[Handler], Handler]:
    """Registers a function of a builder and float values as the handler of ATen operators that take any numbers."""

    def register(function: Handler) -> Handler:
        handles(names)(lambda b, out, *operands: function(b, *(as_value(b, x, "float32") for x in operands)))
        return function

    return register


def polynomial(b: Builder, x: str, coefficients: Sequence[float]) -> str:
    """Horner's rule, with the highest power's coefficient first."""
    total = b.scalar(coefficients[0], "float32")
    for coefficient in coefficients[1:]:
        total = b.apply("add", b.apply("mul", total, x), coefficient)
    return total


for _name, _record in FUNCTIONS.items():
    handles(_record.aten)(functools.partial(call_function, _name))
handles("min.other")(functools.partial(call_function, "minimum"))
handles("max.other")(functools.partial(call_function, "maximum"))
handles("gt")(lambda b, out, x, y: call_function("less", b, out, y, x))
handles("ge")(lambda b, out, x, y: call_function("less_equal", b, out, y, x))
handles("ne")(lambda b, out, x, y: b.apply("not", call_function("equal", b, out, x, y)))
handles("logical_xor")(
    lambda b, out, x, y: b.apply("not", b.apply("equal", as_value(b, x, "bool"), as_value(b, y, "bool")))
)
handles("isnan")(lambda b, out, x: b.apply("not", b.apply("equal", x, x)))
handles("reciprocal")(lambda b, out, x: b.apply("div", 1, as_value(b, x, "float32")))
handles("rsqrt")(lambda b, out, x: b.apply("div", 1, b.apply("sqrt", as_value(b, x, "float32"))))
handles("floor")(lambda b, out, x: b.apply("floor", x) if out.dtype == "float32" else x)


@handles("round.default")
def _round(b: Builder, out: Type, x: str) -> str:
    return b.apply("round", x) if out.dtype == "float32" else x


handles("ceil")(lambda b, out, x: b.apply("neg", b.apply("floor", b.apply("neg", x))) if out.dtype == "float32" else x)
handles("square")(lambda b, out, x: call_function("mul", b, out, x, x))
handles("where.self where.ScalarOther where.ScalarSelf where.Scalar")(
    lambda b, out, condition, x, y: b.apply(
        "where", as_value(b, condition, "bool"), as_value(b, x, out.dtype), as_value(b, y, out.dtype)
    )
)
handles("masked_fill")(lambda b, out, x, mask, value: b.apply("where", mask, as_value(b, value, out.dtype), x))


def _bitwise(name: str, b: Builder, out: Type, *operands: Any) -> str:
    expect(out.dtype == "bool", "on integers")
    return call_function(name, b, out, *operands)


for _name in ("and", "or", "not"):
    handles(f"bitwise_{_name} __{_name}__")(functools.partial(_bitwise, _name))


@handles("bitwise_xor __xor__")
def _xor(b: Builder, out: Type, x: Any, y: Any) -> str:
    return b.apply("not", _bitwise("equal", b, out, x, y))


@handles("mul")
def _mul(b: Builder, out: Type, x: Any, y: Any) -> str:
    """Multiplication. On booleans it is spelled as `and`, in which masks are read."""
    return call_function("and" if out.dtype == "bool" else "mul", b, out, x, y)


def _add_or_sub(name: str, b: Builder, out: Type, x: Any, y: Any, alpha: float = 1) -> str:
    return call_function(name, b, out, x, y if alpha == 1 else call_function("mul", b, out, y, alpha))


handles("add")(functools.partial(_add_or_sub, "add"))
handles("sub")(functools.partial(_add_or_sub, "sub"))
handles("rsub")(lambda b, out, x, y, alpha=1: _add_or_sub("sub", b, out, y, x, alpha))


@handles("sign")
def sign(b: Builder, out: Type, x: str) -> str:
    return b.apply("sub", b.convert(b.apply("less", 0, x), out.dtype), b.convert(b.apply("less", x, 0), out.dtype))


@handles("trunc fix")
def truncate(b: Builder, out: Type, x: str) -> str:
    return b.apply("mul", sign(b, out, x), b.apply("floor", b.apply("abs", x))) if out.dtype == "float32" else x


@of_floats("log1p")
def log1p(b: Builder, x: str) -> str:
    """`log(1 + x)`. Near zero, the last term puts back what rounding took from the sum."""
    total = b.apply("add", x, 1)
    lost = b.apply("div", b.apply("sub", x, b.apply("sub", total, 1)), total)
    return b.apply("add", b.apply("log", total), b.apply("where", b.apply("less", b.apply("abs", x), 1), lost, 0.0))


@of_floats("expm1")
def expm1(b: Builder, x: str) -> str:
    """`exp(x) - 1`, through tanh so that nothing cancels near zero."""
    return b.apply("mul", b.apply("tanh", b.apply("mul", x, 0.5)), b.apply("add", b.apply("exp", x), 1))


handles("log2")(lambda b, out, x: b.apply("div", call_function("log", b, out, x), math.log(2)))
handles("log10")(lambda b, out, x: b.apply("div", call_function("log", b, out, x), math.log(10)))
handles("exp2")(lambda b, out, x: call_function("pow", b, out, 2.0, x))
handles("isinf")(lambda b, out, x: b.apply("equal", b.apply("abs", b.convert(x, "float32")), math.inf))
handles("isfinite")(lambda b, out, x: b.apply("less", b.apply("abs", b.convert(x, "float32")), math.inf))


@handles("pow")
def _pow(b: Builder, out: Type, x: Any, exponent: Any) -> str:
    base = as_value(b, x, out.dtype)
    if exponent in (1, 2, 3, 4):
        return functools.reduce(functools.partial(b.apply, "mul"), [base] * int(exponent))
    if exponent in (0.5, -0.5):
        return b.apply("sqrt", base) if exponent > 0 else b.apply("div", 1, b.apply("sqrt", base))
    expect(out.dtype == "float32", "on integers")
    return b.apply("pow", base, as_value(b, exponent, "float32"))


def _extreme_of_numbers(name: str, b: Builder, out: Type, x: Any, y: Any) -> str:
    """A maximum or minimum that passes over NaN."""
    x, y = as_value(b, x, out.dtype), as_value(b, y, out.dtype)
    extreme = b.apply("where", b.apply("equal", y, y), call_function(name, b, out, x, y), x)
    return b.apply("where", b.apply("equal", x, x), extreme, y)


handles("fmax")(functools.partial(_extreme_of_numbers, "maximum"))
handles("fmin")(functools.partial(_extreme_of_numbers, "minimum"))


@handles("clamp clip")
def clamp(b: Builder, out: Type, x: str, min: Any = None, max: Any = None) -> str:
    x = x if min is None else call_function("maximum", b, out, x, min)
    return x if max is None else call_function("minimum", b, out, x, max)


@handles("clone contiguous alias detach detach_copy lift_fresh_copy to _to_copy type_as")
def _copy(b: Builder, out: Type, x: str, *_: Any, **__: Any) -> str:
    return b.convert(x, out.dtype)


handles("copy")(lambda b, out, _target, x, non_blocking=False: b.broadcast(b.convert(x, out.dtype), out.shape))
