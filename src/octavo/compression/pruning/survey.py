"""All that is measured of a model before any cut is chosen."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from octavo.compression.pruning.allocation import Part
from octavo.compression.pruning.costs import Curve, block_curve, ranked_units
from octavo.compression.pruning.hessians import Hessian
from octavo.compression.pruning.layers import Layer
from octavo.compression.pruning.request import TWO_OF_FOUR
from octavo.compression.pruning.scope import Knob, Scope
from octavo.compression.training.resuming import State
from octavo.graph.ir import Array, Graph
from octavo.graph.units import UnitGroup
from octavo.interop.pytorch.fx.eager import as_tensor


@dataclass(frozen=True)
class Survey:
    curves: Mapping[Knob, Curve]
    orders: Mapping[UnitGroup, Array]  # each group's units, the first to go first
    sensitivities: Mapping[Layer, torch.Tensor]

    def part(self, node: str, price: float, zeros: Mapping[Layer, Array]) -> Part[Knob]:
        """A node's price. It falls in step with any units that it holds or reads, and by the factors for its zeros."""
        factors: dict[Knob, Array] = {layer: by for layer, by in zeros.items() if node in layer.nodes}
        for group in self.orders:
            if node in group.values or node in group.readers:
                factors[group] = 1 - self.curves[group].shares
        return Part(price, factors)

    def kept_units(self, shares: Mapping[Knob, float]) -> dict[UnitGroup, Array]:
        return {
            group: ~np.isin(np.arange(group.count), order[: round(shares[group] * group.count)])
            for group, order in self.orders.items()
        }

    def to_saved(self) -> State:
        return {
            "curves": [list(map(torch.tensor, curve)) for curve in self.curves.values()],
            "orders": list(map(torch.tensor, self.orders.values())),
            "sensitivities": list(self.sensitivities.values()),
        }

    @classmethod
    def from_saved(cls, saved: State, scope: Scope) -> Survey:
        curves = (Curve(*(part.cpu().numpy() for part in curve)) for curve in saved["curves"])
        return cls(
            dict(zip(scope.knobs, curves, strict=True)),
            {group: order.cpu().numpy() for group, order in zip(scope.groups, saved["orders"], strict=True)},
            dict(zip(scope.layers, saved["sensitivities"], strict=True)),
        )


def ranking_work(graph: Graph, scope: Scope) -> dict[Knob, float]:
    """Roughly how long each knob's curve takes, in weights times tokens."""
    read: dict[Knob, str] = {group: graph.producers[group.readers[0]].weight for group in scope.groups}
    read |= {layer: layer.weight for layer in scope.thinned}
    return {
        knob: graph.constants[weight].shape[1] ** 3 * (1 + (knob in scope.thinned)) for knob, weight in read.items()
    }


def survey(graph: Graph, hessians: Mapping[Layer, Hessian], scope: Scope, on_work: Callable[[float], None]) -> Survey:
    curves: dict[Knob, Curve] = {}
    orders, by_node, work = {}, {layer.nodes[0]: layer for layer in hessians}, ranking_work(graph, scope)

    def weight_of(layer: Layer) -> torch.Tensor:
        return as_tensor(graph.constants[layer.weight], hessians[layer].sensitivity.device)

    for group in scope.groups:
        layer, units = by_node[group.readers[0]], group.columns(graph.producers[group.readers[0]]).units
        orders[group], curves[group] = ranked_units(
            weight_of(layer), hessians[layer], bool(layer.bias), units, group.step
        )
        on_work(work[group])
    for layer in scope.thinned:
        weight = weight_of(layer)
        curve = block_curve(weight, hessians[layer], bool(layer.bias))
        halved = Curve(np.array([0, 0.5]), np.interp([0, 0.5], *curve))
        curves[layer] = halved if scope.structure == TWO_OF_FOUR else curve
        on_work(work[layer])
    return Survey(curves, orders, {layer: hessians[layer].sensitivity for layer in scope.layers})
