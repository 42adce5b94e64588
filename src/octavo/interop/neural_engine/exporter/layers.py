"""What the fitting and the writer both need to know of a graph's layers."""

from __future__ import annotations

from octavo.formats.codes import BLOCK_ROWS
from octavo.graph.ir import Graph, Node
from octavo.graph.patterns import producer
from octavo.interop.neural_engine.dialect import ACTIVATIONS

TARGET = "Neural Engine"
STATIC_RECIPE = '"int8-static", which needs calibration data, or "float"'
APPENDED = {function: name for name, function in ACTIVATIONS.items() if function != "gelu"}  # it becomes the tanh form

_LEAST_SPARSITY = 0.53  # the engine aborts on less


def activation_after(graph: Graph, layer: Node) -> Node | None:
    user = graph.sole_user(layer.name)
    return user if user is not None and user.kind in APPENDED else None


def is_sparse(graph: Graph, layer: Node) -> bool:
    """Whether the engine's sparse kernel can take a linear layer. It would ignore any other activation than GELU."""
    codes, activation = graph.codes.get(layer.weight), activation_after(graph, layer)
    return (
        codes is not None
        and "input" in layer.casts
        and graph.types[layer.name].rank == 3
        and codes.shape[0] % BLOCK_ROWS == 0
        and (activation is None or activation.kind == "gelu_tanh")
        and _LEAST_SPARSITY <= codes.sparsity < 1
    )


def joined_outputs(graph: Graph) -> str | None:
    """The [batch, tokens, 2] value whose two halves are the outputs, as with start and end logits."""
    reshapes = [producer(graph, value, "reshape") for value in graph.outputs.values()]
    slices = [node and producer(graph, node.input, "slice") for node in reshapes]
    halves = [(node.input, node.attrs["axis"], node.attrs["start"]) for node in slices if node]
    whole = halves[0][0] if halves else ""
    is_split = len(slices) == 2 and halves == [(whole, 2, 0), (whole, 2, 1)] and graph.types[whole].shape[2:] == (2,)
    return whole if is_split else None
