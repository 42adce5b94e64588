"""Finds a linear layer whose result is only pooled over each sequence's real tokens, as SPLADE's logits are.

One step then pools each tile as it is made, and the matrix of tokens by columns never exists.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from octavo.graph.ir import Graph, Node
from octavo.graph.patterns import Pattern, call, match
from octavo.runtime.lowering.support import has_kernel


@dataclass(frozen=True)
class PooledProduct:
    layer: Node
    mask: str
    summed_logarithms: int  # rounds of log(1 + x) after a ReLU and before a sum, or 0 for a plain maximum
    nodes: tuple[Node, ...]  # from the layer to the reduction


def _pattern(summed_logarithms: int) -> Pattern:
    if not summed_logarithms:
        return call("reduce", call("where", "mask", "layer", -math.inf), reduction="max", axis=1)
    values = call("relu", "layer")
    for _ in range(summed_logarithms):
        values = call("log", call("add", values, 1))
    return call("reduce", call("where", "mask", values, 0), reduction="sum", axis=1)


def find_pooled_products(graph: Graph) -> Iterator[PooledProduct]:
    for reduction in graph.nodes_of("reduce"):
        for logarithms in range(3):
            found = match(graph, reduction, _pattern(logarithms))
            layer = graph.producers.get(found["layer"]) if found else None
            if not found or not layer or layer.op != "linear" or not has_kernel(graph, layer):
                continue
            shape, nodes = graph.types[layer.name].shape, [layer]
            while nodes[-1] is not reduction and (user := graph.sole_user(nodes[-1].name)):
                nodes.append(user)
            if nodes[-1] is reduction and len(shape) == 3 and graph.types[found["mask"]].shape == (*shape[:2], 1):
                yield PooledProduct(layer, found["mask"], logarithms, tuple(nodes))
