"""Slices, gathers and scatters."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.graph import sizes
from octavo.graph.ir import Trait, Type
from octavo.graph.ops.record import expect
from octavo.graph.patterns import before_views, producer
from octavo.graph.sizes import Size
from octavo.interop.onnx.importer.call import Call, Translator
from octavo.interop.onnx.importer.casts import unwrapped_ids
from octavo.interop.onnx.importer.shapes import axes_of
from octavo.interop.onnx.importer.size_arithmetic import bounds
from octavo.interop.onnx.importer.values import Values, holds_sizes, is_known
from octavo.interop.pytorch.importer.aten import HANDLERS
from octavo.interop.pytorch.importer.aten.movement import counts_from_end
from octavo.interop.pytorch.importer.aten.registry import along
from octavo.interop.pytorch.importer.aten.scattering import from_start, put, scatter_along

_ENDLESS = 2**31 - 1
_REDUCTIONS = {"none": "replace", "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "mean"}


def _bound(v: Values, index: Size, size: Size) -> Size:
    """An index from the start, held within the axis."""
    if isinstance(index, int) and isinstance(size, int):
        return min(max(index + size if index < 0 else index, 0), size)
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return size if index > 0 else 0
    if index in (0, 1, -1) or index == size:  # every size is at least 1
        return size - 1 if index == -1 else index
    if isinstance(size, int) and (name := sizes.symbol_name(index)):
        v.limit(name, size)  # the first rows of a table of positions. A longer input would fail in the operator after
        return index
    return _larger(size + index, 0) if counts_from_end(index) else _smaller(index, size)


def _smaller(left: Size, right: Size) -> Size:
    least, most = bounds(left - right)
    return left if most <= 0 else right if least >= 0 else sizes.apply("min", left, right)


def _larger(left: Size, right: Size) -> Size:
    least, most = bounds(left - right)
    return left if least >= 0 else right if most <= 0 else sizes.apply("max", left, right)


def _run_backwards(start: Size, end: Size, step: int, size: Size) -> tuple[Size, Size]:
    """The first place and the length of a slice with a negative step."""

    def held(index: Size, least: int) -> Size:
        if isinstance(index, int) and abs(index) >= _ENDLESS:
            return size - 1 if index > 0 else least
        return _larger(size + index, least) if counts_from_end(index) else _smaller(index, size - 1)

    is_endless = isinstance(end, int) and end in (_ENDLESS, 2**63 - 1)  # which ONNX Runtime reads as "to the start"
    first, last = held(start, 0), -1 if is_endless else held(end, -1)
    return first, 0 if size == 0 else _larger(sizes.apply("floordiv", first - last - step - 1, -step), 0)


def _slice(v: Values, c: Call) -> Any:
    b, x, starts, ends = v.builder, c.inputs[0], v.listed(c.inputs[1], "starts"), v.listed(c.inputs[2], "ends")
    steps = [1] * len(starts) if c.optional(4) is None else v.listed(c.inputs[4], "steps")
    for axis, start, end, step in zip(axes_of(v, c, 3) or range(len(starts)), starts, ends, steps, strict=True):
        axis = v.axis(axis, v.rank(x))
        expect(isinstance(step, int) and step, "its step is zero, or depends on the input's size")
        step = max(-_ENDLESS, min(step, _ENDLESS))
        if step < 0:
            first, length = _run_backwards(start, end, step, v.shape(x)[axis])
        else:
            first, last = (_bound(v, index, v.shape(x)[axis]) for index in (start, end))
            length = sizes.apply("floordiv", last - first + step - 1, step)
            length = max(length, 0) if isinstance(length, int) else length
        if is_known(x) and isinstance(first, int) and isinstance(length, int):
            x = x[(*[slice(None)] * axis, slice(first, None, step))][(*[slice(None)] * axis, slice(length))]
        elif step < 0:
            x = b.emit("gather", v.tensor(x), b.range(length, first, step), axis=axis)
        else:
            x = b.slice(v.tensor(x), axis, first, length, step)
    return x


def looked_up(v: Values, table: str, ids: str) -> str:
    """Rows of a table. If the ids count the tokens, the table's length limits how many there may be."""
    b, rows = v.builder, v.shape(table)[0]
    ids = unwrapped_ids(b, ids)
    source = before_views(b, ids, Trait.VIEW)
    if (counter := producer(b, source, "range")) and counter.attrs["step"] == 1:
        name, most = sizes.symbol_name(counter.attrs["length"]), rows - counter.attrs["start"]
        if name and isinstance(most, int) and most > 0:
            v.limit(name, most)
    return b.emit("embedding", ids, table, None)


