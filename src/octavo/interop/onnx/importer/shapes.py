"""The operators that move elements. On known arrays they run at once, which is how shapes are worked out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.graph import sizes
from octavo.graph.ir import Limits, Type
from octavo.graph.ops.record import broadcast_shapes, expect
from octavo.graph.patterns import producer
from octavo.graph.sizes import Size
from octavo.interop.onnx.importer.values import Call, Translator, Values, is_known, size_array
from octavo.interop.pytorch.importer.aten import HANDLERS
from octavo.interop.pytorch.importer.aten.movement import counts_from_end

_ENDLESS = 2**31 - 1
_PAD_MODES = {"edge": "replicate", "wrap": "circular"}
_MOST_KNOWN = 1024  # elements of a filled tensor that may still be part of a shape


def axes_of(v: Values, c: Call, index: int = 1) -> list[int] | None:
    """An operator's axes, which moved from an attribute to an input between opsets."""
    return c.attrs.get("axes") if c.optional(index) is None else v.listed(c.inputs[index], "axes")


def _reshaped(v: Values, x: Any, shape: Sequence[Size]) -> Any:
    is_fixed = is_known(x) and not sizes.symbols_in(tuple(shape))
    return x.reshape(shape) if is_fixed else v.builder.reshape(v.tensor(x), shape)


def _reshape(v: Values, c: Call) -> Any:
    before, keeps_zero = v.shape(c.inputs[0]), c.attrs.get("allowzero")
    shape = [
        before[axis] if size == 0 and not keeps_zero else size
        for axis, size in enumerate(v.listed(c.inputs[1], "shape"))
    ]
    if -1 in shape:
        shape[shape.index(-1)] = sizes.divide_exactly(sizes.product(before), -sizes.product(shape))
    return _reshaped(v, c.inputs[0], shape)


def _flatten(v: Values, c: Call) -> Any:
    shape, axis = v.shape(c.inputs[0]), c.attrs.get("axis", 1)
    return _reshaped(v, c.inputs[0], (sizes.product(shape[:axis]), sizes.product(shape[axis:])))


def _squeeze(v: Values, c: Call) -> Any:
    shape, axes = v.shape(c.inputs[0]), axes_of(v, c)
    gone = {axis % len(shape) for axis in axes} if axes else {axis for axis, size in enumerate(shape) if size == 1}
    return _reshaped(v, c.inputs[0], [size for axis, size in enumerate(shape) if axis not in gone])


