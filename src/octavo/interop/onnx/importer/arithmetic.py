"""The operators that compute. Where ATen has the same one, its handler serves."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from octavo.graph import sizes
from octavo.graph.ir import Type
from octavo.graph.ops.record import broadcast_shapes, expect, resized
from octavo.graph.sizes import Size
from octavo.interop.onnx.importer.shapes import axes_of
from octavo.interop.onnx.importer.values import Call, Translator, Values, is_known, size_array
from octavo.interop.pytorch.importer.aten import HANDLERS
from octavo.interop.pytorch.importer.aten.activations import leaky

_ATEN = {
    **{name: name.lower() for name in ("Abs", "Add", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Mul", "Neg")},
    **{name: name.lower() for name in ("Reciprocal", "Relu", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Tanh")},
    **{name: f"logical_{name.lower()}" for name in ("And", "Not", "Or", "Xor")},
    "HardSwish": "hardswish",
    "Mish": "mish",
    "Softplus": "softplus",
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


def _is_same_size(left: Size, right: Size) -> bool:
    """Compares sizes as exports do: with -1, and with themselves. Anything else is left to run time."""
    if left != right and not (isinstance(left, int) and isinstance(right, int)) and -1 not in (left, right):
        raise ArithmeticError
    return left == right


def _quotient(left: Size, right: Size) -> Size:
    return int(left / right) if isinstance(left, int) and isinstance(right, int) else sizes.divide_exactly(left, right)


_LONGEST_LIST = 4096
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": lambda left, right: left - sizes.apply("floordiv", left, right) * right,
    "Neg": operator.neg,
    "Min": functools.partial(sizes.apply, "min"),
    "Max": functools.partial(sizes.apply, "max"),
    "Equal": _is_same_size,
    "Where": lambda condition, chosen, other: chosen if condition else other,
}


def on_sizes(op: str, c: Call) -> Any:
    """The result of arithmetic on shapes, or None if this is not that."""
    if op not in _ON_SIZES or not all(
        is_known(x) and x.dtype.kind in "ibO" and x.ndim < 2 and x.size <= _LONGEST_LIST for x in c.inputs
    ):
        return None
    try:
        result = np.frompyfunc(_ON_SIZES[op], len(c.inputs), 1)(*(x.astype(object) for x in c.inputs))
    except (ArithmeticError, TypeError):
        return None
    return np.asarray(result, bool) if op == "Equal" or c.inputs[-1].dtype == bool else size_array(result)


def _aten(name: str, v: Values, *operands: Any, dtype: str | None = None, **options: Any) -> str:
    """Calls an ATen handler whose result has its operands' broadcast shape. Numbers stay numbers."""
    values = [x if x is None or isinstance(x, int | float) else v.tensor(x) for x in operands]
    named = [x for x in values if isinstance(x, str)]
    out = Type(dtype or v.builder.dtype(named[-1]), broadcast_shapes(*map(v.shape, named)))
    return HANDLERS[name](v.builder, out, *values, **options)


def _elementwise(name: str, v: Values, c: Call) -> str:
    if name in ("maximum", "minimum", "add"):
        return v.tensor(functools.reduce(lambda left, right: _aten(name, v, left, right), c.inputs))
    return _aten(name, v, *c.inputs)


def _div(v: Values, c: Call) -> str:
    is_whole = v.builder.dtype(v.tensor(c.inputs[0])) == "int64"
    return _aten("div", v, *c.inputs, rounding_mode="trunc" if is_whole else None)


def _mod(v: Values, c: Call) -> str:
    expect(not c.attrs.get("fmod"), "it has fmod")
    return _aten("remainder", v, *c.inputs)


def _pow(v: Values, c: Call) -> str:
    x, exponent = c.inputs
    known = v.known(exponent) if not v.rank(exponent) or is_known(exponent) else None
    if known is not None and known.size == 1 and known.ndim <= v.rank(x):
        exponent = known.item()
    return _aten("pow", v, x, exponent, dtype=v.builder.dtype(v.tensor(x)))