def _gather(v: Values, c: Call) -> Any:
    (x, indices), b = c.inputs, v.builder
    axis = v.axis(c.attrs.get("axis", 0), v.rank(x))
    if is_known(x) and is_known(indices) and not holds_sizes(indices):
        v.spend(indices.size * x.size // max(x.shape[axis], 1))
        return np.asarray(np.take(x, indices, axis), x.dtype)
    x = v.tensor(x)
    if is_known(indices) and indices.size == 1 and not holds_sizes(indices):
        shape, index = b.shape(x), int(indices.item())
        taken = b.slice(x, axis, shape[axis] + index if index < 0 else index, 1)
        return b.reshape(taken, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))
    if axis == 0 and x in b.constants and b.types[x].rank == 2 and b.dtype(x) == "float32" and not is_known(indices):
        return looked_up(v, x, v.tensor(indices))
    return b.emit("gather", x, v.tensor(indices), axis=axis)


def _coordinates(v: Values, indices: str) -> list[str]:
    """The index along each axis, from tuples that lie along the last one."""
    b = v.builder
    *shape, count = b.shape(indices)
    expect(isinstance(count, int), "the length of its index tuples depends on the input's size")
    joined = producer(b, indices, "concat")
    if joined is not None and joined.attrs["axis"] == len(shape) and len(joined.operands) == count:
        parts = joined.operands
    else:
        parts = [b.slice(indices, len(shape), place, 1) for place in range(sizes.evaluate(count, {}))]
    return [b.reshape(part, shape) for part in parts]


def _gather_nd(v: Values, c: Call) -> str:
    b, (x, indices) = v.builder, map(v.tensor, c.inputs)
    batches = [
        along(b, b.range(b.shape(x)[axis]), axis, v.rank(indices) - 1) for axis in range(c.attrs.get("batch_dims", 0))
    ]
    return b.emit("gather", x, *batches, *_coordinates(v, indices), axis=0)


def _gather_elements(v: Values, c: Call) -> str:
    x, indices = map(v.tensor, c.inputs)
    axis = v.axis(c.attrs.get("axis", 0), v.rank(x))
    return HANDLERS["gather"](v.builder, Type(v.builder.dtype(x), v.shape(indices)), x, axis, indices)


def _reduction(c: Call) -> str:
    return _REDUCTIONS[c.choice("reduction", *_REDUCTIONS)]


def _scatter_nd(v: Values, c: Call) -> str:
    x, indices, updates = v.tensors(c.inputs, 3)
    return put(v.builder, x, 0, _coordinates(v, indices), updates, _reduction(c))


def _scatter_elements(v: Values, c: Call) -> str:
    b, (x, indices, updates) = v.builder, v.tensors(c.inputs, 3)
    axis = v.axis(c.attrs.get("axis", 0), v.rank(x))
    return scatter_along(b, x, axis, from_start(b, indices, b.shape(x)[axis]), updates, _reduction(c))


def _one_hot(v: Values, c: Call) -> str:
    b, indices, choices = v.builder, v.builder.convert(v.tensor(c.inputs[0]), "int64"), v.tensor(c.inputs[2])
    depth, shape = v.number(c.inputs[1], "depth"), b.shape(indices)
    depth, axis = int(depth) if isinstance(depth, float) else depth, v.axis(c.attrs.get("axis", -1), len(shape) + 1)
    indices = b.apply("where", b.apply("less", indices, 0), b.apply("add", indices, b.size_value(depth)), indices)
    places = along(b, b.range(depth), axis, len(shape) + 1)
    is_hot = b.apply("equal", b.reshape(indices, (*shape[:axis], 1, *shape[axis:])), places)
    return b.apply("where", is_hot, b.slice(choices, 0, 1, 1), b.slice(choices, 0, 0, 1))


INDEXING: dict[str, Translator] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
}
