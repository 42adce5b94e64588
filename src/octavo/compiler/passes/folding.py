"""Folds a batch norm, which is arithmetic by channel, into the weight and bias of the layer before it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Array, Graph, Node
from octavo.graph.patterns import producer


def fold_into_weights(graph: Graph) -> Graph:
    def rule(builder: Builder, node: Node) -> str | None:
        if node.kind not in ("add", "sub", "mul", "div") or node.casts or not _is_batch_norm(node):
            return None
        for place in (0, 1) if node.kind in ("add", "mul") else (0,):
            layer, vector = (
                producer(builder, node.operands[place], "conv", "linear"),
                builder.constants.get(node.operands[1 - place]),
            )
            if (
                layer is None
                or vector is None
                or layer.casts
                or not all(name in builder.constants for name in layer.operands[1:])
            ):
                continue
            is_by_channel = (
                vector.size in (1, *vector.shape[-1:]) and graph.types[node.name] == builder.types[layer.name]
            )
            if (
                is_by_channel
                and np.isfinite(vector).all()
                and graph.sole_user(graph.producers[node.name].operands[place])
            ):
                return _folded(builder, layer, node, vector.ravel())
        return None

    return rewrite(graph, rule) if any(map(_is_batch_norm, graph.nodes)) else graph


def _is_batch_norm(node: Node) -> bool:
    """Other arithmetic stays, so that a layer's result goes on meaning what it does in the source."""
    origin = node.origin
    return "batchnorm" in f"{origin.operator} {origin.fx_node} {origin.module_class}".lower().replace("_", "")


def _folded(builder: Builder, layer: Node, arithmetic: Node, vector: Array) -> str | None:
    weight, name = builder.constants[layer.operands[1]], layer.operands[1]
    bias = builder.constants[layer.inputs[2]] if layer.inputs[2] else np.zeros(len(weight), np.float32)
    if arithmetic.kind == "div" and not vector.all():
        return None
    function = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}[arithmetic.kind]
    if arithmetic.kind in ("mul", "div"):
        name = builder.constant(function(weight, vector[:, None]), name)
    inputs = layer.operands[0], name, builder.constant(function(bias, vector), f"{layer.operands[1]}:bias")
    return builder.add(replace(layer, name=arithmetic.name, inputs=inputs), merge=False)
