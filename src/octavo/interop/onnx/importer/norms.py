"""Norms over the last axes, and over an image's channels."""

from __future__ import annotations

import functools
from typing import Any

from octavo.graph.ops.record import broadcast_shapes, expect, expect_same, resized
from octavo.interop.onnx.importer.call import Call, Translator
from octavo.interop.onnx.importer.values import Values
from octavo.interop.pytorch.importer.aten import HANDLERS
from octavo.interop.pytorch.importer.aten.norms import moments, norm


def layer_norm(centre: bool, v: Values, c: Call) -> Any:
    """Layer norm, with its mean and inverse deviation if they are read, or without `centre`, RMS norm."""
    b, (x, gain) = v.builder, v.tensors(c.inputs, 2)
    shift = v.tensors(c.inputs, 3)[2] if centre else None
    axis, epsilon = v.axis(c.attrs.get("axis", -1), v.rank(x)), c.attrs.get("epsilon", 1e-5)
    shape = b.shape(x)[axis:]
    if all(part is None or b.shape(part) == shape for part in (gain, shift)):
        result = norm(b, x, shape, gain, shift, epsilon, centre)
    else:
        fits = broadcast_shapes(*(b.shape(part) for part in (x, gain, shift) if part)) == b.shape(x)
        expect(fits, "its scale or its bias is larger than its input")
        result = b.apply("mul", norm(b, x, shape, None, None, epsilon, centre), gain)
        result = b.apply("add", result, shift) if shift else result
    if not (centre and any(c.wanted[1:])):
        return result
    return [result, *moments(b, x, range(axis, v.rank(x)), epsilon)]


def _batch_norm(v: Values, c: Call) -> str:
    expect(not c.flag("training_mode") and len(c.wanted) == 1, "it is in training mode")
    x, gain, *others = map(v.tensor, c.inputs)
    return HANDLERS["batch_norm"](v.builder, None, x, gain, *others, False, 0, c.attrs.get("epsilon", 1e-5))


def _group_norm(v: Values, c: Call) -> str:
    x, gain, shift = v.tensors(c.inputs, 3)
    groups = c.attrs.get("num_groups", v.shape(x)[1])
    expect_same(v.shape(gain), v.shape(x)[1:2], "its scale is not by channel")
    return HANDLERS["group_norm"](v.builder, v.builder.types[x], x, groups, gain, shift, c.attrs.get("epsilon", 1e-5))


def _response_norm(v: Values, c: Call) -> str:
    """Local response norm, which divides by a power of the mean square of the channels nearby."""
    b, x, size = v.builder, v.tensor(c.inputs[0]), c.attrs["size"]
    before, after = (b.filled(0, "float32", resized(b.shape(x), 1, count)) for count in ((size - 1) // 2, size // 2))
    squares = b.emit("concat", before, b.apply("mul", x, x), after, axis=1)
    total = b.total(*(b.slice(squares, 1, start, b.shape(x)[1]) for start in range(size)))
    base = b.apply("add", b.apply("mul", total, c.attrs.get("alpha", 1e-4) / size), c.attrs.get("bias", 1))
    return b.apply("div", x, b.apply("pow", base, c.attrs.get("beta", 0.75)))


NORMS: dict[str, Translator] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LRN": _response_norm,
    "LayerNormalization": functools.partial(layer_norm, True),
    "RMSNormalization": functools.partial(layer_norm, False),
}