def _unsqueeze(v: Values, c: Call) -> Any:
    shape, axes = list(v.shape(c.inputs[0])), axes_of(v, c) or []
    for axis in sorted([axis % (len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return _reshaped(v, c.inputs[0], shape)


def _transpose(v: Values, c: Call) -> Any:
    order = c.attrs.get("perm") or range(v.rank(c.inputs[0]))[::-1]
    return c.inputs[0].transpose(order) if is_known(c.inputs[0]) else v.builder.transpose(v.tensor(c.inputs[0]), order)


def _expanded(v: Values, x: Any, shape: Sequence[Size]) -> Any:
    whole = broadcast_shapes(v.shape(x), tuple(shape))
    is_small = is_known(x) and not sizes.symbols_in(whole) and sizes.evaluate(sizes.product(whole), {}) <= _MOST_KNOWN
    return np.broadcast_to(x, whole) if is_small else v.builder.broadcast(v.tensor(x), whole)  # type: ignore[arg-type]


def _concat(v: Values, c: Call) -> Any:
    if all(map(is_known, c.inputs)):
        v.spend(sum(part.size for part in c.inputs))
        return np.concatenate(c.inputs, c.attrs["axis"])
    parts = list(map(v.tensor, c.inputs))
    return parts[0] if len(parts) == 1 else v.builder.emit("concat", *parts, axis=c.attrs["axis"] % v.rank(parts[0]))


def _split(v: Values, c: Call) -> list[str]:
    x = v.tensor(c.inputs[0])
    axis = c.attrs.get("axis", 0) % v.rank(x)
    lengths = c.attrs.get("split") or (c.optional(1) is not None and v.listed(c.inputs[1], "split"))
    size = v.shape(x)[axis]
    if not lengths:
        step = sizes.apply("floordiv", size + c.output_count - 1, c.output_count)
        lengths = [*[step] * (c.output_count - 1), size - step * (c.output_count - 1)]
    return [v.builder.slice(x, axis, sum(lengths[:place]), length) for place, length in enumerate(lengths)]


def _bound(v: Values, index: Size, size: Size) -> Size:
    """An index from the start, held within the axis."""
    if isinstance(index, int) and isinstance(size, int):
        return min(max(index + size if index < 0 else index, 0), size)
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return size if index > 0 else 0
    if index in (0, 1, -1) or index == size:  # every size is at least 1
        return size - 1 if index == -1 else index
    if isinstance(size, int) and (name := sizes.symbol_name(index)):
        # The first rows of a table of positions. A longer input would fail in the operator after.
        known = v.builder.limits.get(name, Limits())
        v.builder.limits[name] = replace(known, most=min(size, known.most or size))
        return index
    return sizes.apply("max", size + index, 0) if counts_from_end(index) else sizes.apply("min", index, size)


def _slice(v: Values, c: Call) -> Any:
    x, starts, ends = c.inputs[0], v.listed(c.inputs[1], "starts"), v.listed(c.inputs[2], "ends")
    steps = [1] * len(starts) if c.optional(4) is None else v.listed(c.inputs[4], "steps")
    for axis, start, end, step in zip(axes_of(v, c, 3) or range(len(starts)), starts, ends, steps, strict=True):
        axis %= v.rank(x)
        if is_known(x) and isinstance(start, int) and isinstance(end, int):
            x = x[(*[slice(None)] * axis, slice(start, end, step))]
            continue
        expect(step > 0, "its step is negative")
        first, last = (_bound(v, index, v.shape(x)[axis]) for index in (start, end))
        length = sizes.apply("floordiv", last - first + step - 1, step)
        x = v.builder.slice(v.tensor(x), axis, first, max(length, 0) if isinstance(length, int) else length, step)
    return x


def _gather(v: Values, c: Call) -> Any:
    (x, indices), b = c.inputs, v.builder
    axis = c.attrs.get("axis", 0) % v.rank(x)
    if is_known(x) and is_known(indices) and indices.dtype != object:
        v.spend(indices.size * x.size // max(x.shape[axis], 1))
        return np.asarray(np.take(x, indices, axis), x.dtype)
    x = v.tensor(x)
    if is_known(indices) and indices.size == 1 and indices.dtype != object:
        shape, index = b.shape(x), int(indices.item())
        taken = b.slice(x, axis, shape[axis] + index if index < 0 else index, 1)
        return b.reshape(taken, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))
    if axis == 0 and x in b.constants and b.types[x].rank == 2 and b.dtype(x) == "float32" and not is_known(indices):
        return b.emit("embedding", v.tensor(indices), x, None)
    return b.emit("gather", x, v.tensor(indices), axis=axis)


def _gather_nd(v: Values, c: Call) -> str:
    expect(not c.attrs.get("batch_dims"), "it has batch_dims")
    b, (x, indices) = v.builder, map(v.tensor, c.inputs)
    *shape, count = b.shape(indices)
    joined = producer(b, indices, "concat")
    if joined is not None and joined.attrs["axis"] == len(shape) and len(joined.operands) == count:
        parts = joined.operands
    else:
        parts = [b.slice(indices, len(shape), place, 1) for place in range(sizes.evaluate(count, {}))]
    return b.emit("gather", x, *(b.reshape(part, shape) for part in parts), axis=0)


def _gather_elements(v: Values, c: Call) -> str:
    x, indices = map(v.tensor, c.inputs)
    return HANDLERS["gather"](v.builder, Type(v.builder.dtype(x), v.shape(indices)), x, c.attrs.get("axis", 0), indices)


def _range(v: Values, c: Call) -> str:
    (start,), (end,), (step,) = (v.listed(part, "bounds") for part in c.inputs)
    if isinstance(start, float):
        v.spend(int(abs((end - start) / step)))
        return v.builder.constant(np.arange(start, end, step, dtype=np.float32))
    expect(isinstance(step, int) and step > 0, "its step is not a positive number")
    return v.builder.range(sizes.apply("floordiv", end - start + step - 1, step), start, step)


def _pad(v: Values, c: Call) -> str:
    x, amounts = v.tensor(c.inputs[0]), v.listed(c.inputs[1], "pads")
    axes = [axis % v.rank(x) for axis in axes_of(v, c, 3) or range(v.rank(x))]
    by_axis = {axis: (amounts[place], amounts[place + len(axes)]) for place, axis in enumerate(axes)}
    pads = [amount for axis in reversed(range(v.rank(x))) for amount in by_axis.get(axis, (0, 0))]
    fill = 0 if c.optional(2) is None else v.listed(c.inputs[2], "value")[0]
    mode = c.attrs.get("mode", "constant")
    return HANDLERS["pad"](v.builder, v.builder.types[x], x, pads, _PAD_MODES.get(mode, mode), fill)


def _trilu(v: Values, c: Call) -> str:
    x, diagonal = v.tensor(c.inputs[0]), 0 if c.optional(1) is None else v.listed(c.inputs[1], "diagonal")[0]
    return HANDLERS["triu" if c.attrs.get("upper", 1) else "tril"](v.builder, v.builder.types[x], x, diagonal)


def _tile(v: Values, c: Call) -> str:
    x = v.tensor(c.inputs[0])
    return HANDLERS["repeat"](v.builder, v.builder.types[x], x, v.listed(c.inputs[1], "repeats"))


MOVEMENT: dict[str, Translator] = {
    "Concat": _concat,
    "ConstantOfShape": lambda v, c: _expanded(
        v, np.reshape(c.attrs.get("value", np.float32(0)), ()), v.listed(c.inputs[0], "shape")
    ),
    "Dropout": lambda v, c: c.inputs[0],
    "Expand": lambda v, c: _expanded(v, c.inputs[0], v.listed(c.inputs[1], "shape")),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda v, c: c.inputs[0],
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda v, c: size_array(v.shape(c.inputs[0])[c.attrs.get("start", 0) : c.attrs.get("end")]),
    "Size": lambda v, c: size_array(sizes.product(v.shape(c.inputs[0]))),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
