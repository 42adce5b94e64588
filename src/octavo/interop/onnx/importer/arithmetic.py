"""Elementwise operators and products. Where ATen has the same one, its handler serves."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from octavo.graph.ir import Type
from octavo.graph.ops.record import broadcast_shapes, expect, expect_same
from octavo.graph.sizes import Size
from octavo.interop.onnx.importer.call import Call, Translator
from octavo.interop.onnx.importer.values import Values, is_known
from octavo.interop.pytorch.importer.aten import HANDLERS
from octavo.interop.pytorch.importer.aten.activations import SELU_ALPHA, SELU_SCALE, leaky

_SAME_NAMES = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Mish Mul Neg Reciprocal Relu "
    "Sigmoid Sign Sin Sinh Softplus Sqrt Sub Tan Tanh"
)
_ATEN = {
    **{name: name.lower() for name in _SAME_NAMES.split()},
    **{name: f"logical_{name.lower()}" for name in ("And", "Not", "Or", "Xor")},
    "HardSwish": "hardswish",
    "Max": "maximum",
    "Min": "minimum",
    "Round": "round.default",
    "Sum": "add",
    "Where": "where.self",
}
_COMPARISONS = {
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "IsNaN": "isnan",
    "Less": "lt",
    "LessOrEqual": "le",
}


def aten(name: str, v: Values, *operands: Any, dtype: str | None = None, **options: Any) -> str:
    """Calls an ATen handler whose result has its operands' broadcast shape. Numbers stay numbers."""
    values = [x if x is None or isinstance(x, int | float) else v.tensor(x) for x in operands]
    named = [x for x in values if isinstance(x, str)]
    out = Type(dtype or v.builder.dtype(named[-1]), broadcast_shapes(*map(v.shape, named)))
    return HANDLERS[name](v.builder, out, *values, **options)


def _elementwise(name: str, v: Values, c: Call) -> str:
    if name in ("maximum", "minimum", "add"):
        return v.tensor(functools.reduce(lambda left, right: aten(name, v, left, right), c.inputs))
    return aten(name, v, *c.inputs)


def _div(v: Values, c: Call) -> str:
    return aten("div", v, *c.inputs, rounding_mode="trunc" if v.dtype(c.inputs[0]) == "int64" else None)


def _mod(v: Values, c: Call) -> str:
    b, is_truncated, (x, y) = v.builder, c.flag("fmod"), map(v.tensor, c.inputs)
    result = aten("fmod" if is_truncated else "remainder", v, x, y)
    if b.dtype(x) != "float32":
        return result
    # An infinite divisor leaves a finite number as it is, or if the quotient is floored to -1, takes its place.
    kept = x if is_truncated else b.apply("where", b.apply("less", b.apply("mul", x, y), 0), y, x)
    is_infinite = b.apply("equal", b.apply("abs", y), math.inf)
    return b.apply("where", b.apply("and", is_infinite, b.apply("less", b.apply("abs", x), math.inf)), kept, result)


def _pow(v: Values, c: Call) -> str:
    x, exponent = c.inputs
    known = v.known(exponent) if not v.rank(exponent) or is_known(exponent) else None
    if known is not None and known.size == 1 and known.ndim <= v.rank(x) and known.dtype != object:
        exponent = known.item()
    return aten("pow", v, x, exponent, dtype=v.dtype(x))


def _bit_shift(v: Values, c: Call) -> str:
    """A product with a power of two, or a floored quotient. A shift out of range leaves only the sign's fill."""
    b, (x, shift), bits = v.builder, map(v.tensor, c.inputs), c.element_type(0).bitwidth
    expect(bits < 64, "it shifts 64-bit integers")
    is_left = c.choice("direction", "LEFT", "RIGHT") == "LEFT"
    shift = b.apply("where", b.apply("less", shift, 0), bits, b.apply("minimum", shift, bits))
    power = b.emit("gather", b.shared_constant(2 ** np.arange(bits + 1), "powers_of_two"), shift, axis=0)
    if not is_left:
        return b.apply("floor_div", x, power)
    span, half = 2**bits, 2 ** (bits - 1) if c.element_type(0).is_signed() else 0
    shifted = b.apply("add", b.apply("mul", x, b.apply("where", b.apply("equal", shift, bits), 0, power)), half)
    return b.apply("sub", aten("remainder", v, shifted, span), half)


def _log1p(v: Values, c: Call) -> str:
    expect(c.element_type(0) != ir.DataType.DOUBLE, "it is in float64, whose digits near -1 float32 does not have")
    return aten("log1p", v, c.inputs[0])