def _cast(v: Values, c: Call) -> Any:
    x, to = c.inputs[0], ir.DataType(c.attrs["to"])
    if is_known(x) and (x.dtype != object or to.is_integer()):
        return x if x.dtype == object else x.astype(to.numpy())
    b, x = v.builder, v.tensor(x)
    expect(
        to.bitwidth >= 16 or to == ir.DataType.BOOL or (to.is_integer() and b.dtype(x) == "bool"), f"it casts to {to}"
    )
    return b.convert(x, "bool" if to == ir.DataType.BOOL else "int64" if to.is_integer() else "float32")


def _reduce(name: str, v: Values, c: Call) -> Any:
    x, axes = v.tensor(c.inputs[0]), axes_of(v, c)
    if not axes and c.attrs.get("noop_with_empty_axes"):
        return x
    gone = {axis % v.rank(x) for axis in axes or range(v.rank(x))}
    shape = tuple(
        1 if axis in gone else size
        for axis, size in enumerate(v.shape(x))
        if axis not in gone or c.attrs.get("keepdims", 1)
    )
    order = (2,) if name == "linalg_vector_norm" else ()
    return HANDLERS[name](v.builder, Type(v.builder.dtype(x), shape), x, *order, sorted(gone))


def _softmax(name: str, v: Values, c: Call) -> str:
    """Softmax or its logarithm. Before opset 13 it works on all the axes from `axis` on."""
    x, b = v.tensor(c.inputs[0]), v.builder
    shape, axis = b.shape(x), c.attrs.get("axis", -1 if c.opset >= 13 else 1) % v.rank(x)
    rows = x if c.opset >= 13 else b.reshape(x, (*shape[:axis], sizes.product(shape[axis:])))
    return b.reshape(_aten(name, v, rows, axis), shape)


def matmul(v: Values, left: Any, right: Any) -> str:
    b, left, right = v.builder, v.tensor(left), v.tensor(right)
    rows, columns = b.shape(left)[-2:-1], b.shape(right)[-1:] if v.rank(right) > 1 else ()
    shape = (*broadcast_shapes(b.shape(left)[:-2], b.shape(right)[:-2]), *rows, *columns)
    return HANDLERS["matmul"](b, Type(b.dtype(left), shape), left, right)


def _gemm(v: Values, c: Call) -> str:
    b = v.builder
    left, right = (
        b.swap_axes(v.tensor(x), 0, c.attrs.get(key, 0)) for x, key in zip(c.inputs, ("transA", "transB"), strict=False)
    )
    product = b.apply("mul", matmul(v, left, right), c.attrs.get("alpha", 1))
    if c.optional(2) is None:
        return product
    return b.apply("add", product, b.apply("mul", v.tensor(c.inputs[2]), c.attrs.get("beta", 1)))


def _norm(name: str, v: Values, c: Call) -> str:
    x, gain, shift = v.operands(c, 3)
    shape, parameters = list(v.shape(x)[c.attrs.get("axis", -1) :]), (gain, shift) if name == "layer_norm" else (gain,)
    return HANDLERS[name](v.builder, None, x, shape, *parameters, c.attrs.get("epsilon", 1e-5))


def _batch_norm(v: Values, c: Call) -> str:
    is_training, epsilon = c.attrs.get("training_mode", 0), c.attrs.get("epsilon", 1e-5)
    return HANDLERS["batch_norm"](v.builder, None, *map(v.tensor, c.inputs), is_training, 0, epsilon)


def _cumsum(v: Values, c: Call) -> str:
    expect(not c.attrs.get("exclusive") and not c.attrs.get("reverse"), "it is exclusive or reversed")
    return _aten("cumsum", v, c.inputs[0], v.listed(c.inputs[1], "axis")[0])


