"""The graph changes that several export targets need, and the means to write more."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from octavo.formats import SAME, Scaled
from octavo.graph.builder import Builder, rewrite
from octavo.graph.casts import OUTPUT
from octavo.graph.coarse import exact_form
from octavo.graph.ir import Cast, Graph, Node
from octavo.graph.rotation_parts import emit_rotation, spell_out_rotated_tables
from octavo.interop.target import Fitted, counted

# Given a node whose inputs are already rewritten: what takes its place, or None to keep it.
Change = Callable[[Builder, Node], Node | None]


def change_nodes(graph: Graph, change: Change, noun: str, description: str) -> Fitted | None:
    """Applies a change to each node, keeping its name. `description` has a {} for how many `noun`s changed."""
    changed = []

    def rule(builder: Builder, node: Node) -> str | None:
        new = change(builder, node)
        if new is None:
            return None
        changed.append(new)
        return builder.add(new, merge=False)

    fitted = rewrite(graph, rule)
    return Fitted(fitted, description.format(counted(len(changed), noun))) if changed else None


def with_casts(node: Node, **casts: Cast | None) -> Node:
    """A copy of the node with these casts. None empties a slot."""
    return replace(node, casts={slot: cast for slot, cast in {**node.casts, **casts}.items() if cast})


def static_cast(builder: Builder, stem: str, format: Scaled, lowest: float, highest: float) -> Cast:
    """A static cast for a range. Equal ones name the same constants, so that layers still share an input's codes."""
    scale, zero_point = format.scaling_for(*np.array([[min(lowest, 0)], [max(highest, 0)]], np.float32))
    named = None if zero_point is None else builder.shared_constant(zero_point, f"{stem}:zero_point")
    return Cast(format, builder.shared_constant(scale, f"{stem}:scale"), named)


def use_exact_functions(graph: Graph) -> Fitted | None:
    description = "A coarse GELU, SiLU or softmax is written as the exact function, in {}"
    return change_nodes(graph, lambda _, node: exact_form(node), "layer", description)


def drop_attention_casts(graph: Graph) -> Fitted | None:
    def change(_: Builder, node: Node) -> Node | None:
        inner = node.casts.keys() - {OUTPUT} if node.op == "attention" else ()
        return with_casts(node, **dict.fromkeys(inner)) if inner else None

    return change_nodes(graph, change, "layer", "Attention's casts are dropped, so it is in float, in {}")


def drop_dynamic_image_casts(graph: Graph) -> Fitted | None:
    """Leaves a convolution's input in float if it has a scale for each image, which no other runtime takes."""

    def change(_: Builder, node: Node) -> Node | None:
        cast = node.casts.get("input") if node.op == "conv" else None
        return with_casts(node, input=None) if cast and cast.format.scale_grid and not cast.scale else None

    description = (
        "A convolution's input stays float, as only calibration data gives it a scale that the target has, in {}"
    )
    return change_nodes(graph, change, "layer", description)


def spell_out_smoothing(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        cast = node.casts.get("input")
        if cast is None or cast.offset is None or cast.multiplier is None:
            return None
        builder.stand_for(f"{node.name}.smoothing", node.origin)
        smoothed = builder.apply("mul", builder.apply("sub", node.input, cast.offset), cast.multiplier)
        smoothed = emit_rotation(builder, smoothed) if cast.rotated else smoothed
        plain = None if cast.format == SAME else replace(cast, offset=None, multiplier=None, rotated=False)
        return with_casts(node.with_operands(input=smoothed), input=plain)

    description = "Smoothing is written as a subtraction and a multiplication, for {}"
    if rotated := sum(node.casts["input"].rotated for node in graph.nodes if "input" in node.casts):
        description += f", and rotation as a small product, for {rotated}"
    return change_nodes(graph, change, "layer", description)


def spell_out_table_rotation(graph: Graph) -> Fitted | None:
    count = sum(node.attrs["rotated"] for node in graph.nodes_of("embedding"))
    description = f"Rotation is written as a small product, after {counted(count, 'table')}"
    return Fitted(spell_out_rotated_tables(graph), description) if count else None
