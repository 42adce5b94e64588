"""Operators that work along axes: reductions, softmax, running sums, and the places of extremes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from octavo.graph import sizes
from octavo.graph.ir import Type
from octavo.graph.ops.record import expect, resized
from octavo.interop.onnx.importer.arithmetic import aten
from octavo.interop.onnx.importer.call import Call, Translator
from octavo.interop.onnx.importer.shapes import axes_of
from octavo.interop.onnx.importer.values import Values, holds_sizes, size_array
from octavo.interop.pytorch.importer.aten import HANDLERS
from octavo.interop.pytorch.importer.aten.registry import along

Reduction = Callable[[Values, str, Sequence[int]], str]  # which keeps the axes, at a size of 1
_OF_NOTHING = {"sum": 0, "prod": 1, "amax": -math.inf, "amin": math.inf, "mean": math.nan}


def _over(name: str, v: Values, x: str, axes: Sequence[int]) -> str:
    b = v.builder
    out = Type(b.dtype(x), tuple(1 if axis in axes else size for axis, size in enumerate(b.shape(x))))
    if any(b.shape(x)[axis] == 0 for axis in axes):
        result = _OF_NOTHING[name]
        expect(out.dtype != "int64" or math.isfinite(result), "it reduces no integers at all")
        return b.filled(result > 0 if out.dtype == "bool" else result, out.dtype, out.shape)
    return HANDLERS[name](b, out, x, list(axes)) if axes else x


def _sum_of(function: str, v: Values, x: str, axes: Sequence[int]) -> str:
    return _over("sum", v, aten(function, v, x), axes)


def _log_sum_exp(v: Values, x: str, axes: Sequence[int]) -> str:
    b, largest = v.builder, _over("amax", v, x, axes)
    shift = b.apply("where", b.apply("less", b.apply("abs", largest), math.inf), largest, 0.0)
    return b.apply("add", b.apply("log", _sum_of("exp", v, b.apply("sub", x, shift), axes)), shift)


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": functools.partial(_over, "sum"),
    "Mean": functools.partial(_over, "mean"),
    "Max": functools.partial(_over, "amax"),
    "Min": functools.partial(_over, "amin"),
    "Prod": functools.partial(_over, "prod"),
    "L1": functools.partial(_sum_of, "abs"),
    "SumSquare": functools.partial(_sum_of, "square"),
    "L2": lambda v, x, axes: v.builder.apply("sqrt", _sum_of("square", v, x, axes)),
    "LogSum": lambda v, x, axes: v.builder.apply("log", _over("sum", v, x, axes)),
    "LogSumExp": _log_sum_exp,
}


def _reduce(name: str, v: Values, c: Call) -> Any:
    x, shape, keeps = c.inputs[0], v.shape(c.inputs[0]), c.flag("keepdims", True)
    unless_given = [] if c.flag("noop_with_empty_axes") else range(len(shape))
    gone = sorted({v.axis(axis, len(shape)) for axis in axes_of(v, c) or unless_given})
    left = [1 if axis in gone else size for axis, size in enumerate(shape) if keeps or axis not in gone]
    if name == "Prod" and holds_sizes(x) and len(gone) == len(shape):
        return size_array(sizes.product(x.ravel().tolist())).reshape(left)
    return v.builder.reshape(_REDUCTIONS[name](v, v.tensor(x), gone), left)


def _on_rows(function: Callable[[Values, str, int], str], v: Values, c: Call) -> str:
    """Softmax and its kin. Before opset 13 they work on all the axes from `axis` on."""
    x, b = v.tensor(c.inputs[0]), v.builder
    shape, axis = b.shape(x), v.axis(c.attrs.get("axis", -1 if c.opset >= 13 else 1), v.rank(x))
    rows = x if c.opset >= 13 else b.reshape(x, (*shape[:axis], sizes.product(shape[axis:])))
    return x if 0 in shape else b.reshape(function(v, rows, axis), shape)


def _place_of(name: str, v: Values, x: str, axis: int) -> str:
    return HANDLERS[name](v.builder, Type("int64", resized(v.shape(x), axis, 1)), x, axis)


def _hardmax(v: Values, x: str, axis: int) -> str:
    b = v.builder
    places = along(b, b.range(b.shape(x)[axis]), axis, v.rank(x))
    return b.convert(b.apply("equal", places, _place_of("argmax", v, x, axis)), "float32")


def _flipped(v: Values, x: str, axis: int) -> str:
    return HANDLERS["flip"](v.builder, v.builder.types[x], x, [axis])


def _extreme_place(name: str, v: Values, c: Call) -> str:
    b, x = v.builder, v.tensor(c.inputs[0])
    shape, axis = b.shape(x), v.axis(c.attrs.get("axis", 0), v.rank(x))
    if c.flag("select_last_index"):
        place = b.apply("sub", b.size_value(shape[axis] - 1), _place_of(name, v, _flipped(v, x, axis), axis))
    else:
        place = _place_of(name, v, x, axis)
    return place if c.flag("keepdims", True) else b.reshape(place, (*shape[:axis], *shape[axis + 1 :]))


def _running(name: str, v: Values, c: Call) -> str:
    b, x, is_reversed = v.builder, v.tensor(c.inputs[0]), c.flag("reverse")
    axis = v.axis(v.number(c.inputs[1], "axis"), v.rank(x))
    sums = HANDLERS[f"cum{name}"](b, b.types[x], _flipped(v, x, axis) if is_reversed else x, axis)
    if c.flag("exclusive"):
        first = b.filled(_OF_NOTHING[name], b.dtype(x), resized(b.shape(x), axis, 1))
        sums = b.slice(b.emit("concat", first, sums, axis=axis), axis, 0, b.shape(x)[axis])
    return _flipped(v, sums, axis) if is_reversed else sums


def _top_k(v: Values, c: Call) -> list[str]:
    x, count = v.tensor(c.inputs[0]), v.number(c.inputs[1], "count")
    axis = v.axis(c.attrs.get("axis", -1), v.rank(x))
    out = [Type(dtype, resized(v.shape(x), axis, count)) for dtype in (v.builder.dtype(x), "int64")]
    return list(HANDLERS["topk"](v.builder, out, x, count, axis, c.flag("largest", True)))


def _normalize(v: Values, c: Call) -> str:
    b, x = v.builder, v.tensor(c.inputs[0])
    length = _REDUCTIONS[f"L{c.choice('p', 2, 1)}"](v, x, [v.axis(c.attrs.get("axis", -1), v.rank(x))])
    return b.apply("div", x, b.apply("where", b.apply("equal", length, 0), 1.0, length))


REDUCTIONS: dict[str, Translator] = {
    **{f"Reduce{name}": functools.partial(_reduce, name) for name in _REDUCTIONS},
    "ArgMax": functools.partial(_extreme_place, "argmax"),
    "ArgMin": functools.partial(_extreme_place, "argmin"),
    "CumProd": functools.partial(_running, "prod"),
    "CumSum": functools.partial(_running, "sum"),
    "Hardmax": functools.partial(_on_rows, _hardmax),
    "LogSoftmax": functools.partial(_on_rows, functools.partial(aten, "log_softmax")),
    "LpNormalization": _normalize,
    "Softmax": functools.partial(_on_rows, functools.partial(aten, "softmax")),
    "TopK": _top_k,
}
