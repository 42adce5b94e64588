"""Convolutions, pools and recurrent layers, through the compositions that PyTorch's importer has."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.graph.ir import Type
from octavo.graph.ops.record import expect
from octavo.interop.onnx.importer.arithmetic import aten
from octavo.interop.onnx.importer.call import Call, Translator
from octavo.interop.onnx.importer.values import Values
from octavo.interop.onnx.metadata import GATE_ORDERS
from octavo.interop.pytorch.importer.aten import HANDLERS, recurrent, windows

_USUAL_ACTIVATIONS = {"lstm": ["sigmoid", "tanh", "tanh"], "gru": ["sigmoid", "tanh"]}


def _window(c: Call, kernel: Sequence[Any]) -> tuple[list[int], list[int], list[int], str]:
    """Strides, the padding before and then after, dilations, and how the padding is to be worked out instead."""
    axes, mode = len(kernel), c.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    expect(list(c.attrs.get("kernel_shape", kernel)) == list(kernel), "its kernel_shape is not its weight's")
    strides, dilations = (list(c.attrs.get(name) or [1] * axes) for name in ("strides", "dilations"))
    pads = list(c.attrs.get("pads") or [0] * 2 * axes)
    expect(len(pads) == 2 * len(strides) == 2 * len(dilations) == 2 * axes, "its window does not fit its axes")
    expect(mode == "NOTSET" or not any(pads), "it has both pads and auto_pad")
    return strides, pads, dilations, mode


def _halved(totals: Sequence[int], more_before: bool) -> list[int]:
    before = [(total + more_before) // 2 for total in totals]
    return before + [total - first for total, first in zip(totals, before, strict=True)]


def _sliding(v: Values, c: Call, kernel: Sequence[Any]) -> tuple[list[int], list[int], list[int]]:
    strides, pads, dilations, mode = _window(c, kernel)
    if not mode.startswith("SAME"):
        return strides, pads, dilations
    totals = []
    for size, length, step, gap in zip(v.shape(c.inputs[0])[2:], kernel, strides, dilations, strict=True):
        expect(step == 1 or isinstance(size, int), "its padding depends on the input's size")
        totals.append(max(0, gap * (length - 1) - ((size - 1) % step if isinstance(size, int) else 0)))
    return strides, _halved(totals, mode == "SAME_LOWER"), dilations


def convolution(v: Values, c: Call) -> str:
    x, weight, bias = v.tensors(c.inputs, 3)
    return windows.convolve(
        v.builder, None, x, weight, bias, *_sliding(v, c, v.shape(weight)[2:]), c.attrs.get("group", 1)
    )


def _conv_transpose(v: Values, c: Call) -> str:
    x, weight, bias = v.tensors(c.inputs, 3)
    kernel, lengths = v.shape(weight)[2:], v.shape(x)[2:]
    (strides, pads, dilations, mode), extra = _window(c, kernel), c.attrs.get("output_padding") or [0] * len(kernel)
    if "output_shape" in c.attrs or mode.startswith("SAME"):
        wanted = c.attrs.get("output_shape") or [size * step for size, step in zip(lengths, strides, strict=True)]
        along = zip(lengths, kernel, strides, dilations, extra, wanted[-len(kernel) :], strict=True)
        totals: list[Any] = [(n - 1) * step + more + gap * (k - 1) + 1 - goal for n, k, step, gap, more, goal in along]
        expect(all(isinstance(total, int) for total in totals), "its padding depends on the input's size")
        expect(min(totals) >= 0 or not mode.startswith("SAME"), "its strides are longer than its kernel")
        extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
        pads = _halved([max(total, 0) for total in totals], mode != "SAME_UPPER")
    return windows.convolve_transposed(
        v.builder, None, x, weight, bias, strides, pads, extra, c.attrs.get("group", 1), dilations
    )


def _max_pool(v: Values, c: Call) -> str:
    b, x, kernel = v.builder, v.tensor(c.inputs[0]), c.attrs["kernel_shape"]
    settings = kernel, *_sliding(v, c, kernel), c.flag("ceil_mode")
    return b.convert(HANDLERS[f"max_pool{len(kernel)}d"](b, None, b.convert(x, "float32"), *settings), b.dtype(x))


def _summing_pool(v: Values, c: Call, x: str, counts_padding: bool, divisor: int | None) -> str:
    kernel = c.attrs["kernel_shape"]
    strides, pads, dilations = _sliding(v, c, kernel)
    expect(set(dilations) == {1}, f"Octavo does not support its attribute dilations={dilations}")
    settings = kernel, strides, pads, c.flag("ceil_mode"), counts_padding, divisor
    return HANDLERS[f"avg_pool{len(kernel)}d"](v.builder, None, x, *settings)


def _power_pool(v: Values, c: Call) -> str:
    power = c.attrs.get("p", 2)
    powers = aten("pow", v, aten("abs", v, c.inputs[0]), power)
    return aten("pow", v, _summing_pool(v, c, powers, False, 1), 1 / power)


def global_pool(reduction: str, v: Values, c: Call) -> str:
    shape = v.shape(c.inputs[0])
    out = Type("float32", (*shape[:2], *[1] * len(shape[2:])))
    expect(3 <= len(shape) <= 5, f"its input has {len(shape)} axes")
    return windows.adaptive_pool(len(shape) - 2, reduction, v.builder, out, v.tensor(c.inputs[0]))


def _recurrent(cell: str, v: Values, c: Call) -> list[str]:
    b, attrs, direction = v.builder, c.attrs, c.choice("direction", "forward", "reverse", "bidirectional")
    reverses = {"forward": [False], "reverse": [True]}.get(direction, [False, True])
    activations = [name.lower() for name in attrs.get("activations") or ()]
    cell = cell or (activations[0] if activations else "tanh")
    is_usual = cell in GATE_ORDERS and activations in ([], _USUAL_ACTIVATIONS.get(cell, [cell]) * len(reverses))
    expect(is_usual, f"Octavo does not support its attribute activations={activations}")
    expect(
        cell != "gru" or c.flag("linear_before_reset"), "Octavo does not support its attribute linear_before_reset=0"
    )
    batch_axis = 0 if c.flag("layout") else 1
    x = b.swap_axes(v.tensor(c.inputs[0]), 0, batch_axis)
    weights, state_weights = (v.constant(c.inputs[place], "weight") for place in (1, 2))
    biases = None if c.optional(3) is None else v.constant(c.inputs[3], "bias")
    batch, width, found = b.shape(x)[0], c.choice("hidden_size", state_weights.shape[-1]), []
    order = np.arange(state_weights.shape[1]).reshape(-1, width)[np.argsort(GATE_ORDERS[cell])].ravel()
    for place, reverse in enumerate(reverses):
        arrays = [weights[place], state_weights[place], *([] if biases is None else np.split(biases[place], 2))]
        parameters = [*(b.constant(array[order].astype(np.float32)) for array in arrays), None, None, None][:5]
        starts = [
            b.filled(0, "float32", (batch, width))
            if c.optional(index) is None
            else b.reshape(b.slice(v.tensor(c.inputs[index]), 1 - batch_axis, place, 1), (batch, width))
            for index in ((5, 6) if cell == "lstm" else (5,))
        ]
        hidden, *last = recurrent.run_direction(b, cell, x, parameters, starts, reverse)
        found.append([b.swap_axes(hidden, 0, 1), *last])
    hidden, *last = (
        b.emit("concat", *(b.reshape(x, (1, *b.shape(x))) for x in parts), axis=0) for parts in zip(*found, strict=True)
    )
    if batch_axis:
        return [b.swap_axes(hidden, 0, 1), *last]
    return [b.transpose(hidden, (2, 1, 0, 3)), *(b.swap_axes(state, 0, 1) for state in last)]


LAYERS: dict[str, Translator] = {
    "AveragePool": lambda v, c: _summing_pool(v, c, v.tensor(c.inputs[0]), c.flag("count_include_pad"), None),
    "Conv": convolution,
    "ConvTranspose": _conv_transpose,
    "GRU": functools.partial(_recurrent, "gru"),
    "GlobalAveragePool": functools.partial(global_pool, "sum"),
    "GlobalMaxPool": functools.partial(global_pool, "max"),
    "LSTM": functools.partial(_recurrent, "lstm"),
    "LpPool": _power_pool,
    "MaxPool": _max_pool,
    "RNN": functools.partial(_recurrent, ""),
}
