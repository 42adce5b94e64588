"""The roles that values and layers have in a model, told from its graph alone. They decide what may be rounded."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence

from octavo.graph.casts import family_of
from octavo.graph.ir import Graph, Node, Trait
from octavo.graph.ops.attention import HIDDEN

DEEPEST = 65536  # inputs to one sum. Past this, sums of codes could overflow 32 bits

_TINY_HEAD_OUTPUTS = 32


def is_stored(graph: Graph, layer: Node) -> bool:
    """Whether a layer's weight and bias are constants."""
    return all(name in graph.constants for name in layer.parameters)


def signal_values(graph: Graph) -> set[str]:
    """The values that carry the model's work, as against those that only keep track of masks and positions."""
    found = {
        name
        for name, spec in graph.inputs.items()
        if spec.type.dtype == "float32" and not name.lower().endswith("mask")
    }
    for node in graph.nodes:
        if graph.types[node.name].dtype == "float32" and (node.has(Trait.LAYER) or found.intersection(node.operands)):
            found.add(node.name)
    return found


def masked_values(graph: Graph, signal: set[str]) -> set[str]:
    """The values on their way to a softmax or a reduction that hold a mask's huge fill, which would swamp any scale."""
    found: set[str] = set()

    @functools.cache
    def holds_fill(value: str, may_add_masks: bool) -> bool:
        node = graph.producers.get(value)
        if node is None or not (node.kind in ("where", "add", "sub") or family_of(node) == "shape"):
            return False
        others = [name for name in node.operands if name not in signal and graph.types[name].dtype == "float32"]
        fills = [
            graph.constants[name].min(initial=0) <= HIDDEN if name in graph.constants else may_add_masks
            for name in others
        ]
        if any([*fills, *(holds_fill(name, may_add_masks) for name in node.operands if name in signal)]):
            found.add(value)
        return value in found

    for node in graph.nodes:
        if node.op in ("softmax", "reduce"):
            holds_fill(node.input, may_add_masks=node.op == "softmax")
    return found


def shortcuts(graph: Graph, quantized: Collection[str]) -> Iterator[tuple[str, str]]:
    """Additions to a convolution's result, each with the slot of its other operand, which is read as codes."""
    for node in graph.nodes:
        if node.kind == "add" and all(graph.types[name] == graph.types[node.name] for name in node.operands):
            is_main = [
                name in quantized and graph.producers[name].op == "conv" and graph.sole_user(name) is node
                for name in node.operands
            ]
            if any(is_main) and not any(name in graph.constants for name in node.operands):
                yield node.name, "residual" if is_main[0] else "input"


def large_layers(graph: Graph) -> list[Node]:
    """All linear layers but tiny heads, which cost no time and whose error no later layer averages out."""
    layers = [node for node in graph.nodes_of("linear") if is_stored(graph, node)]
    weights = {layer.name: graph.constants[layer.weight] for layer in layers}
    total = sum(weight.size for weight in weights.values())
    tiny = {
        head.name
        for head in _heads(graph, layers)
        if len(weights[head.name]) <= _TINY_HEAD_OUTPUTS and weights[head.name].size * 20 <= total
    }
    return [layer for layer in layers if layer.name not in tiny and weights[layer.name].shape[1] <= DEEPEST]


def vocabulary_heads(graph: Graph, layers: Sequence[Node]) -> list[str]:
    """The weights that score each row of a table. No later layer averages their error out."""
    tables = {graph.types[node.weight].shape[0] for node in graph.nodes_of("embedding")}
    shapes = {head.weight: graph.constants[head.weight].shape for head in _heads(graph, layers)}
    return [weight for weight, (outputs, inputs) in shapes.items() if outputs in tables and outputs > inputs]


def _heads(graph: Graph, layers: Sequence[Node]) -> list[Node]:
    """The layers that feed none of the others."""
    inner = graph.ancestors(layer.input for layer in layers)
    return [layer for layer in layers if layer.name not in inner]
