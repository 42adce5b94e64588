"""Convolutions, pools, recurrent layers and attention, through the compositions that PyTorch's importer has."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from octavo.graph import sizes
from octavo.graph.ir import Type
from octavo.graph.ops.record import expect
from octavo.interop.onnx.importer.values import Call, Translator, Values
from octavo.interop.onnx.metadata import GATE_ORDERS
from octavo.interop.pytorch.importer.aten import HANDLERS, recurrent, windows

_USUAL_ACTIVATIONS = {"lstm": ["sigmoid", "tanh", "tanh"], "gru": ["sigmoid", "tanh"]}


def _sliding(v: Values, c: Call, kernel: Any) -> tuple[list[int], list[int], list[int]]:
    """Strides, the padding before and then after, and dilations."""
    axes, mode = len(kernel), c.attrs.get("auto_pad", "NOTSET")
    strides, dilations = (list(c.attrs.get(name) or [1] * axes) for name in ("strides", "dilations"))
    if not mode.startswith("SAME"):
        return strides, list(c.attrs.get("pads") or [0] * 2 * axes), dilations
    totals = []
    for size, length, step, gap in zip(v.shape(c.inputs[0])[2:], kernel, strides, dilations, strict=True):
        expect(step == 1 or isinstance(size, int), "its padding depends on the input's size")
        totals.append(max(0, gap * (length - 1) - ((size - 1) % step if isinstance(size, int) else 0)))
    before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
    return strides, before + [total - first for total, first in zip(totals, before, strict=True)], dilations


def _conv(v: Values, c: Call) -> str:
    x, weight, bias = v.operands(c, 3)
    return windows.convolve(
        v.builder, None, x, weight, bias, *_sliding(v, c, v.shape(weight)[2:]), c.attrs.get("group", 1)
    )


def _conv_transpose(v: Values, c: Call) -> str:
    expect("output_shape" not in c.attrs and "SAME" not in c.attrs.get("auto_pad", ""), "it works out its own padding")
    x, weight, bias = v.operands(c, 3)
    (strides, pads, dilations), extra = _sliding(v, c, v.shape(weight)[2:]), c.attrs.get("output_padding") or 0
    return windows.convolve_transposed(
        v.builder, None, x, weight, bias, strides, pads, extra, c.attrs.get("group", 1), dilations
    )


def _pool(kind: str, v: Values, c: Call) -> str:
    kernel, ceil_mode = c.attrs["kernel_shape"], bool(c.attrs.get("ceil_mode"))
    strides, pads, dilations = _sliding(v, c, kernel)
    expect(kind == "max" or set(dilations) == {1}, "it is dilated")
    rest = (dilations, ceil_mode) if kind == "max" else (ceil_mode, bool(c.attrs.get("count_include_pad")))
    return HANDLERS[f"{kind}_pool{len(kernel)}d"](v.builder, None, v.tensor(c.inputs[0]), kernel, strides, pads, *rest)


def _global_pool(kind: str, v: Values, c: Call) -> str:
    shape = v.shape(c.inputs[0])
    out = Type("float32", (*shape[:2], *[1] * len(shape[2:])))
    return HANDLERS[f"adaptive_{kind}_pool{len(shape) - 2}d"](v.builder, out, v.tensor(c.inputs[0]))


def _recurrent(cell: str, v: Values, c: Call) -> list[str]:
    b, attrs, direction = v.builder, c.attrs, c.attrs.get("direction", "forward")
    reverses = {"forward": [False], "reverse": [True]}.get(direction, [False, True])
    activations = [name.lower() for name in attrs.get("activations") or ()]
    cell = cell or (activations[0] if activations else "tanh")
    is_usual = cell in GATE_ORDERS and activations in ([], _USUAL_ACTIVATIONS.get(cell, [cell]) * len(reverses))
    is_usual = is_usual and not (attrs.get("clip") or attrs.get("input_forget") or attrs.get("layout"))
    expect(is_usual and (cell != "gru" or attrs.get("linear_before_reset")), "its cell is not one that PyTorch has")
    expect(c.optional(4) is None and c.optional(7) is None, "it has sequence lengths or peepholes")
    x = b.swap_axes(v.tensor(c.inputs[0]), 0, 1)
    weights, state_weights, biases = map(v.known, map(c.optional, (1, 2, 3)))
    expect(weights is not None and state_weights is not None, "its weights are not constants")
    assert weights is not None and state_weights is not None
    batch, width, found = b.shape(x)[0], state_weights.shape[-1], []
    order = np.arange(state_weights.shape[1]).reshape(-1, width)[np.argsort(GATE_ORDERS[cell])].ravel()
    for place, reverse in enumerate(reverses):
        arrays = [weights[place], state_weights[place], *([] if biases is None else np.split(biases[place], 2))]
        parameters = [*(b.constant(array[order].astype(np.float32)) for array in arrays), None, None, None][:5]
        starts = [
            b.broadcast(b.scalar(0, "float32"), (batch, width))
            if c.optional(index) is None
            else b.reshape(b.slice(v.tensor(c.inputs[index]), 0, place, 1), (batch, width))
            for index in ((5, 6) if cell == "lstm" else (5,))
        ]
        hidden, *last = recurrent.run_direction(b, cell, x, parameters, starts, reverse)
        found.append([b.swap_axes(hidden, 0, 1), *last])
    hidden, *last = (
        b.emit("concat", *(b.reshape(x, (1, *b.shape(x))) for x in parts), axis=0) for parts in zip(*found, strict=True)
    )
    return [b.swap_axes(hidden, 0, 1), *last]


def _attention(v: Values, c: Call) -> str:
    b, (*operands, mask) = v.builder, v.operands(c, 4)
    expect(not any(x is not None for x in c.inputs[4:]) and not c.attrs.get("softcap"), "it has a cache or a soft cap")
    is_flat = v.rank(operands[0]) == 3
    if is_flat:
        counts = c.attrs["q_num_heads"], *[c.attrs["kv_num_heads"]] * 2
        operands = [
            b.swap_axes(b.reshape(x, (*b.shape(x)[:2], heads, sizes.divide_exactly(b.shape(x)[2], heads))), 1, 2)
            for x, heads in zip(operands, counts, strict=True)
        ]
    mask = b.apply("where", mask, 0.0, -math.inf) if mask and b.dtype(mask) == "bool" else mask
    query, key, value = operands
    scale = c.attrs.get("scale") or sizes.evaluate(b.shape(query)[-1], {}) ** -0.5
    mixed = b.attend(query, key, value, mask, scale, bool(c.attrs.get("is_causal")))
    batch, heads, tokens, depth = b.shape(mixed)
    return b.reshape(b.swap_axes(mixed, 1, 2), (batch, tokens, heads * depth)) if is_flat else mixed


def _resize(v: Values, c: Call) -> str:
    x, attrs, mode = v.tensor(c.inputs[0]), c.attrs, c.attrs.get("mode", "nearest")
    factors, given = ([] if c.optional(place) is None else v.listed(c.inputs[place], "sizes") for place in (2, 3))
    shape = tuple(given or map(_scaled, v.shape(x), factors))
    placing = attrs.get("coordinate_transformation_mode", "half_pixel")
    if mode == "nearest":
        is_pytorchs = (placing, attrs.get("nearest_mode")) == ("asymmetric", "floor")
    else:
        is_centred = placing == "half_pixel" or (placing == "pytorch_half_pixel" and 1 not in shape[2:])
        is_pytorchs = (is_centred or placing == "align_corners") and attrs.get("cubic_coeff_a", -0.75) == -0.75
    is_plain = not any(map(attrs.get, ("antialias", "axes", "exclude_outside"))) and shape[:2] == v.shape(x)[:2]
    expect(is_pytorchs and is_plain, "it is not one of the ways that PyTorch interpolates")
    name = {"nearest": "upsample_nearest2d", "linear": "upsample_bilinear2d", "cubic": "upsample_bicubic2d"}[mode]
    corners = [] if mode == "nearest" else [placing == "align_corners"]
    return HANDLERS[name](v.builder, Type("float32", shape), x, None, *corners, factors[2:])


def _scaled(size: sizes.Size, factor: float) -> sizes.Size:
    numerator, denominator = factor.as_integer_ratio()
    return sizes.apply("floordiv", size * numerator, denominator)


def _depth_to_space(v: Values, c: Call) -> str:
    b, step, (batch, channels, height, width) = v.builder, c.attrs["blocksize"], v.shape(c.inputs[0])
    left, is_last = sizes.divide_exactly(channels, step * step), c.attrs.get("mode", "DCR") == "DCR"
    split = (step, step, left) if is_last else (left, step, step)
    x = b.reshape(v.tensor(c.inputs[0]), (batch, *split, height, width))
    x = b.transpose(x, (0, 3, 4, 1, 5, 2) if is_last else (0, 1, 4, 2, 5, 3))
    return b.reshape(x, (batch, left, height * step, width * step))


def _group_norm(v: Values, c: Call) -> str:
    x, gain, shift = v.operands(c, 3)
    groups = c.attrs.get("num_groups") or v.shape(x)[1]
    expect(v.shape(gain) == v.shape(x)[1:2], "its scale is not by channel")
    return HANDLERS["group_norm"](v.builder, v.builder.types[x], x, groups, gain, shift, c.attrs.get("epsilon", 1e-5))


LAYERS: dict[str, Translator] = {
    "Attention": _attention,
    "AveragePool": functools.partial(_pool, "avg"),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_to_space,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "Resize": _resize,
    "GRU": functools.partial(_recurrent, "gru"),
    "GlobalAveragePool": functools.partial(_global_pool, "avg"),
    "GlobalMaxPool": functools.partial(_global_pool, "max"),
    "LSTM": functools.partial(_recurrent, "lstm"),
    "MaxPool": functools.partial(_pool, "max"),
    "RNN": functools.partial(_recurrent, ""),
}
