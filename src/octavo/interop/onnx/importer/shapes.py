"""The operators that make and move elements. On known arrays they run at once, which is how shapes are worked out."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from octavo.graph import sizes
from octavo.graph.ops.record import broadcast_shapes, expect
from octavo.graph.sizes import Size
from octavo.interop.onnx.importer.call import Call, Translator, Typed
from octavo.interop.onnx.importer.values import Values, dtype_for, holds_sizes, is_known, size_array
from octavo.interop.pytorch.importer.aten import HANDLERS

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_MOST_KNOWN = 1024  # elements of a filled tensor that may still be part of a shape


def axes_of(v: Values, c: Call, index: int = 1) -> list[int] | None:
    """An operator's axes, which moved from an attribute to an input between opsets."""
    return c.attrs.get("axes") if c.optional(index) is None else v.listed(c.inputs[index], "axes")


def reshaped(v: Values, x: Any, shape: Sequence[Size]) -> Any:
    is_fixed = is_known(x) and not sizes.symbols_in(tuple(shape))
    return x.reshape(shape) if is_fixed else v.builder.reshape(v.tensor(x), shape)


def _reshape(v: Values, c: Call) -> Any:
    before, keeps_zero = v.shape(c.inputs[0]), c.flag("allowzero")
    shape = [
        before[axis] if size == 0 and not keeps_zero else size
        for axis, size in enumerate(v.listed(c.inputs[1], "shape"))
    ]
    if -1 in shape:
        # Equal sizes cancel first, since a sum such as `patches + 1` cannot be divided out of a product.
        had, given = Counter(before), Counter(shape)
        above, below = (sizes.product(part.elements()) for part in (had - given, given - had))
        shape[shape.index(-1)] = sizes.divide_exactly(above, -below)
    return reshaped(v, c.inputs[0], shape)


def _flatten(v: Values, c: Call) -> Any:
    shape, axis = v.shape(c.inputs[0]), c.attrs.get("axis", 1)
    expect(abs(axis) <= len(shape), f"its axis {axis} is not one of {len(shape)}")
    return reshaped(v, c.inputs[0], (sizes.product(shape[:axis]), sizes.product(shape[axis:])))


def _squeeze(v: Values, c: Call) -> Any:
    shape, axes = v.shape(c.inputs[0]), axes_of(v, c)
    gone = {v.axis(axis, len(shape)) for axis in axes or ()} or {axis for axis, size in enumerate(shape) if size == 1}
    return reshaped(v, c.inputs[0], [size for axis, size in enumerate(shape) if axis not in gone])