def _extreme_place(name: str, v: Values, c: Call) -> str:
    expect(not c.attrs.get("select_last_index"), "it selects the last index")
    shape, axis = v.shape(c.inputs[0]), c.attrs.get("axis", 0) % v.rank(c.inputs[0])
    shape = resized(shape, axis, 1) if c.attrs.get("keepdims", 1) else (*shape[:axis], *shape[axis + 1 :])
    return HANDLERS[name](v.builder, Type("int64", shape), v.tensor(c.inputs[0]), axis)


def _hard_sigmoid(v: Values, c: Call) -> str:
    b = v.builder
    line = b.apply("add", b.apply("mul", v.tensor(c.inputs[0]), c.attrs.get("alpha", 0.2)), c.attrs.get("beta", 0.5))
    return _aten("clamp", v, line, 0, 1)


def _top_k(v: Values, c: Call) -> list[str]:
    x, count = v.tensor(c.inputs[0]), v.listed(c.inputs[1], "count")[0]
    axis = c.attrs.get("axis", -1) % v.rank(x)
    out = [Type(dtype, resized(v.shape(x), axis, count)) for dtype in (v.builder.dtype(x), "int64")]
    return list(HANDLERS["topk"](v.builder, out, x, count, axis, bool(c.attrs.get("largest", 1))))


def _einsum(v: Values, c: Call) -> str:
    """Einsum. NumPy works out where each of the result's axes comes from, given a distinct number for each size."""
    operands = list(map(v.tensor, c.inputs))
    numbered = list(dict.fromkeys([0, 1, *(size for x in operands for size in v.shape(x))]))
    shape = np.einsum(c.attrs["equation"], *(np.zeros(list(map(numbered.index, v.shape(x)))) for x in operands)).shape
    out = Type(v.builder.dtype(operands[0]), tuple(numbered[length] for length in shape))
    return HANDLERS["einsum"](v.builder, out, c.attrs["equation"], operands)


_REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Max": "amax", "Min": "amin", "Prod": "prod", "L2": "linalg_vector_norm"}

ARITHMETIC: dict[str, Translator] = {
    **{op: functools.partial(_elementwise, name) for op, name in _ATEN.items()},
    **{
        op: functools.partial(lambda name, v, c: _aten(name, v, *c.inputs, dtype="bool"), name)
        for op, name in _COMPARISONS.items()
    },
    **{f"Reduce{op}": functools.partial(_reduce, name) for op, name in _REDUCTIONS.items()},
    "ArgMax": functools.partial(_extreme_place, "argmax"),
    "ArgMin": functools.partial(_extreme_place, "argmin"),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": lambda v, c: v.builder.convert(v.tensor(c.inputs[0]), v.builder.dtype(v.tensor(c.inputs[1]))),
    "Clip": lambda v, c: _aten("clamp", v, *c.inputs),
    "CumSum": _cumsum,
    "Div": _div,
    "Einsum": _einsum,
    "Elu": lambda v, c: _aten("elu", v, c.inputs[0], c.attrs.get("alpha", 1.0)),
    "HardSigmoid": _hard_sigmoid,
    "PRelu": lambda v, c: leaky(v.builder, *v.operands(c, 2)),
    "TopK": _top_k,
    "Gelu": lambda v, c: _aten("gelu", v, c.inputs[0], approximate=c.attrs.get("approximate", "none")),
    "Gemm": _gemm,
    "LayerNormalization": functools.partial(_norm, "layer_norm"),
    "LeakyRelu": lambda v, c: _aten("leaky_relu", v, c.inputs[0], c.attrs.get("alpha", 0.01)),
    "LogSoftmax": functools.partial(_softmax, "log_softmax"),
    "MatMul": lambda v, c: matmul(v, *c.inputs),
    "Mod": _mod,
    "Pow": _pow,
    "RMSNormalization": functools.partial(_norm, "rms_norm"),
    "Softmax": functools.partial(_softmax, "softmax"),
}
