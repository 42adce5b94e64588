"""Proves that the rows of a batch do not affect each other, so that a large one may run in groups."""

from __future__ import annotations

from octavo.graph import sizes
from octavo.graph.ir import Graph, Node
from octavo.graph.ops.record import following
from octavo.graph.sizes import Expression


def independent_batch(graph: Graph) -> Expression | None:
    batch = next((spec.type.shape[0] for spec in graph.inputs.values() if spec.type.rank), None)
    name = None if batch is None else sizes.symbol_name(batch)
    if name is None:
        return None

    batched = {value for value, kind in graph.types.items() if name in sizes.symbols_in(kind.shape)}
    for value in batched:
        first, *rest = graph.types[value].shape
        if first != batch or name in sizes.symbols_in(tuple(rest)):
            return None

    def keeps_rows_apart(node: Node) -> bool:
        if name in sizes.symbols_in(tuple(value for key, value in node.attrs.items() if key != "shape")):
            return False
        if node.name not in batched:
            return batched.isdisjoint(node.operands)
        axes = following(node, graph.types, 0)
        return axes is not None and all(
            axis == 0 for value, axis in zip(node.inputs, axes, strict=True) if value in batched
        )

    independent = batched.issuperset(graph.outputs.values()) and all(map(keeps_rows_apart, graph.nodes))
    return sizes.symbol(name) if independent else None
