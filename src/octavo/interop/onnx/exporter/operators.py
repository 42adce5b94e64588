"""What each primitive is in ONNX. Each takes the document, the result's type, the cast operands and the attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from octavo.graph.ir import OPS, Op, Type
from octavo.graph.sizes import Size
from octavo.interop.onnx.exporter import layers
from octavo.interop.onnx.exporter.document import DTYPES, ELEMENT_TYPES, Document

_RENAMED = {"minimum": "Min", "maximum": "Max", "less_equal": "LessOrEqual", "hardswish": "HardSwish"}
_SCATTER_REDUCTIONS = {"replace": "none", "sum": "add", "prod": "mul", "max": "max", "min": "min"}


def _elementwise(d: Document, out: Type, *operands: Any, function: str) -> Any:
    if function in ("gelu", "gelu_tanh"):
        return d.emit("Gelu", *operands, approximate="none" if function == "gelu" else "tanh")
    if function == "silu":
        return d.emit("Mul", *operands, d.emit("Sigmoid", *operands))
    if function.startswith("round_"):
        narrow = d.emit("Cast", *operands, to=ELEMENT_TYPES[function.removeprefix("round_")])
        return d.emit("Cast", narrow, to=DTYPES["float32"])
    if function == "floor_div":
        return d.floor_divide(*operands)
    if function == "where" and out.dtype == "bool":  # ONNX Runtime has no Where for booleans
        condition, chosen, other = operands
        return d.emit("Or", d.emit("And", condition, chosen), d.emit("And", d.emit("Not", condition), other))
    return d.emit(_RENAMED.get(function, function.capitalize()), *operands)


def _linear(d: Document, out: Type, x: Any, weight: Any, bias: Any) -> Any:
    product = d.emit("MatMul", x, d.emit("Transpose", weight, perm=[1, 0]))
    return product if bias is None else d.emit("Add", product, bias)


def _embedding(d: Document, out: Type, ids: Any, table: Any, gain: Any, *, rotated: bool) -> Any:
    assert not rotated
    rows = d.emit("Gather", table, ids, axis=0)
    return rows if gain is None else d.emit("Mul", rows, gain)


def _norm(d: Document, out: Type, x: Any, gain: Any, shift: Any, *, epsilon: float, centre: bool) -> Any:
    if centre:
        return d.emit("LayerNormalization", x, gain, shift, axis=-1, epsilon=epsilon)
    root = d.emit("Sqrt", d.emit("Add", d.emit("ReduceMean", d.emit("Mul", x, x), [-1], keepdims=1), epsilon))
    return d.emit("Add", d.emit("Mul", d.emit("Div", x, root), gain), shift)


def _range(d: Document, out: Type, *, start: Size, length: Size, step: int) -> Any:
    if step == 0:
        return d.emit("Expand", d.size(start), d.size(length))
    return d.emit("Range", *(d.emit("Squeeze", d.size(size)) for size in (start, start + length * step, step)))


def _gather(d: Document, out: Type, x: Any, *indices: Any, axis: int) -> Any:
    if len(indices) == 1:
        return d.emit("Gather", x, *indices, axis=axis)
    before, count, rank = list(range(axis)), len(indices), len(x.shape)
    picked = out.shape[axis : axis + out.rank - rank + count]
    parts = [d.emit("Unsqueeze", d.emit("Expand", index, d.shape(picked)), [-1]) for index in indices]
    first = d.emit("Transpose", x, perm=[*range(axis, axis + count), *before, *range(axis + count, rank)])
    found = d.emit("GatherND", first, d.emit("Concat", *parts, axis=-1))
    order = [*(len(picked) + place for place in before), *range(len(picked)), *range(len(picked) + axis, out.rank)]
    return d.emit("Transpose", found, perm=order)


def _argsort(d: Document, out: Type, x: Any, *, descending: bool) -> Any:
    return d.emit_several("TopK", [x, d.size(out.shape[-1])], 2, axis=-1, largest=int(descending))[1]


def _as_recorded(op: Op, d: Document, out: Type, *operands: Any, **attrs: Any) -> Any:
    name, *as_inputs = op.onnx.split()
    numbers = [
        d.constant((np.float32 if op.attributes[key] == "float" else np.int64)(attrs.pop(key))) for key in as_inputs
    ]
    return d.emit(name, *operands, *numbers, **attrs)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_as_recorded, op) for name, op in OPS.items() if op.onnx},
    "argsort": _argsort,
    "broadcast": lambda d, out, x, shape: d.emit("Expand", x, d.shape(shape)),
    "concat": lambda d, out, *parts, axis: d.emit("Concat", *parts, axis=axis),
    "conv": layers.conv,
    "convert": lambda d, out, x, dtype: d.emit("Cast", x, to=DTYPES[dtype]),
    "dropout": lambda d, out, x, p: d.emit("Identity", x),
    "elementwise": _elementwise,
    "embedding": _embedding,
    "gather": _gather,
    "identity": lambda d, out, x: x,
    "linear": _linear,
    "norm": _norm,
    "pool": layers.pool,
    "range": _range,
    "recurrent": layers.recurrent,
    "reduce": lambda d, out, x, axis, reduction: d.emit(f"Reduce{reduction.capitalize()}", x, [axis], keepdims=1),
    "reshape": lambda d, out, x, shape: d.emit("Reshape", x, d.shape(shape), allowzero=int(0 in shape)),
    "scatter": lambda d, out, *operands, axis, reduction: d.emit(
        "ScatterElements", *operands, axis=axis, reduction=_SCATTER_REDUCTIONS[reduction]
    ),
    "slice": lambda d, out, x, axis, start, length, step: d.emit(
        "Slice", x, d.size(start), d.size(start + length * step), [axis], [step]
    ),
    "softmax": lambda d, out, x: d.emit("Softmax", x, axis=-1),
    "transpose": lambda d, out, x, order: d.emit("Transpose", x, perm=list(order)),
}
