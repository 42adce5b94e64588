"""Convolutions, pools and recurrent layers in ONNX. The runtime cancels the transposes between them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from octavo.graph import sizes
from octavo.graph.ir import Type
from octavo.interop.onnx.exporter.document import Document
from octavo.interop.onnx.metadata import GATE_ORDERS


def _channels_first(d: Document, x: Any, axes: int) -> Any:
    return d.emit("Transpose", x, perm=[0, axes + 1, *range(1, axes + 1)])


def _sliding(d: Document, op: str, x: Any, others: list[Any], window: dict[str, Any], **attributes: Any) -> Any:
    axes = len(window["kernel"])
    attributes |= {"kernel_shape": list(window["kernel"]), "strides": list(window["stride"])}
    attributes |= {"pads": [*window["before"], *window["after"]], "dilations": list(window["dilation"])}
    result = d.emit(op, _channels_first(d, x, axes), *others, **attributes)
    return d.emit("Transpose", result, perm=[0, *range(2, axes + 2), 1])


def convolve(d: Document, x: Any, filters: Any, bias: Any, *, groups: int, **window: Any) -> Any:
    return _sliding(d, "Conv", x, [filters, *([] if bias is None else [bias])], window, group=groups)


def conv(d: Document, out: Type, x: Any, weight: Any, bias: Any, **attrs: Any) -> Any:
    filters = _channels_first(d, d.emit("Reshape", weight, [0, *attrs["kernel"], -1]), len(attrs["kernel"]))
    return convolve(d, x, filters, bias, **attrs)


def pool(d: Document, out: Type, x: Any, *, reduction: str, **window: Any) -> Any:
    before, after, kernel = window["before"], window["after"], window["kernel"]
    if any(max(pair) >= size for *pair, size in zip(before, after, kernel, strict=True)):  # more than a pool takes
        x = d.emit("Pad", x, [0, *before, 0, 0, *after, 0], -math.inf if reduction == "max" else 0.0)
        window |= dict.fromkeys(("before", "after"), (0,) * len(kernel))
    if reduction == "max":
        return _sliding(d, "MaxPool", x, [], window)
    return d.emit("Mul", _sliding(d, "AveragePool", x, [], window, count_include_pad=1), math.prod(kernel))


def recurrent(
    d: Document, out: Type, gates: Any, weight: Any, bias: Any, start: Any, *, cell: str, reverse: bool
) -> Any:
    """ONNX's recurrent layer. The input's weight was applied already, so here it only puts the gates in order."""
    width = sizes.evaluate(out.shape[-1], {})
    order = np.arange(len(GATE_ORDERS[cell]) * width).reshape(-1, width)[list(GATE_ORDERS[cell])].ravel()
    state_weight, shift = (
        d.emit("Unsqueeze", d.emit("Gather", part, order.tolist(), axis=0), [0]) for part in (weight, bias)
    )
    biases = d.emit("Concat", d.constant(np.zeros((1, len(order)), np.float32)), shift, axis=1)
    states = [d.emit("Slice", start, [at], [at + width], [1]) for at in ((0, width) if cell == "lstm" else (0,))]
    operands = [
        *(d.emit("Transpose", gates, perm=[1, 0, 2]), d.constant(np.eye(len(order), dtype=np.float32)[order][None])),
        *(state_weight, biases, None, *(d.emit("Unsqueeze", state, [0]) for state in states)),
    ]
    options: dict[str, Any] = {"lstm": {}, "gru": {"linear_before_reset": 1}}.get(cell, {"activations": [cell.title()]})
    options |= {"hidden_size": width, "direction": "reverse" if reverse else "forward"}
    hidden, *last = d.emit_several(
        cell.upper() if cell in ("lstm", "gru") else "RNN", operands, 1 + len(states), **options
    )
    steps = d.emit("Squeeze", hidden, [1])
    return d.emit("Transpose", d.emit("Concat", steps, last[1], axis=0) if last[1:] else steps, perm=[1, 0, 2])
