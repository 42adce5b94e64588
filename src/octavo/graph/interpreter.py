"""Runs a graph with NumPy. This defines what a graph means; the kernels are tested against it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.casts import OUTPUT, apply_cast, block_axis, slots_of
from octavo.graph.ir import Array, Graph, Node, Stored, op_of


def _concrete(attribute: Any, symbols: Mapping[str, int]) -> Any:
    if isinstance(attribute, tuple):
        return tuple(_concrete(part, symbols) for part in attribute)
    return sizes.evaluate(attribute, symbols) if isinstance(attribute, sizes.Expression) else attribute


def concrete_attributes(node: Node, symbols: Mapping[str, int]) -> dict[str, Any]:
    return {name: _concrete(value, symbols) for name, value in node.attrs.items()}


def symbols_of(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, int]:
    """The named sizes that these inputs have."""
    sources = sizes.sources_of({name: graph.inputs[name].type.shape for name in inputs})
    return {name: source.solve(inputs[source.tensor].shape[source.axis]) for name, source in sources.items()}


def run_node(node: Node, operands: Sequence[Any], stored: Stored, symbols: Mapping[str, int]) -> Array:
    op, operands = op_of(node), list(operands)
    attrs = concrete_attributes(node, symbols)

    def cast(slot: str, x: Array) -> Array:
        return apply_cast(x, node.casts[slot], stored, block_axis(node, slot)) if slot in node.casts else x

    try:
        with np.errstate(all="ignore"):  # as in PyTorch, infinities and NaN are results
            if op.inner_casts:
                attrs |= {"casts": node.casts, "cast": cast}
            elif node.casts:
                for slot, index in slots_of(node).items():
                    if index is not None:
                        operands[index] = cast(slot, operands[index])
            return cast(OUTPUT, np.asarray(op.meaning(*operands, **attrs)))
    except (OctavoError, IndexError, ValueError) as error:
        raise OctavoError(f"{node}: {error}") from error


def evaluate(
    graph: Graph, wanted: Iterable[str], given: Mapping[str, Array], symbols: Mapping[str, int]
) -> list[Array]:
    """Any values of the graph, from any that are given."""
    wanted = list(wanted)
    needed = graph.ancestors(wanted, given)
    nodes = [node for node in graph.nodes if node.name in needed and node.name not in given]
    readers = Counter([*wanted, *(name for node in nodes for name in node.operands)])
    values: dict[str, Any] = {**graph.stored, **given}
    for node in nodes:
        operands = [None if name is None else values[name] for name in node.inputs]
        values[node.name] = run_node(node, operands, graph.stored, symbols)
        for name in node.operands:
            readers[name] -= 1
            if not readers[name]:
                del values[name]
    return [values[name] for name in wanted]


def interpret(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The graph's outputs, for inputs that already have its dtypes and shapes."""
    results = evaluate(graph, graph.outputs.values(), inputs, symbols_of(graph, inputs))
    return dict(zip(graph.outputs, results, strict=True))
