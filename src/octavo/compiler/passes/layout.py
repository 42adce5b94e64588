"""Keeps channels last from one convolution to the next.

Importers put a transpose on each side of a convolution or a pool. The one after it is moved down past every node that
does not care where the channels are, until it meets the next one's, and `simplify` cancels the two.
"""

from __future__ import annotations

from dataclasses import replace

from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Graph, Node, Trait
from octavo.graph.patterns import number_in, producer


def keep_channels_last(graph: Graph) -> Graph:
    if not any(node.has(Trait.WINDOWED) for node in graph.nodes):
        return graph
    images: set[str] = set()  # values with their channels last, which follow from a convolution or a pool

    def image_behind(builder: Builder, value: str) -> str | None:
        turn, rank = producer(builder, value, "transpose"), builder.types[value].rank
        is_first = turn is not None and turn.attrs["order"] == (0, rank - 1, *range(1, rank - 1))
        return turn.input if turn and is_first and turn.input in images else None

    def channels_last(builder: Builder, value: str, order: tuple[int, ...]) -> str:
        is_number = number_in(builder, value) is not None
        return value if is_number else builder.transpose(builder.with_rank(value, len(order)), order)

    def rule(builder: Builder, node: Node) -> str | None:
        rank = graph.types[node.name].rank
        carried, indices = ([node.input], node.operands[1:]) if node.op == "gather" else (node.operands, [])
        behind = [image_behind(builder, name) if builder.types[name].rank == rank else None for name in carried]
        is_movable = (node.has(Trait.POINTWISE | Trait.ALONG_AXIS) or node.op == "identity") and len(indices) <= 1
        if not (is_movable and any(behind) and all(cast.is_pointwise for cast in node.casts.values())):
            kept = builder.add(node)
            if node.has(Trait.WINDOWED) or (node.op != "transpose" and images.intersection(node.operands)):
                images.add(kept)
            return kept
        order = (0, *range(2, rank), 1)
        operands = [image or channels_last(builder, name, order) for name, image in zip(carried, behind, strict=True)]
        attrs = {**node.attrs, **({"axis": order.index(node.attrs["axis"])} if node.has(Trait.ALONG_AXIS) else {})}
        inputs = (*operands, *indices)
        moved = builder.add(replace(node, name=builder.fresh_name(f"{node.name}.last"), inputs=inputs, attrs=attrs))
        images.add(moved)
        return builder.transpose(moved, (0, rank - 1, *range(1, rank - 1)))

    return rewrite(graph, rule)
