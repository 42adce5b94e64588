"""A model in the course of being pruned."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from octavo.compression.pruning.layers import Layer
from octavo.graph.ir import Array, Graph
from octavo.graph.units import UnitGroup, selections, without_units


@dataclass(frozen=True, eq=False)
class Student:
    """The `original` graph with only its `kept` units, and with other `weights`, which have the smaller shapes."""

    original: Graph
    kept: Mapping[UnitGroup, Array] = field(default_factory=dict)
    weights: Mapping[str, Array] = field(default_factory=dict)

    def with_weights(self, weights: Mapping[str, Array]) -> Student:
        changed = replace(self, weights={**self.weights, **weights})
        changed.__dict__["graph"] = replace(self.graph, constants={**self.graph.constants, **weights})
        return changed

    @cached_property
    def graph(self) -> Graph:
        smaller = without_units(self.original, self.kept.items())
        return replace(smaller, constants={**smaller.constants, **self.weights})

    def places(self, layer: Layer) -> tuple[Array, Array]:
        """The rows and columns of a layer's original weight that it still has."""
        node = self.original.producers[layer.nodes[0]]
        found = dict(self._selections.get((node.name, node.inputs.index(layer.weight)), ()))
        rows, columns = (
            np.flatnonzero(found[axis]) if axis in found else np.arange(size)
            for axis, size in enumerate(self.original.constants[layer.weight].shape)
        )
        return rows, columns

    @cached_property
    def _selections(self) -> Mapping[tuple[str, int], list[tuple[int, Array]]]:
        return selections(self.original, self.kept.items())

    def at_full_size(self, layers: Iterable[Layer]) -> dict[str, Array]:
        """The layers' weights and biases in the original's shapes, with zeros for the units that are gone."""
        found = {}
        for layer in layers:
            places = self.places(layer)
            for name in layer.parameters:
                found[name] = whole = np.zeros_like(self.original.constants[name])
                whole[np.ix_(*places[: whole.ndim])] = self.graph.constants[name]
        return found
