"""Fits a graph to ONNX's number types, and to the kernels that ONNX Runtime has for them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from octavo.formats import SAME, UINT8_TOKEN, Format, Grid, Integer, Scaled
from octavo.graph.builder import Builder
from octavo.graph.casts import OUTPUT, byte_scaling, value_in
from octavo.graph.ir import Graph, Node, Trait
from octavo.interop.onnx.exporter.document import ELEMENT_TYPES, element_type, is_half
from octavo.interop.output_casts import bounded, with_output_casts
from octavo.interop.shared_fits import change_nodes, with_casts
from octavo.interop.target import Fitted, cannot_hold


def _can_say(format: Format, length: object) -> bool:
    if isinstance(format, Scaled):
        if format.by_sample:
            return False
        is_whole = format.static or format.block is None or (isinstance(length, int) and length % format.block == 0)
        dtype = element_type(format.grid)
        return dtype is not None and not is_half(dtype) and is_whole and format.scales == SAME
    return isinstance(format, Grid) and element_type(format) is not None


def refuse_other_formats(graph: Graph) -> None:
    """Raises if ONNX lacks an activation's format. Constants may have any, as only their rounded values matter."""
    for node in graph.nodes:
        for slot, cast in node.casts.items():
            value = value_in(node, slot)
            is_dropped = node.op == "attention" and slot != "output"
            if not value or value in graph.stored or is_dropped:
                continue
            if not _can_say(cast.format, graph.types[value].shape[-1]):
                types = ", ".join(name for name in ELEMENT_TYPES if "float" in name)
                reason = f"its {slot} is {cast.format}, and ONNX has only integers, {types}, with float32 scales"
                raise cannot_hold("ONNX", node, reason, '"int8", "int8-static", "int4" or "float16"')


def add_output_casts(graph: Graph) -> Fitted | None:
    """Casts each static convolution's output, without which ONNX Runtime runs it in float."""
    return with_output_casts(graph, "ONNX", Trait.WINDOWED)


def drop_implied_bounds(graph: Graph) -> Fitted | None:
    """Drops a Max or a Min that the output's cast implies. The runtime would fuse only a ReLU into a convolution."""
    ends = {one.last.name: one for one in (bounded(graph, node) for node in graph.nodes_of("conv")) if one.chain[1:]}

    def change(builder: Builder, node: Node) -> Node | None:
        cast = node.casts.get(OUTPUT) if node.name in ends and node.kind != "relu" else None
        scaling = cast and byte_scaling(cast, graph.stored)
        if not scaling:
            return None
        lowest, highest = (np.rint(bound / scaling[0]) + scaling[1] for bound in ends[node.name].bounds)
        if lowest > 0 or highest < 255:
            return None
        return with_casts(replace(builder.producers[ends[node.name].layer.name], name=node.name), output=cast)

    return change_nodes(graph, change, "layer", "Bounds that the output's cast has already are dropped, in {}")


def leave_rounding_to_4_bit_kernel(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        source, weight = (node.casts.get(slot) if node.op == "linear" else None for slot in ("input", "weight"))
        in_4_bit_blocks = weight and weight.format.grid == Integer(4) and weight.format.block
        if not (source and source.format == UINT8_TOKEN and in_4_bit_blocks):
            return None
        return with_casts(node, input=replace(source, format=SAME) if source.offset else None)

    description = "The input's cast is left to the runtime, whose 4-bit kernel rounds by itself, in {}"
    return change_nodes(graph, change, "layer", description)
