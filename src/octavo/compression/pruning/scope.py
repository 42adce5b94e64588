"""What a job may cut."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from octavo.compression.pruning.layers import Layer
from octavo.compression.pruning.request import BLOCKS, TWO_OF_FOUR, UNITS
from octavo.errors import OctavoError
from octavo.formats.codes import BLOCK_ROWS
from octavo.graph.ir import Graph
from octavo.graph.units import UnitGroup, find_unit_groups

Knob: TypeAlias = UnitGroup | Layer  # a layer stands for its zeros

LEAST_WIDTH = 16
_NEEDS = {
    BLOCKS: "a linear layer of at least 16 by 16, with a multiple of 4 outputs and a weight of its own",
    TWO_OF_FOUR: "a linear layer of at least 16 by 16, with a multiple of 4 inputs and a weight of its own",
    UNITS: "neurons, heads or channels that just one layer reads, with nothing between that mixes them, as a norm "
    "does, in layers that run only once",
}


@dataclass(frozen=True)
class Scope:
    """The `groups` that may lose units, the layers that may be `thinned` by zeros, and all the `layers` of either."""

    structure: str | None  # None mixes units with blocks
    groups: Sequence[UnitGroup]
    thinned: Sequence[Layer]
    layers: Sequence[Layer]

    @property
    def knobs(self) -> list[Knob]:
        return [*self.groups, *self.thinned]


def find_scope(name: str, graph: Graph, layers: Sequence[Layer], structure: str | None) -> Scope:
    groups = _prunable_groups(graph, layers) if structure in (UNITS, None) else []
    thinned = [layer for layer in layers if structure != UNITS and _takes_zeros(graph, layer, structure)]
    touched = {node for group in groups for node in (*group.writers, *group.readers)}
    if not (groups or thinned):
        raise OctavoError(f"{name} has no layer to prune. That takes {_NEEDS[structure or BLOCKS]}.")
    return Scope(structure, groups, thinned, [one for one in layers if one in thinned or one.nodes[0] in touched])


def _takes_zeros(graph: Graph, layer: Layer, structure: str | None) -> bool:
    outputs, inputs = graph.constants[layer.weight].shape
    fits = inputs % 4 == 0 if structure == TWO_OF_FOUR else outputs % BLOCK_ROWS == 0
    return fits and graph.producers[layer.nodes[0]].op == "linear" and min(outputs, inputs) >= LEAST_WIDTH


def _prunable_groups(graph: Graph, layers: Sequence[Layer]) -> list[UnitGroup]:
    """The groups with one reader, whose layers may all change, and run nowhere else."""
    nodes = {layer.nodes[0] for layer in layers if len(layer.nodes) == 1}
    return [
        group
        for group in find_unit_groups(graph)
        if len(group.readers) == 1 and nodes.issuperset((*group.writers, *group.readers)) and group.count > group.step
    ]
