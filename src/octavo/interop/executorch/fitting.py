"""Fits a graph to XNNPACK, which would compute something else without a word if given other casts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from octavo.formats import BFLOAT16, FLOAT16, SAME, UINT8_TOKEN, Format, Integer, Scaled
from octavo.graph.builder import Builder
from octavo.graph.casts import byte_scaling, stored_scaling, value_in
from octavo.graph.ir import Cast, Graph, Node, Trait
from octavo.graph.uncasting import stored_values
from octavo.interop.output_casts import is_integer_layer, with_output_casts
from octavo.interop.shared_fits import change_nodes, with_casts
from octavo.interop.target import Fitted, cannot_hold

GROUP_STEP = 32

_RECIPES = '"int8", "int8-static", "int4", "int8-float16" or "float16"'


def fits_int8(format: Format) -> bool:
    """Whether its elements can be written as int8 with no zero point."""
    return isinstance(format.grid, Integer) and format.grid.bits <= 8 and not format.has_zero_point


def scale_by_token(graph: Graph) -> Fitted | None:
    def change(_: Builder, node: Node) -> Node | None:
        cast = node.casts["input"] if node.op == "linear" and is_integer_layer(node) else None
        if cast is None or cast.scale or cast.format == UINT8_TOKEN:
            return None
        is_scaled_byte = isinstance(cast.format, Scaled) and cast.format.grid.bits == 8
        return with_casts(node, input=replace(cast, format=UINT8_TOKEN)) if is_scaled_byte else None

    return change_nodes(graph, change, "layer", "The input's dynamic scale becomes asymmetric and by token, in {}")


def refuse_other_casts(graph: Graph) -> None:
    for node in graph.nodes:
        for slot, cast in node.casts.items():
            is_by_token = (node.op, slot, cast.format) == ("linear", "input", UINT8_TOKEN)
            is_constant = value_in(node, slot) in graph.stored
            if not (is_by_token or is_constant or cast.format == FLOAT16 or byte_scaling(cast, graph.stored)):
                reason = f"its {slot} is {cast.format}, for which it has no kernel"
                raise cannot_hold("ExecuTorch", node, reason, _RECIPES)
        if is_integer_layer(node):
            format = node.casts["weight"].format if "weight" in node.casts else SAME
            is_dynamic, has_codes = not node.casts["input"].scale, format.scale_grid and node.weight in graph.codes
            in_groups = is_dynamic and format.grid.bits == 4 and (format.block or 0) % GROUP_STEP == 0
            if not (has_codes and fits_int8(format) and (format.block is None or in_groups)):
                reason = f"its weight is {format}, not int8 by channel or, for a dynamic input, int4 in groups of 32"
                raise cannot_hold("ExecuTorch", node, reason, _RECIPES)


def decode_lone_weights(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        reads_floats = node.has(Trait.GEMM) and not is_integer_layer(node)
        if not reads_floats or node.weight not in graph.codes or node.casts["weight"].format == FLOAT16:
            return None
        weight = builder.constant(stored_values(graph.stored, node, "weight"), f"{node.weight}:values")
        return with_casts(node.with_operands(weight=weight), weight=None)

    return change_nodes(graph, change, "layer", "A quantized weight with a float input is stored in float32, in {}")


def round_group_scales(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        cast = node.casts["weight"] if is_integer_layer(node) else None
        scaling = stored_scaling(cast, graph.stored, graph.stored[node.weight]) if cast and cast.format.block else None
        if cast is None or scaling is None or np.array_equal(rounded := BFLOAT16.round(scaling.scale), scaling.scale):
            return None
        format = Scaled(cast.format.grid, cast.format.block or GROUP_STEP)
        return with_casts(node, weight=Cast(format, builder.constant(rounded, f"{cast.scale}:rounded")))

    return change_nodes(graph, change, "layer", "The scales of 4-bit groups are rounded to bfloat16, in {}")


def add_output_casts(graph: Graph) -> Fitted | None:
    return with_output_casts(graph, "ExecuTorch", Trait.GEMM)