def _is_infinite(v: Values, c: Call) -> str:
    b, x = v.builder, v.tensor(c.inputs[0])
    ends = [end for end, name in ((math.inf, "detect_positive"), (-math.inf, "detect_negative")) if c.flag(name, True)]
    never = b.filled(False, "bool", b.shape(x))
    return functools.reduce(functools.partial(b.apply, "or"), [b.apply("equal", x, end) for end in ends], never)


def hard_sigmoid(v: Values, x: Any, alpha: float, beta: float) -> str:
    b = v.builder
    return aten("clamp", v, b.apply("add", b.apply("mul", v.tensor(x), alpha), beta), 0, 1)


def matmul(v: Values, left: Any, right: Any) -> str:
    b, left, right = v.builder, v.tensor(left), v.tensor(right)
    rows, columns = b.shape(left)[-2:-1], b.shape(right)[-1:] if v.rank(right) > 1 else ()
    shape = (*broadcast_shapes(b.shape(left)[:-2], b.shape(right)[:-2]), *rows, *columns)
    return HANDLERS["matmul"](b, Type(b.dtype(left), shape), left, right)


def turned(v: Values, x: Any, is_turned: bool) -> str:
    """A product's operand, with its last two axes swapped if it has them and is to be transposed."""
    return v.builder.swap_axes(v.tensor(x), -1, -2) if is_turned and v.rank(x) > 1 else v.tensor(x)


def gemm(v: Values, c: Call) -> str:
    b, alpha, beta = v.builder, c.attrs.get("alpha", 1), c.attrs.get("beta", 1)
    left, right = turned(v, c.inputs[0], c.flag("transA")), turned(v, c.inputs[1], c.flag("transB"))
    product = b.apply("mul", matmul(v, left, right), alpha)
    if c.optional(2) is None or beta == 0:
        return product
    return b.apply("add", product, b.apply("mul", v.tensor(c.inputs[2]), beta))


def _einsum(v: Values, c: Call) -> str:
    """Einsum. NumPy works out where each of the result's axes comes from, given a distinct number for each size."""
    operands = list(map(v.tensor, c.inputs))
    lengths: dict[str, Size] = {}
    for term, shape in zip(
        c.attrs["equation"].replace(" ", "").partition("->")[0].split(","), map(v.shape, operands), strict=True
    ):
        before, _, after = term.partition("...")
        for label, size in (*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False)):
            if size != 1:
                expect_same([lengths.setdefault(label, size)], [size], f"its axes {label!r} differ in length")
    numbered = list(dict.fromkeys([0, 1, *(size for x in operands for size in v.shape(x))]))
    shape = np.einsum(c.attrs["equation"], *(np.zeros(list(map(numbered.index, v.shape(x)))) for x in operands)).shape
    out = Type(v.builder.dtype(operands[0]), tuple(numbered[length] for length in shape))
    return HANDLERS["einsum"](v.builder, out, c.attrs["equation"], operands)


ARITHMETIC: dict[str, Translator] = {
    **{op: functools.partial(_elementwise, name) for op, name in _ATEN.items()},
    **{
        op: functools.partial(lambda name, v, c: aten(name, v, *c.inputs, dtype="bool"), name)
        for op, name in _COMPARISONS.items()
    },
    "BitShift": _bit_shift,
    "BitwiseNot": lambda v, c: v.builder.apply("sub", -1, v.tensor(c.inputs[0])),
    "Celu": lambda v, c: aten("celu", v, c.inputs[0], c.attrs.get("alpha", 1)),
    "Clip": lambda v, c: aten("clamp", v, *c.inputs),
    "Div": _div,
    "Einsum": _einsum,
    "Elu": lambda v, c: aten("elu", v, c.inputs[0], c.attrs.get("alpha", 1)),
    "Gelu": lambda v, c: aten("gelu", v, c.inputs[0], approximate=c.choice("approximate", "none", "tanh")),
    "Gemm": gemm,
    "HardSigmoid": lambda v, c: hard_sigmoid(v, c.inputs[0], c.attrs.get("alpha", 0.2), c.attrs.get("beta", 0.5)),
    "IsInf": _is_infinite,
    "LeakyRelu": lambda v, c: aten("leaky_relu", v, c.inputs[0], c.attrs.get("alpha", 0.01)),
    "Log1p": _log1p,
    "MatMul": lambda v, c: matmul(v, *c.inputs),
    "Mean": lambda v, c: v.builder.apply("div", _elementwise("add", v, c), len(c.inputs)),
    "Mod": _mod,
    "PRelu": lambda v, c: leaky(v.builder, *v.tensors(c.inputs, 2)),
    "Pow": _pow,
    "Selu": lambda v, c: aten(
        "elu", v, c.inputs[0], c.attrs.get("alpha", SELU_ALPHA), c.attrs.get("gamma", SELU_SCALE)
    ),
}
