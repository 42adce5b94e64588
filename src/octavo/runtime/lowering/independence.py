"""Proves that the rows of a batch do not affect each other, so that a large one may run in groups."""

from __future__ import annotations

from octavo.graph import sizes
from octavo.graph.builder import Declined
from octavo.graph.ir import Graph, Node
from octavo.graph.ops.record import following
from octavo.graph.sizes import Expression


def independent_batch(graph: Graph) -> Expression | Declined:
    """The size of the first axis, if the rows along it can be run apart."""
    batch = next((spec.type.shape[0] for spec in graph.inputs.values() if spec.type.rank), None)
    name = None if batch is None else sizes.symbol_name(batch)
    if name is None:
        return Declined("the first axis of the first input is not a size of its own that varies")

    batched = {value for value, kind in graph.types.items() if name in sizes.symbols_in(kind.shape)}
    for value, kind in graph.types.items():
        if value in batched and (kind.shape[0] != batch or name in sizes.symbols_in(kind.shape[1:])):
            return Declined(
                f"{graph.producers.get(value, repr(value))} is {kind}, whose rows are not its first axis alone"
            )

    def keeps_rows_apart(node: Node) -> bool:
        if name in node.sizes_used:
            return False
        if node.name not in batched:
            return batched.isdisjoint(node.operands)
        axes = following(node, graph.types, 0)
        return axes is not None and all(
            axis == 0 for value, axis in zip(node.inputs, axes, strict=True) if value in batched
        )

    if mixer := next((node for node in graph.nodes if not keeps_rows_apart(node)), None):
        return Declined(f"{mixer} may let its rows affect each other")
    return sizes.symbol(name) if batched.issuperset(graph.outputs.values()) else Declined("an output has no rows")
