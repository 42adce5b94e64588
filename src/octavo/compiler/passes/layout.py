"""Keeps channels last from one convolution to the next.

Importers put a transpose on each side of a convolution or a pool. The one after it is moved down past every node that
does not care where the channels are, until it meets the next one's, and `simplify` cancels the two.
"""

from __future__ import annotations

from dataclasses import replace

from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Graph, Node
from octavo.graph.patterns import number_in, producer

_ALONG_AN_AXIS = ("reduce", "concat", "slice", "cumsum", "gather")


def keep_channels_last(graph: Graph) -> Graph:
    if not any(node.op in ("conv", "pool") for node in graph.nodes):
        return graph
    images: set[str] = set()  # values with their channels last, which follow from a convolution or a pool

    def image_behind(builder: Builder, value: str) -> str | None:
        turn, rank = producer(builder, value, "transpose"), builder.types[value].rank
        is_first = turn is not None and turn.attrs["order"] == (0, rank - 1, *range(1, rank - 1))
        return turn.operands[0] if turn and is_first and turn.operands[0] in images else None

    def rule(builder: Builder, node: Node) -> str | None:
        rank = graph.types[node.name].rank
        is_gather = node.op == "gather"
        carried = node.operands[:1] if is_gather else node.operands
        behind = [image_behind(builder, name) if builder.types[name].rank == rank else None for name in carried]
        is_movable = node.op in ("elementwise", "convert", "identity", *_ALONG_AN_AXIS) and not (
            is_gather and node.operands[2:]
        )
        if not (is_movable and any(behind) and all(cast.is_pointwise for cast in node.casts.values())):
            kept = builder.add(node)
            if node.op in ("conv", "pool") or (node.op != "transpose" and images.intersection(node.operands)):
                images.add(kept)
            return kept
        order = (0, *range(2, rank), 1)
        operands = [
            image
            or (
                name
                if number_in(builder, name) is not None
                else builder.transpose(builder.with_rank(name, rank), order)
            )
            for name, image in zip(carried, behind, strict=True)
        ]
        attrs = {**node.attrs, **({"axis": order.index(node.attrs["axis"])} if node.op in _ALONG_AN_AXIS else {})}
        inputs = (*operands, *node.operands[len(carried) :])
        moved = builder.add(replace(node, name=builder.fresh_name(f"{node.name}.last"), inputs=inputs, attrs=attrs))
        images.add(moved)
        return builder.transpose(moved, (0, rank - 1, *range(1, rank - 1)))

    return rewrite(graph, rule)
