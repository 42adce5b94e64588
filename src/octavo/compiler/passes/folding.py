"""Folds a batch norm, which is arithmetic by channel, into the weight and bias of the layer before it."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from octavo.graph.builder import Builder, Declined, rewrite
from octavo.graph.casts import family_of
from octavo.graph.ir import Array, Graph, Node, Trait
from octavo.graph.ops.elementwise import FUNCTIONS
from octavo.graph.patterns import producer
from octavo.graph.uncasting import bias_of


def fold_into_weights(graph: Graph) -> Graph:
    return rewrite(graph, functools.partial(fold_batch_norm, graph)) if any(map(_is_batch_norm, graph.nodes)) else graph


def _is_batch_norm(node: Node) -> bool:
    """Whether the source says that the node is part of a batch norm.

    Only the origin can: a learned scale is the same arithmetic, and stays so that its layer's result goes on meaning
    what it does in the source.
    """
    origin = node.origin
    return "batchnorm" in f"{origin.operator} {origin.fx_node} {origin.module_class}".lower().replace("_", "")


def fold_batch_norm(graph: Graph, builder: Builder, node: Node) -> str | Declined | None:
    if family_of(node) not in ("add", "mul") or node.casts or not _is_batch_norm(node):
        return None
    for place in (0, 1) if node.has(Trait.COMMUTATIVE) else (0,):
        layer, vector = (
            producer(builder, node.operands[place], Trait.GEMM),
            builder.constants.get(node.operands[1 - place]),
        )
        if layer is None or vector is None:
            continue
        if vector.size not in (1, *vector.shape[-1:]) or graph.types[node.name] != builder.types[layer.name]:
            return Declined("it does not run along the channels of the layer before it")
        if not np.isfinite(vector).all() or (node.kind == "div" and not vector.all()):
            return Declined("its statistics are not finite")
        if not graph.sole_user(graph.producers[node.name].operands[place]):
            return Declined("the result of the layer before it has other readers")
        if layer.casts or not all(name in builder.constants for name in (layer.weight, layer.bias) if name):
            return Declined("the layer before it came without constant float weights")
        return _folded(builder, layer, node, vector.ravel())
    is_first = not any(_is_batch_norm(builder.producers[name]) for name in node.operands if name in builder.producers)
    return Declined("it does not directly follow a convolution or a linear layer") if is_first else None


def _folded(builder: Builder, layer: Node, arithmetic: Node, vector: Array) -> str:
    weight, name, function = builder.constants[layer.weight], layer.weight, FUNCTIONS[arithmetic.kind].meaning
    if family_of(arithmetic) == "mul":
        name = builder.constant(function(weight, vector[:, None]), name)
    bias = builder.constant(function(bias_of(builder.stored, layer), vector), f"{layer.weight}:bias")
    return builder.add(replace(layer.with_operands(weight=name, bias=bias), name=arithmetic.name), merge=False)
