"""Gives some of a graph's nodes the form that they have in another quantization of the same model."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from octavo.graph.builder import Builder
from octavo.graph.ir import Graph, Node


class Graft(NamedTuple):
    """A node, and the graph that has its constants."""

    donor: Graph
    node: Node


def grafted(graph: Graph, grafts: Mapping[str, Graft]) -> Graph:
    """The graph with these nodes replaced.

    They take their grafts' casts, constants and attributes, and keep the operands that are computed.
    """
    builder, renamed = Builder.beside(graph), dict[tuple[int, str], str]()

    def stored(donor: Graph, name: Any) -> Any:
        if name is None or donor.stored[name] is graph.stored.get(name):
            return name
        if (id(donor), name) not in renamed:
            keep: Any = builder.quantized_constant if name in donor.codes else builder.constant
            renamed[id(donor), name] = keep(donor.stored[name], name)
        return renamed[id(donor), name]

    for node in graph.nodes:
        if node.name in grafts:
            donor, graft = grafts[node.name]
            casts = {slot: cast.renamed(functools.partial(stored, donor)) for slot, cast in graft.casts.items()}
            inputs = tuple(
                stored(donor, name) if name is None or name in donor.stored else node.inputs[place]
                for place, name in enumerate(graft.inputs)
            )
            node = replace(graft, name=node.name, inputs=inputs, casts=casts)
        builder.add(node, merge=False)
    return builder.successor_to(graph)
