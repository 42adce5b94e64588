"""Folds batch norm, and any other arithmetic by channel after a convolution, into the layer's weight and bias."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Array, Graph, Node
from octavo.graph.patterns import producer


def fold_into_weights(graph: Graph) -> Graph:
    def rule(builder: Builder, node: Node) -> str | None:
        if node.kind not in ("add", "sub", "mul", "div") or node.casts:
            return None
        for place in (0, 1) if node.kind in ("add", "mul") else (0,):
            # A linear layer's weight may be tied to a table, and its scaling part of attention.
            kinds = ("conv", "linear") if "batchnorm" in _source_of(node) else ("conv",)
            layer, vector = (
                producer(builder, node.operands[place], *kinds),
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

    return (
        rewrite(graph, rule)
        if any(node.op == "conv" or "batchnorm" in _source_of(node) for node in graph.nodes)
        else graph
    )


def _source_of(node: Node) -> str:
    return (node.origin.operator or node.origin.fx_node).lower().replace("_", "")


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
