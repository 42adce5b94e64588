"""Products, lookups, norms and reductions. Features are always on the last axis."""

from __future__ import annotations

import numpy as np

from octavo.errors import unknown
from octavo.graph.hadamard import can_rotate, rotate
from octavo.graph.ir import Array, Following, Trait, Type
from octavo.graph.ops.movement import follow_other_axes
from octavo.graph.ops.record import (
    broadcast_axis,
    broadcast_shapes,
    expect,
    expect_axis,
    expect_floats,
    expect_same,
    op,
    resized,
)
from octavo.support.lazy_array import is_lazy, slabs


def _follow_rows(axis: int, result: Type, _x: Type, *parameters: Type | None, **_: object) -> Following:
    return None if axis == result.rank - 1 else [axis, *[None] * len(parameters)]


def _expect_matrix(weight: Type) -> None:
    fixed = all(isinstance(size, int) and size > 0 for size in weight.shape)
    expect(weight.rank == 2 and fixed, f"the weight {weight} is not a matrix of fixed size")


def _infer_linear(x: Type, weight: Type, bias: Type | None) -> Type:
    expect_floats(x, weight, bias)
    _expect_matrix(weight)
    expect_same(x.shape[-1:], weight.shape[1:], f"{x} does not fit the weight {weight}")
    expect(bias is None or bias.shape == weight.shape[:1], f"the bias {bias} does not fit the weight {weight}")
    return Type("float32", (*x.shape[:-1], weight.shape[0]))


@op(
    "linear",
    "input weight bias?",
    _infer_linear,
    _follow_rows,
    slots="input weight bias output",
    smoothed_slot="input",
    related="addmm",
    traits=Trait.LAYER | Trait.WEIGHTED | Trait.GEMM | Trait.WORTH_PACKING,
)
def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    product = np.hstack([rows @ slab.T for slab in slabs(weight)]) if is_lazy(weight) else rows @ weight.T
    product = product.reshape(*x.shape[:-1], len(weight))
    return product if bias is None else product + bias


def _infer_matmul(left: Type, right: Type) -> Type:
    expect_floats(left, right)
    expect(min(left.rank, right.rank) >= 2, f"{left} does not fit {right}")
    expect_same(left.shape[-1:], right.shape[-2:-1], f"{left} does not fit {right}")
    return Type("float32", (*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]))


def _follow_matmul(axis: int, result: Type, left: Type, right: Type) -> Following:
    if axis < result.rank - 2:
        return [broadcast_axis(axis, result, left), broadcast_axis(axis, result, right)]
    return [left.rank - 2, None] if axis == result.rank - 2 else [None, right.rank - 1]


@op(
    "matmul",
    "input multiplier",
    _infer_matmul,
    _follow_matmul,
    slots="input multiplier output",
    column_slot="multiplier",
    onnx="MatMul",
    related="mm bmm",
    traits=Trait.LAYER,
)
def matmul(left: Array, right: Array) -> Array:
    return left @ right


def _infer_embedding(ids: Type, table: Type, gain: Type | None, *, rotated: bool) -> Type:
    expect_floats(table, gain)
    _expect_matrix(table)
    expect(ids.dtype == "int64", f"ids must be integers, not {ids}")
    expect(gain is None or gain.shape == table.shape[1:], f"the gain {gain} does not fit the table {table}")
    expect(not rotated or (gain and can_rotate(table.shape[1])), f"the table {table} cannot be rotated")
    return Type("float32", (*ids.shape, table.shape[1]))


@op(
    "embedding",
    "ids weight gain?",
    _infer_embedding,
    _follow_rows,
    {"rotated": "bool"},
    slots="weight output",
    traits=Trait.LAYER | Trait.WEIGHTED | Trait.WORTH_PACKING,
    defaults={"rotated": False},
)
def embedding(ids: Array, table: Array, gain: Array | None, *, rotated: bool) -> Array:
    """Looks up rows of a table. `rotated` and `gain` undo the table's own rotation and smoothing."""
    expect(((ids >= 0) & (ids < len(table))).all(), f"an index is outside a table of {len(table)} rows")
    rows = rotate(table[ids]) if rotated else table[ids]
    return rows if gain is None else rows * gain


def _infer_norm(x: Type, gain: Type, shift: Type, **_: object) -> Type:
    expect_floats(x, gain, shift)
    expect(x.rank and isinstance(x.shape[-1], int), f"{x} has no fixed number of features")
    expect(gain.shape == shift.shape == x.shape[-1:], f"{gain} and {shift} do not fit {x}")
    return x


@op(
    "norm",
    "input weight bias",
    _infer_norm,
    _follow_rows,
    {"epsilon": "float", "centre": "bool"},
    "input weight bias output",
    related="layer_norm rms_norm",
    traits=Trait.LAYER | Trait.WORTH_PACKING,
    defaults={"centre": True},
)
def norm(x: Array, gain: Array, shift: Array, *, epsilon: float, centre: bool) -> Array:
    """Layer norm, or without `centre`, RMS norm."""
    if centre:
        x = x - x.mean(axis=-1, keepdims=True)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(epsilon)) * gain + shift


def _infer_softmax(x: Type) -> Type:
    expect_floats(x)
    expect_axis(x, 0)
    return x


@op("softmax", "input", _infer_softmax, _follow_rows, slots="input output", traits=Trait.LAYER)
def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis=-1, keepdims=True)


def _infer_along(x: Type, *, axis: int) -> Type:
    expect_axis(x, axis)
    expect(x.dtype != "bool", "it takes numbers")
    return x


def _infer_reduce(x: Type, *, axis: int, reduction: str) -> Type:
    if reduction not in ("sum", "max", "min"):
        raise unknown("reduction", reduction, ("sum", "max", "min"))
    return Type(x.dtype, resized(_infer_along(x, axis=axis).shape, axis, 1))


@op(
    "reduce",
    "input",
    _infer_reduce,
    follow_other_axes,
    {"axis": "int", "reduction": "str"},
    "input output",
    traits=Trait.ALONG_AXIS,
)
def reduce(x: Array, *, axis: int, reduction: str) -> Array:
    wide = x.astype(np.float64) if x.dtype == np.float32 else x
    return getattr(wide, reduction)(axis=axis, keepdims=True).astype(x.dtype)


@op(
    "reduce",
    "input",
    _infer_along,
    follow_other_axes,
    {"axis": "int"},
    traits=Trait.ALONG_AXIS,
    aten="cumsum",
    onnx="CumSum axis",
)
def cumsum(x: Array, *, axis: int) -> Array:
    return np.cumsum(x, axis, np.float64 if x.dtype == np.float32 else x.dtype).astype(x.dtype)


def _infer_argsort(x: Type, *, descending: bool) -> Type:
    return Type("int64", _infer_along(x, axis=0).shape)


@op("reduce", "input", _infer_argsort, _follow_rows, {"descending": "bool"}, defaults={"descending": False})
def argsort(x: Array, *, descending: bool) -> Array:
    """The order that sorts the last axis. Equal values keep their order, and NaN is the largest."""
    if not descending:
        return np.argsort(x, kind="stable").astype(np.int64)
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1].astype(np.int64)
