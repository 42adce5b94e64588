"""Fits a graph to XNNPACK, which would compute something else without a word if given other casts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from octavo.exporters.shared_fits import change_nodes, static_cast, with_casts
from octavo.exporters.target import Fitted, cannot_hold
from octavo.formats import BFLOAT16, FLOAT16, SAME, UINT8_STATIC, UINT8_TOKEN, Integer, Scaled
from octavo.graph.builder import Builder
from octavo.graph.casts import OUTPUT, byte_scaling, stored_scaling, value_in
from octavo.graph.ir import Cast, Graph, Node
from octavo.graph.patterns import number_in
from octavo.graph.uncasting import stored_values

GROUP_STEP = 32

_RECIPES = '"int8", "int8-static", "int4", "int8-float16" or "float16"'


def is_integer_layer(node: Node) -> bool:
    return node.op == "linear" and "input" in node.casts and isinstance(node.casts["input"].format.grid, Integer)


def bounded(graph: Graph, layer: Node) -> list[Node]:
    """The layer, and the ReLU or the two halves of a hardtanh after it, which XNNPACK makes bounds on its output."""
    chain = [layer]
    for kinds in (("relu", "maximum"), ("minimum",)):
        user = None if OUTPUT in chain[-1].casts else graph.sole_user(chain[-1].name)
        if user and user.kind in kinds and all(number_in(graph, name) is not None for name in user.operands[1:]):
            chain.append(user)
    return chain


def scale_by_token(graph: Graph) -> Fitted | None:
    def change(_: Builder, node: Node) -> Node | None:
        cast = node.casts["input"] if is_integer_layer(node) else None
        if (
            cast is None
            or cast.scale
            or cast.format == UINT8_TOKEN
            or cast.format.grid.bits != 8
            or not isinstance(cast.format, Scaled)
        ):
            return None
        return with_casts(node, input=replace(cast, format=UINT8_TOKEN))

    return change_nodes(graph, change, "layer", "The input's dynamic scale becomes asymmetric and by token, in {}")


def refuse_other_casts(graph: Graph) -> None:
    for node in graph.nodes:
        for slot, cast in node.casts.items():
            is_by_token = (node.op, slot, cast.format) == ("linear", "input", UINT8_TOKEN)
            if not (
                is_by_token
                or value_in(node, slot) in graph.stored
                or cast.format == FLOAT16
                or byte_scaling(cast, graph.stored)
            ):
                raise cannot_hold(
                    "ExecuTorch", node, f"its {slot} is {cast.format}, for which it has no kernel", _RECIPES
                )
        if is_integer_layer(node):
            format = node.casts["weight"].format if "weight" in node.casts else SAME
            is_dynamic, is_signed = (
                not node.casts["input"].scale,
                isinstance(format.grid, Integer) and not format.has_zero_point,
            )
            in_groups = is_dynamic and format.grid.bits == 4 and (format.block or 0) % GROUP_STEP == 0
            if not (
                is_signed
                and format.scale_grid
                and node.operands[1] in graph.codes
                and format.grid.bits <= 8
                and (format.block is None or in_groups)
            ):
                reason = f"its weight is {format}, not int8 by channel or, for a dynamic input, int4 in groups of 32"
                raise cannot_hold("ExecuTorch", node, reason, _RECIPES)


def decode_lone_weights(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        if (
            node.op != "linear"
            or is_integer_layer(node)
            or node.operands[1] not in graph.codes
            or node.casts["weight"].format == FLOAT16
        ):
            return None
        weight = builder.constant(stored_values(graph.stored, node, 1), f"{node.operands[1]}:values")
        return with_casts(replace(node, inputs=(node.inputs[0], weight, node.inputs[2])), weight=None)

    return change_nodes(graph, change, "layer", "A quantized weight with a float input is stored in float32, in {}")


def round_group_scales(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        cast = node.casts["weight"] if is_integer_layer(node) else None
        scaling = stored_scaling(cast, graph.stored) if cast and cast.format.block else None
        if cast is None or scaling is None or np.array_equal(rounded := BFLOAT16.round(scaling.scale), scaling.scale):
            return None
        format = Scaled(cast.format.grid, cast.format.block or GROUP_STEP)
        return with_casts(node, weight=Cast(format, builder.constant(rounded, f"{cast.scale}:rounded")))

    return change_nodes(graph, change, "layer", "The scales of 4-bit groups are rounded to bfloat16, in {}")


def add_output_casts(graph: Graph) -> Fitted | None:
    """XNNPACK's static product gives 8-bit codes. A channel that reaches far is scaled down, and back up after it."""
    chains = [bounded(graph, node) for node in graph.nodes if is_integer_layer(node) and node.casts["input"].scale]
    needing = {chain[-1].name: chain for chain in chains if not _has_static_output(graph, chain[-1])}

    def change(builder: Builder, node: Node) -> Node | None:
        if node.name not in needing:
            return None
        chain = needing[node.name]
        readers = {user.casts.get("input") for user in graph.users[node.name]}
        shared = readers.pop() if len(readers) == 1 and node.name not in graph.results else None
        if shared and shared.is_pointwise and byte_scaling(shared, graph.stored):
            return with_casts(node, output=shared)
        if chain[0].name not in graph.ranges:
            raise cannot_hold("ExecuTorch", chain[0], "the file has no range for its output", '"int8-static" or "int8"')
        lowest, highest = graph.ranges[chain[0].name]
        for bound in chain[1:]:
            number = 0.0 if bound.kind == "relu" else number_in(graph, bound.operands[1]) or 0.0
            lowest, highest = (
                (lowest, min(highest, number)) if bound.kind == "minimum" else (max(lowest, number), highest)
            )
        if (
            len(chain) == 1
            and (peaks := graph.peaks.get(node.name))
            and max(-lowest, highest) > 2 * min(peaks.values())
        ):
            return _with_even_channels(builder, node, {int(key): peak for key, peak in peaks.items()}, lowest, highest)
        return with_casts(node, output=static_cast(builder, node.name, UINT8_STATIC, lowest, highest))

    return change_nodes(graph, change, "layer", "The output gets an 8-bit cast from its stored range, in {}")


def _has_static_output(graph: Graph, node: Node) -> bool:
    return OUTPUT in node.casts and byte_scaling(node.casts[OUTPUT], graph.stored) is not None


def _with_even_channels(builder: Builder, layer: Node, peaks: dict[int, float], lowest: float, highest: float) -> Node:
    name, cast, reach = layer.operands[1], layer.casts["weight"], min(peaks.values())
    scaling, gains = stored_scaling(cast, builder.stored), np.ones(builder.codes[name].shape[0], np.float32)
    assert scaling is not None
    gains[list(peaks)] = np.array(list(peaks.values())) / reach
    bias = layer.inputs[2] and builder.constant(stored_values(builder.stored, layer, 2) / gains, f"{name}:bias")
    scale = builder.constant(scaling.scale.reshape(-1, 1) / gains[:, None], f"{name}:scale")
    even = with_casts(
        replace(layer, name=builder.fresh_name(f"{layer.name}.even"), inputs=(*layer.inputs[:2], bias)),
        weight=Cast(Scaled(cast.format.grid, "channel"), scale),
        bias=None,
        output=static_cast(builder, layer.name, UINT8_STATIC, max(lowest, -reach), min(highest, reach)),
    )
    operands = builder.add(even), builder.constant(gains, f"{name}:gains")
    return Node(layer.name, "elementwise", operands, {"function": "mul"}, {}, layer.origin)
