"""Finds where a PyTorch module keeps its graph's layers, and writes their new weights there."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from octavo.compression.pruning.layers import Layer, layers_of
from octavo.compression.pruning.scope import LEAST_WIDTH
from octavo.graph.ir import Array, Graph


class _Home(NamedTuple):
    """A layer's parameters, by their names in the module."""

    weight: str
    bias: str | None
    order: tuple[int, ...]  # of the weight's axes, as the graph has them
    gains: Array  # of each output, by which a batch norm was folded in


class ModuleWeights:
    """The link between a graph's layers and the parameters of the module that it was traced from.

    `layers` are those that a module holds as plain parameters. Computed weights, as under `weight_norm`, are not.
    """

    def __init__(self, module: Any, graph: Graph) -> None:
        self._module, self._graph, self._parameters = module, graph, dict(module.named_parameters())
        self._uses = Counter(id(weight) for part in module.modules() for weight in part.parameters(recurse=False))
        self._homes: dict[Layer, _Home] = {}
        for layer in layers_of(graph):
            if home := self._home_of(layer):
                self._homes[layer if home.bias else replace(layer, bias=None)] = home
        self.layers = list(self._homes)

    def _home_of(self, layer: Layer) -> _Home | None:
        ours, path = self._graph.constants[layer.weight], self._graph.producers[layer.nodes[0]].origin.module
        for name in (layer.weight, f"{path}.weight".lstrip(".")):
            weight, bias = self._parameters.get(name), name.removesuffix("weight") + "bias"
            if weight is None or weight.ndim < 2 or weight.numel() != ours.size or self._uses[id(weight)] > 1:
                continue
            has_bias = layer.bias and bias in self._parameters and self._uses[id(self._parameters[bias])] == 1
            for order in [(0, *range(2, weight.ndim), 1), *([(1, 0)] if weight.ndim == 2 else [])]:
                theirs = weight.detach().permute(order).reshape(ours.shape).numpy()
                squares = (theirs * theirs).sum(1)
                gains = np.divide((ours * theirs).sum(1), squares, out=np.ones_like(squares), where=squares > 0)
                if np.allclose(gains[:, None] * theirs, ours, 1e-4, 0):
                    gains = np.ones_like(gains) if np.array_equal(ours, theirs) else gains
                    return _Home(name, bias if has_bias else None, order, gains)
        return None

    def in_repeated_blocks(self) -> list[Layer]:
        """The layers of the model's repeated parts, or all if it has none. Heads and poolers take little time."""
        repeated = {id(weight) for block in _blocks_of(self._module) for weight in block.parameters()}
        inside = [one for one, home in self._homes.items() if id(self._parameters[home.weight]) in repeated]
        are_only_heads = all(min(self._graph.constants[one.weight].shape) < LEAST_WIDTH for one in inside)
        return self.layers if are_only_heads else inside

    def is_in_multi_head_attention(self, layer: Layer) -> bool:
        inside = (part for part in self._module.modules() if isinstance(part, torch.nn.MultiheadAttention))
        return any(
            weight is self._parameters[self._homes[layer].weight] for part in inside for weight in part.parameters()
        )

    def copy_with(self, weights: Mapping[str, Array]) -> Any:
        """A copy of the module with these of the graph's constants."""
        module = copy.deepcopy(self._module).eval()
        parameters, old = dict(module.named_parameters()), self._graph.constants
        for layer, home in self._homes.items():
            if layer.weight not in weights:
                continue
            undone = np.divide(1, home.gains, out=np.zeros_like(home.gains), where=home.gains != 0)
            view = parameters[home.weight].detach().permute(home.order)
            view.copy_(torch.from_numpy(weights[layer.weight] * undone[:, None] + 0.0).view(view.shape))
            if layer.bias and home.bias:
                parameters[home.bias].detach().add_(torch.from_numpy((weights[layer.bias] - old[layer.bias]) * undone))
        return module


def _blocks_of(module: Any) -> list[Any]:
    if isinstance(module, torch.nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in _blocks_of(child)]