def _unsqueeze(v: Values, c: Call) -> Any:
    shape, axes = list(v.shape(c.inputs[0])), axes_of(v, c) or []
    for axis in sorted([v.axis(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return reshaped(v, c.inputs[0], shape)


def _transpose(v: Values, c: Call) -> Any:
    order = c.attrs.get("perm") or range(v.rank(c.inputs[0]))[::-1]
    return c.inputs[0].transpose(order) if is_known(c.inputs[0]) else v.builder.transpose(v.tensor(c.inputs[0]), order)


def _expanded(v: Values, x: Any, shape: Sequence[Size]) -> Any:
    whole = broadcast_shapes(v.shape(x), tuple(shape))
    is_small = is_known(x) and not sizes.symbols_in(whole) and sizes.evaluate(sizes.product(whole), {}) <= _MOST_KNOWN
    return np.broadcast_to(x, whole) if is_small else v.builder.broadcast(v.tensor(x), whole)  # type: ignore[arg-type]


def _constant_of_shape(v: Values, c: Call) -> Typed:
    value = c.attrs.get("value", np.zeros(1, np.float32)).reshape(())
    return Typed(_expanded(v, value, v.listed(c.inputs[0], "shape")), ir.DataType.from_numpy(value.dtype))


def concatenated(v: Values, parts: Sequence[Any], axis: int) -> Any:
    axis = v.axis(axis, v.rank(parts[0]))
    parts = [part for part in parts if v.shape(part)[axis] != 0] or parts[:1]  # such as an empty cache
    if any(map(holds_sizes, parts)):
        parts = [part if (known := v.known(part)) is None else known for part in parts]
    if all(map(is_known, parts)):
        v.spend(sum(part.size for part in parts))
        return np.concatenate(parts, axis)
    return parts[0] if len(parts) == 1 else v.builder.emit("concat", *map(v.tensor, parts), axis=axis)


def _split(v: Values, c: Call) -> list[Any]:
    x, count = c.inputs[0], c.choice("num_outputs", len(c.wanted))
    axis = v.axis(c.attrs.get("axis", 0), v.rank(x))
    lengths = c.attrs.get("split") or (c.optional(1) is not None and v.listed(c.inputs[1], "split"))
    size = v.shape(x)[axis]
    if not lengths:
        step = sizes.apply("floordiv", size + count - 1, count)
        lengths = [*[step] * (count - 1), size - step * (count - 1)]
    if is_known(x) and not sizes.symbols_in(tuple(lengths)):
        expect(sum(lengths) == size, f"its parts do not add up to {size}")
        return np.split(x, np.cumsum(lengths)[:-1], axis)
    return [v.builder.slice(v.tensor(x), axis, sum(lengths[:place]), length) for place, length in enumerate(lengths)]


def _range(v: Values, c: Call) -> str:
    b, (start, end, step) = v.builder, (v.number(part, "bound") for part in c.inputs)
    c.choice("stash_type", ir.DataType.FLOAT)
    if isinstance(start, float):
        count = max(math.ceil((end - start) / step), 0)
        v.spend(count)
        return b.constant(np.float32(start) + np.float32(step) * np.arange(count, dtype=np.float32))
    expect(isinstance(step, int) and step, "its step is zero, or depends on the input's size")
    length = sizes.apply("floordiv", (end - start) * (1 if step > 0 else -1) + abs(step) - 1, abs(step))
    return b.range(max(length, 0) if isinstance(length, int) else length, start, step)


def _pad(v: Values, c: Call) -> str:
    x, amounts, mode = v.tensor(c.inputs[0]), v.listed(c.inputs[1], "pads"), _PAD_MODES[c.choice("mode", *_PAD_MODES)]
    axes = [v.axis(axis, v.rank(x)) for axis in axes_of(v, c, 3) or range(v.rank(x))]
    expect(len(amounts) == 2 * len(axes), "its pads are not two for each axis")
    by_axis = {axis: (amounts[place], amounts[place + len(axes)]) for place, axis in enumerate(axes)}
    room = [v.shape(x)[axis] - amount for axis, pair in by_axis.items() for amount in pair if amount != 0]
    expect(mode != "reflect" or all(n > 0 for n in room if isinstance(n, int)), "it reflects more than a whole axis")
    pads = [amount for axis in reversed(range(v.rank(x))) for amount in by_axis.get(axis, (0, 0))]
    fill = 0 if c.optional(2) is None else v.number(c.inputs[2], "value")
    return HANDLERS["pad"](v.builder, v.builder.types[x], x, pads, mode, fill)


def _trilu(v: Values, c: Call) -> str:
    x, diagonal = v.tensor(c.inputs[0]), 0 if c.optional(1) is None else v.number(c.inputs[1], "diagonal")
    return HANDLERS["triu" if c.flag("upper", True) else "tril"](v.builder, v.builder.types[x], x, diagonal)


def _eye_like(v: Values, c: Call) -> Typed:
    b, (rows, columns) = v.builder, v.shape(c.inputs[0])
    element_type = ir.DataType(c.attrs.get("dtype", c.element_type(0)))
    is_diagonal = b.apply("equal", b.reshape(b.range(rows, c.attrs.get("k", 0)), (rows, 1)), b.range(columns))
    return Typed(b.convert(is_diagonal, dtype_for(element_type)), element_type)


def _tile(v: Values, c: Call) -> str:
    x, repeats = v.tensor(c.inputs[0]), v.listed(c.inputs[1], "repeats")
    expect(len(repeats) == v.rank(x), "its repeats are not one for each axis")
    return HANDLERS["repeat"](v.builder, v.builder.types[x], x, repeats)


def _dropout(v: Values, c: Call) -> Any:
    ratio, is_training = c.attrs.get("ratio", c.optional(1)), c.optional(2)
    if is_training is not None and v.number(is_training, "training_mode"):
        expect(ratio is not None and v.number(ratio, "ratio") == 0, "it is in training mode, which is random")
    if not any(c.wanted[1:]):
        return c.inputs[0]
    expect(c.opset >= 12, "its mask has no defined value before opset 12")
    return [c.inputs[0], _expanded(v, np.asarray(True), v.shape(c.inputs[0]))]


def _depth_to_space(v: Values, c: Call) -> str:
    b, step, (batch, channels, height, width) = v.builder, c.attrs["blocksize"], v.shape(c.inputs[0])
    left, is_last = sizes.divide_exactly(channels, step * step), c.choice("mode", "DCR", "CRD") == "DCR"
    split = (step, step, left) if is_last else (left, step, step)
    x = b.reshape(v.tensor(c.inputs[0]), (batch, *split, height, width))
    x = b.transpose(x, (0, 3, 4, 1, 5, 2) if is_last else (0, 1, 4, 2, 5, 3))
    return b.reshape(x, (batch, left, height * step, width * step))


def _space_to_depth(v: Values, c: Call) -> str:
    b, step, (batch, channels, *sides) = v.builder, c.attrs["blocksize"], v.shape(c.inputs[0])
    height, width = (sizes.divide_exactly(side, step) for side in sides)
    x = b.reshape(v.tensor(c.inputs[0]), (batch, channels, height, step, width, step))
    x = b.transpose(x, (0, 3, 5, 1, 2, 4) if c.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4))
    return b.reshape(x, (batch, channels * step * step, height, width))


MOVEMENT: dict[str, Translator] = {
    "Concat": lambda v, c: concatenated(v, list(c.inputs), c.attrs["axis"]),
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Dropout": _dropout,
    "Expand": lambda v, c: _expanded(v, c.inputs[0], v.listed(c.inputs[1], "shape")),
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Identity": lambda v, c: c.typed(0),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda v, c: size_array(v.shape(c.inputs[0])[c.attrs.get("start", 0) : c.attrs.get("end")]),
    "Size": lambda v, c: size_array(sizes.product(v.shape(c.inputs[0]))),
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
