"""Writes rotation as a product with a small matrix, for whatever cannot run it as part of a cast or a lookup."""

from __future__ import annotations

from dataclasses import replace

from octavo.graph import hadamard, sizes
from octavo.graph.builder import Builder, rewrite
from octavo.graph.casts import OUTPUT
from octavo.graph.ir import Graph, Node


def emit_rotation(builder: Builder, x: str) -> str:
    *rows, width = shape = builder.shape(x)
    runs = builder.reshape(x, (sizes.product((*rows, sizes.evaluate(width, {}) // hadamard.RUN)), hadamard.RUN))
    return builder.reshape(builder.emit("matmul", runs, builder.shared_constant(hadamard.MATRIX, "hadamard")), shape)


def spell_out_rotated_tables(graph: Graph) -> Graph:
    def rule(builder: Builder, node: Node) -> str | None:
        if node.op != "embedding" or not node.attrs["rotated"]:
            return None
        stored = {slot: cast for slot, cast in node.casts.items() if slot != OUTPUT}
        rows = builder.emit_like(replace(node.with_operands(gain=None), casts=stored), rotated=False)
        operands = emit_rotation(builder, rows), node.operand("gain")
        after = {slot: cast for slot, cast in node.casts.items() if slot == OUTPUT}
        return builder.add(Node(node.name, "elementwise", operands, {"function": "mul"}, after, node.origin))

    is_needed = any(node.attrs["rotated"] for node in graph.nodes_of("embedding"))
    return rewrite(graph, rule) if is_needed else graph
