"""The layers of a graph whose weights pruning may change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from octavo.graph.ir import Array, Graph, Node, Trait


@dataclass(frozen=True)
class Layer:
    """A linear layer or a convolution, by its constants' names. `bias` is None unless there is one that may change."""

    path: str
    weight: str
    bias: str | None
    nodes: tuple[str, ...]  # several, where a model runs one layer more than once

    @property
    def parameters(self) -> list[str]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]


def layers_of(graph: Graph) -> list[Layer]:
    """The layers with constant weights that nothing else reads, such as a table that is tied to one."""
    layers = []
    for weight in dict.fromkeys(node.weight for node in graph.nodes if node.has(Trait.GEMM)):
        users = graph.users[weight]
        if weight in graph.constants and all(_multiplies_by(user, weight) for user in users):
            first, nodes = users[0], tuple(user.name for user in users)
            is_own = first.bias in graph.constants and graph.users[first.bias or ""] == users
            layers.append(Layer(first.origin.module or weight, weight, first.bias if is_own else None, nodes))
    return layers


def _multiplies_by(node: Node, weight: str) -> bool:
    return node.has(Trait.GEMM) and node.attrs.get("groups", 1) == 1 and node.input != weight == node.weight


def zero_share(weights: Sequence[Array]) -> float:
    return 1 - int(sum(map(np.count_nonzero, weights))) / sum(weight.size for weight in weights)
