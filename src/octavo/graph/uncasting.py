"""Takes a graph's casts off again."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from octavo.graph.builder import Builder, rewrite
from octavo.graph.casts import apply_cast, block_axis, slot_at, slots_of
from octavo.graph.hadamard import rotate
from octavo.graph.ir import Array, Graph, Node, Stored, Trait, op_of


def stored_values(stored: Stored, node: Node, operand: str | int) -> Array:
    """A constant operand, by its name or its index, as the node reads it: through its cast if it has one."""
    index = op_of(node).places[operand] if isinstance(operand, str) else operand
    slot, values = slot_at(node, index) or "", stored[node.inputs[index] or ""]
    if slot in node.casts:
        return apply_cast(values, node.casts[slot], stored, block_axis(node, slot))
    return np.asarray(values)


def bias_of(stored: Stored, layer: Node) -> Array:
    """The bias of a linear layer or a convolution, or zeros if it has none."""
    return stored_values(stored, layer, "bias") if layer.bias else np.zeros(stored[layer.weight].shape[0], np.float32)


def plain_weight(stored: Stored, layer: Node) -> Array:
    """A layer's or a table's float weight, with any smoothing and rotation undone."""
    weight, cast = stored_values(stored, layer, "weight"), layer.casts.get("input")
    if layer.op == "embedding":
        rotated, gain = layer.attrs["rotated"], layer.optional("gain")
    else:
        rotated, gain = (cast.rotated, cast.multiplier) if cast else (False, None)
    return weight if gain is None else (rotate(weight) if rotated else weight) * stored[gain]


def unsmoothed(stored: Stored, layer: Node) -> tuple[Array, Array]:
    """The float weight and bias with which a linear layer gives the same from an input that is not smoothed."""
    weight, bias = plain_weight(stored, layer), bias_of(stored, layer)
    cast = layer.casts.get("input")
    if cast is None or cast.offset is None:
        return weight, bias
    shift = np.einsum("ij,j->i", weight, np.asarray(stored[cast.offset]), dtype=np.float64)
    return weight, (bias - shift).astype(np.float32)


def without_casts(graph: Graph, but_for: Trait = Trait.NONE) -> Graph:
    """The graph in float: constants keep their rounded values, and nothing is rounded at run time."""
    made: dict[object, str] = {}

    def constant(builder: Builder, node: Node, index: int, values: Array) -> str:
        key = index, node.inputs[index], values.shape, hash(values.tobytes())
        if key not in made:
            made[key] = builder.constant(values, f"{node.inputs[index] or node.name}:values")
        return made[key]

    def rule(builder: Builder, node: Node) -> str | None:
        if not node.casts or node.has(but_for):
            return None
        cast_indices = [index for slot, index in slots_of(node).items() if slot in node.casts and index is not None]
        values = {i: stored_values(graph.stored, node, i) for i in cast_indices if node.inputs[i] in graph.stored}
        if node.has(Trait.GEMM) and "input" in node.casts and node.casts["input"].offset:
            values[1], values[2] = unsmoothed(graph.stored, node)
        if node.op == "embedding" and node.attrs["rotated"] and 1 in values:
            node, values[1] = replace(node, attrs={"rotated": False}), rotate(values[1])
        inputs = [constant(builder, node, i, values[i]) if i in values else name for i, name in enumerate(node.inputs)]
        return inputs[0] if node.op == "identity" else builder.add(replace(node, inputs=tuple(inputs), casts={}))

    return rewrite(graph, rule) if graph.has_casts else graph
