"""Runs casts that have no kernel: it rounds their operands apart, and leaves the node itself to a float kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from octavo.graph.builder import Builder, Missed
from octavo.graph.casts import OUTPUT, apply_cast, block_axis, slots_of
from octavo.graph.ir import Cast, Graph, Node, op_of
from octavo.runtime.lowering.support import native_casts


def emulated_slots(graph: Graph, node: Node) -> list[str]:
    native = native_casts(graph, node)
    return [slot for slot in node.casts if slot not in native]


def emulated_casts(graph: Graph) -> dict[str, list[str]]:
    """The slots with no kernel, for each node that has any."""
    return {node.name: slots for node in graph.nodes if (slots := emulated_slots(graph, node))}


def missed_casts(graph: Graph, emulated: Mapping[str, list[str]]) -> Iterator[Missed]:
    for name, slots in emulated.items():
        if (node := graph.producers[name]).op != "identity":
            casts = " and ".join(f"its {slot} in {node.casts[slot].format}" for slot in slots)
            yield Missed(node, "A cast is emulated", f"no kernel runs {node.kind} with {casts}")


def spell_out_casts(graph: Graph) -> Graph:
    """Moves each cast that has no kernel into a constant or a node of its own. Every value keeps its name.

    Casts inside attention stay there, and it then runs through NumPy.
    """
    emulated = {name: slots for name, slots in emulated_casts(graph).items() if graph.producers[name].op != "identity"}
    if not emulated:
        return graph
    builder = Builder.beside(graph)

    @functools.cache
    def constant(name: str, cast: Cast, axis: int) -> str:
        return builder.constant(apply_cast(graph.stored[name], cast, graph.stored, axis), f"{name}:values")

    def cast_operand(value: str, cast: Cast, axis: int) -> str:
        if value in graph.stored:
            return constant(value, cast, axis)
        source = graph.producers.get(value)
        if source and source.casts.get(OUTPUT) == cast and cast.format.scale_grid is None and not cast.offset:
            return value  # it is on that grid already
        return builder.swap_axes(builder.cast(builder.swap_axes(value, axis, -1), cast), axis, -1)

    for node in graph.nodes:
        inputs, casts = list(node.inputs), dict(node.casts)
        builder.stand_for(node.name, node.origin)
        for slot, index in slots_of(node).items():
            if slot in emulated.get(node.name, ()) and index is not None and not op_of(node).inner_casts:
                inputs[index] = cast_operand(node.inputs[index] or "", casts.pop(slot), block_axis(node, slot))
        output = casts.pop(OUTPUT, None)
        name = builder.fresh_name(f"{node.name}.uncast") if output else node.name
        builder.add(replace(node, name=name, inputs=tuple(inputs), casts=casts), merge=False)
        if output:
            builder.add(Node(node.name, "identity", (name,), {}, {"input": output}, node.origin), merge=False)
    return builder.successor_to(graph)
