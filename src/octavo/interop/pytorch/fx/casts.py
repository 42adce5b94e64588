"""What a cast is in FX: any smoothing and rotation, get_attr scale, get_attr zero point, quantize and dequantize."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from octavo.formats import SAME, Grid
from octavo.graph import hadamard
from octavo.graph.casts import block_axis, stored_scaling, value_in
from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.interop.pytorch.fx.table import Ref, Table


def emit_cast(table: Table, graph: Graph, node: Node, slot: str, x: Ref, path: str, shows_same: bool = True) -> Ref:
    """Casts the value in a node's slot. Its tensors are attributes under `path`, with dmx-compressor's names."""
    cast, axis = node.casts.get(slot, Cast(SAME)), block_axis(node, slot)
    value, stem = value_in(node, slot) or "", "weight_" if slot == "weight" else f"{slot}_cast."
    for field, function in (("offset", "torch.sub"), ("multiplier", "torch.mul")):
        if name := getattr(cast, field):
            x = table.call(
                function, x, table.attribute(path, stem + field, functools.partial(graph.constants.get, name))
            )
    if cast.rotated:
        runs = table.call("torch.unflatten", x, -1, (-1, hadamard.RUN))
        matrix = table.attribute(path, stem + "rotation", lambda: hadamard.MATRIX)
        x = table.call("torch.flatten", table.call("torch.matmul", runs, matrix), -2)
    if cast.format == SAME and not shows_same:
        return x
    scale, zero_point = (
        table.attribute(path, stem + field, functools.partial(_scaling, graph, cast, index, value, axis))
        for index, field in enumerate(("scale", "zero_point"))
    )
    in_columns = axis != -1 and not cast.scale and not isinstance(cast.format, Grid)
    options: dict[str, Any] = {"axis": axis} if in_columns else {}
    if cast.second_scale and not cast.scale:
        options["second_scale"] = graph.constants[cast.second_scale].item()
    quantized = table.call("octavo.quantize", x, scale, zero_point, str(cast.format), **options)
    return table.call("octavo.dequantize", quantized, scale, zero_point)


def _scaling(graph: Graph, cast: Cast, index: int, value: str, axis: int) -> Array:
    """The scale or the zero point. Blocks stay as one entry each only if they are equal and along the last axis."""
    part = (stored_scaling(cast, graph.stored, graph.stored.get(value)) or (None, None))[index]
    if part is None:
        return np.asarray(1 - index, np.float32)
    block, length = cast.format.block, graph.types[value].shape[axis]
    if block is not None and isinstance(length, int) and (length % block or axis != -1):
        part = part[..., np.arange(length) // block]
    return part if axis == -1 else np.swapaxes(np.atleast_2d(part), -1, -2)
