"""Functions of the elements at one place, with broadcasting. Operands already have the same dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.errors import unknown
from octavo.graph.ir import DTYPES, Array, Following, Trait, Type
from octavo.graph.ops.record import broadcast_axis, broadcast_shapes, expect, op

FLOAT = ("float32",)
NUMBER = ("float32", "int64")
BOOL = ("bool",)
_CASTS_AND_COPIES = (
    "quantize quantize_per_tensor quantize_per_channel dequantize quant_stub dequant_stub contiguous clone detach to"
)


@dataclass(frozen=True)
class Function:
    """An elementwise function's record. `family`, `related`, `on_codes` and `traits` are as for an operator."""

    arity: int
    takes: tuple[str, ...]
    meaning: Callable[..., Any]
    aten: str = ""  # the ATen operators that mean exactly this
    gives: str | None = None  # the result's dtype, if it is not the operands'
    family: str = "elementwise"
    related: str = ""
    on_codes: bool = False
    traits: Trait = Trait.NONE
    neutral: float | None = None  # the second operand with which it gives the first unchanged
    approximates: str = ""  # the function that this one is the coarse form of


def _erf(x: Array) -> Array:
    # NumPy has none. This is formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7.
    t = 1 / (1 + 0.3275911 * np.abs(x, dtype=np.float64))
    series = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    return np.sign(x) * (1 - series * np.exp(-np.square(x, dtype=np.float64)))


def _sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x.astype(np.float64)))


def _gelu_tanh(x: Array) -> Array:
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x.astype(np.float64) ** 3))


# Forms of x * P(x) in which P, from an end to 0, is a power of a polynomial. See native/kernels/functions.h.
COARSE_CURVES = {
    "gelu": (-3.75, 2, [-0.006622504, -0.052420743, -0.08084153, 0.27320266, 0.7065949]),
    "gelu_tanh": (-3.75, 2, [-0.0061309678, -0.049194455, -0.07485847, 0.27623418, 0.7067594]),
    "silu": (-14, 16, [-6.672093e-05, -0.0013040155, -0.007931824, 0.029865382, 0.9576855]),
}


def _coarse(exact: str) -> Function:
    end, power, root = COARSE_CURVES[exact]

    def meaning(x: Array) -> Array:
        m = -np.abs(x, dtype=np.float64)
        inside = np.maximum(m, end)
        return np.maximum(x, 0) + np.where(m <= end, 0, inside * np.polyval(root, inside) ** power)

    return Function(1, FLOAT, meaning, family="activation", approximates=exact)


def _as_bfloat16(x: Array) -> Array:
    import ml_dtypes  # imported late, since that can take half a second of every start

    return x.astype(ml_dtypes.bfloat16)


