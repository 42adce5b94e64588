"""Functions of the elements at one place."""

from __future__ import annotations

import functools
from typing import Any

from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.elementwise import FUNCTIONS
from octavo.importers.pytorch.aten.registry import WIDTH, as_value, common_dtype, handles, refuse_unless


def call_function(name: str, b: Builder, out: Type, *operands: Any) -> str:
    takes = FUNCTIONS[name].takes
    dtype = common_dtype(b, operands)
    if dtype not in takes:
        dtype = next((wider for wider in reversed(takes) if WIDTH[wider] > WIDTH[dtype]), takes[0])
    return b.convert(b.apply(name, *(as_value(b, x, dtype) for x in operands)), out.dtype)


for _name, _record in FUNCTIONS.items():
    handles(_record.aten)(functools.partial(call_function, _name))
handles("min.other")(functools.partial(call_function, "minimum"))
handles("max.other")(functools.partial(call_function, "maximum"))
handles("mul")(functools.partial(call_function, "mul"))
handles("gt")(lambda b, out, x, y: call_function("less", b, out, y, x))
handles("ge")(lambda b, out, x, y: call_function("less_equal", b, out, y, x))
handles("ne")(lambda b, out, x, y: b.apply("not", call_function("equal", b, out, x, y)))
handles("logical_xor")(
    lambda b, out, x, y: b.apply("not", b.apply("equal", as_value(b, x, "bool"), as_value(b, y, "bool")))
)
handles("isnan")(lambda b, out, x: b.apply("not", b.apply("equal", x, x)))
handles("relu")(lambda b, out, x: b.apply("relu", x) if out.dtype == "float32" else b.apply("maximum", x, 0))
handles("gelu")(lambda b, out, x, approximate="none": b.apply("gelu" if approximate == "none" else "gelu_tanh", x))
handles("leaky_relu")(
    lambda b, out, x, slope=0.01: b.apply("where", b.apply("less", x, 0), b.apply("mul", x, slope), x)
)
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
    refuse_unless(out.dtype == "bool", "on integers")
    return call_function(name, b, out, *operands)


for _name in ("and", "or", "not"):
    handles(f"bitwise_{_name} __{_name}__")(functools.partial(_bitwise, _name))


def _add_or_sub(name: str, b: Builder, out: Type, x: Any, y: Any, alpha: float = 1) -> str:
    return call_function(name, b, out, x, y if alpha == 1 else call_function("mul", b, out, y, alpha))


handles("add")(functools.partial(_add_or_sub, "add"))
handles("sub")(functools.partial(_add_or_sub, "sub"))
handles("rsub")(lambda b, out, x, y, alpha=1: _add_or_sub("sub", b, out, y, x, alpha))


@handles("sign")
def _sign(b: Builder, out: Type, x: str) -> str:
    return b.apply("sub", b.convert(b.apply("less", 0, x), out.dtype), b.convert(b.apply("less", x, 0), out.dtype))


@handles("div true_divide")
def _div(b: Builder, out: Type, x: Any, y: Any, rounding_mode: str | None = None) -> str:
    if rounding_mode is None:
        return call_function("div", b, out, x, y)
    refuse_unless(out.dtype == "int64", "with rounding on floats")
    x, y = as_value(b, x, "int64"), as_value(b, y, "int64")
    if rounding_mode == "floor":
        return b.apply("floor_div", x, y)
    signs = b.apply("mul", _sign(b, out, x), _sign(b, out, y))
    return b.apply("mul", signs, b.apply("floor_div", b.apply("abs", x), b.apply("abs", y)))


handles("floor_divide")(lambda b, out, x, y: _div(b, out, x, y, "floor"))
handles("remainder")(
    lambda b, out, x, y: call_function("sub", b, out, x, call_function("mul", b, out, _div(b, out, x, y, "floor"), y))
)


@handles("pow")
def _pow(b: Builder, out: Type, x: Any, exponent: Any) -> str:
    base = as_value(b, x, out.dtype)
    if exponent in (1, 2, 3, 4):
        return functools.reduce(functools.partial(b.apply, "mul"), [base] * int(exponent))
    if exponent in (0.5, -0.5):
        return b.apply("sqrt", base) if exponent > 0 else b.apply("div", 1, b.apply("sqrt", base))
    refuse_unless(out.dtype == "float32", "on integers")
    return b.apply("pow", base, as_value(b, exponent, "float32"))


@handles("clamp clip")
def _clamp(b: Builder, out: Type, x: str, min: Any = None, max: Any = None) -> str:
    x = x if min is None else call_function("maximum", b, out, x, min)
    return x if max is None else call_function("minimum", b, out, x, max)


handles("hardtanh")(lambda b, out, x, min_val=-1, max_val=1: _clamp(b, out, x, min_val, max_val))


@handles("clone contiguous alias detach detach_copy lift_fresh_copy to _to_copy type_as")
def _copy(b: Builder, out: Type, x: str, *_: Any, **__: Any) -> str:
    return b.convert(x, out.dtype)


handles("copy")(lambda b, out, _target, x, non_blocking=False: b.broadcast(b.convert(x, out.dtype), out.shape))


@handles("dropout")
def _dropout(b: Builder, out: Type, x: str, p: float, train: bool) -> str:
    refuse_unless(not train or p == 0, "in training mode, which is random")
    return b.emit("dropout", x, p=float(p))