FUNCTIONS = {
    "add": Function(
        2, NUMBER, np.add, family="add", related="iadd radd", traits=Trait.COMMUTATIVE | Trait.SMOOTH, neutral=0
    ),
    "sub": Function(2, NUMBER, np.subtract, family="add", traits=Trait.SMOOTH, neutral=0),
    "mul": Function(
        2, NUMBER, np.multiply, family="mul", related="imul rmul", traits=Trait.COMMUTATIVE | Trait.SMOOTH, neutral=1
    ),
    "div": Function(2, FLOAT, np.divide, family="mul", related="truediv", traits=Trait.SMOOTH, neutral=1),
    "floor_div": Function(2, ("int64",), np.floor_divide, related="floor_divide", on_codes=True),
    "pow": Function(2, FLOAT, np.power),
    "minimum": Function(2, NUMBER, np.minimum, "minimum clamp_max", traits=Trait.COMMUTATIVE),
    "maximum": Function(2, NUMBER, np.maximum, "maximum clamp_min", traits=Trait.COMMUTATIVE),
    "neg": Function(1, NUMBER, np.negative, "neg", traits=Trait.SMOOTH),
    "abs": Function(1, NUMBER, np.abs, "abs"),
    "floor": Function(1, FLOAT, np.floor),
    "round": Function(1, FLOAT, np.rint),
    "round_float16": Function(1, FLOAT, lambda x: x.astype(np.float16)),
    "round_bfloat16": Function(1, FLOAT, _as_bfloat16),
    "sqrt": Function(1, FLOAT, np.sqrt, "sqrt"),
    "exp": Function(1, FLOAT, np.exp, "exp", family="activation", traits=Trait.SMOOTH),
    # Through float64 the result is correctly rounded, so position buckets do not depend on NumPy's build.
    "log": Function(1, FLOAT, lambda x: np.log(x, dtype=np.float64), "log"),
    "sin": Function(1, FLOAT, lambda x: np.sin(x, dtype=np.float64), "sin"),
    "cos": Function(1, FLOAT, lambda x: np.cos(x, dtype=np.float64), "cos"),
    "erf": Function(1, FLOAT, _erf, "erf", family="activation", traits=Trait.SMOOTH),
    "tanh": Function(1, FLOAT, np.tanh, "tanh", family="activation", on_codes=True, traits=Trait.SMOOTH),
    "sigmoid": Function(1, FLOAT, _sigmoid, "sigmoid", family="activation", on_codes=True, traits=Trait.SMOOTH),
    "relu": Function(1, FLOAT, lambda x: np.maximum(x, 0), family="activation", on_codes=True),
    "gelu": Function(1, FLOAT, lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2, family="activation"),
    "gelu_tanh": Function(1, FLOAT, _gelu_tanh, family="activation"),
    "silu": Function(1, FLOAT, lambda x: x * _sigmoid(x), "silu", family="activation"),
    **{f"coarse_{exact}": _coarse(exact) for exact in COARSE_CURVES},
    "hardswish": Function(1, FLOAT, lambda x: x * np.clip(x / 6 + 0.5, 0, 1), "hardswish", family="activation"),
    "equal": Function(2, DTYPES, np.equal, "eq", gives="bool", traits=Trait.COMMUTATIVE),
    "less": Function(2, NUMBER, np.less, "lt", gives="bool"),
    "less_equal": Function(2, NUMBER, np.less_equal, "le", gives="bool"),
    "and": Function(2, BOOL, np.logical_and, "logical_and", traits=Trait.COMMUTATIVE, neutral=True),
    "or": Function(2, BOOL, np.logical_or, "logical_or", traits=Trait.COMMUTATIVE, neutral=False),
    "not": Function(1, BOOL, np.logical_not, "logical_not"),
    "where": Function(3, DTYPES, np.where),
}
COARSE_FORMS = {function.approximates: name for name, function in FUNCTIONS.items() if function.approximates}
_TRAITS = {name: function.traits for name, function in FUNCTIONS.items()}


def _infer(*operands: Type, function: str) -> Type:
    if function not in FUNCTIONS:
        raise unknown("elementwise function", function, FUNCTIONS)
    record, dtype = FUNCTIONS[function], operands[-1].dtype
    expected = ["bool", dtype, dtype] if function == "where" else [dtype] * record.arity
    expect(
        dtype in record.takes and [operand.dtype for operand in operands] == expected,
        f"it cannot take {', '.join(map(str, operands))}",
    )
    return Type(record.gives or dtype, broadcast_shapes(*(operand.shape for operand in operands)))


def _follow(axis: int, result: Type, *operands: Type, **_: object) -> Following:
    return [broadcast_axis(axis, result, operand) for operand in operands]


@op("elementwise", "input*", _infer, _follow, {"function": "str"}, traits=Trait.POINTWISE, function_traits=_TRAITS)
def elementwise(*operands: Array, function: str) -> Array:
    record = FUNCTIONS[function]
    return np.asarray(record.meaning(*operands), record.gives or operands[-1].dtype)


def _infer_convert(x: Type, *, dtype: str) -> Type:
    expect(dtype in DTYPES, f"{dtype!r} is not one of {DTYPES}")
    return Type(dtype, x.shape)


@op("elementwise", "input", _infer_convert, _follow, {"dtype": "str"}, traits=Trait.POINTWISE)
def convert(x: Array, *, dtype: str) -> Array:
    return x.astype(dtype)


@op("identity", "input", lambda x: x, _follow, slots="input", smoothed_slot="input", related=_CASTS_AND_COPIES)
def identity(x: Array) -> Array:
    """Carries a cast that has been taken off another node."""
    return x


@op("dropout", "input", lambda x, p: x, _follow, {"p": "float"})
def dropout(x: Array, *, p: float) -> Array:
    """Does nothing outside training. Passes keep one only where it gives an output."""
    return x
