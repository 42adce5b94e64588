"""Finds smoothing that another tool folded into the layer before, so that values can be compared with it undone.

A change to a layer is smoothing only if the weights or the bias after it make up for it. Otherwise it is a fault.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from octavo.debugging.matching import Pair
from octavo.debugging.subjects.graph_layers import source_of
from octavo.debugging.subjects.graph_subject import GraphSubject
from octavo.graph.ir import Array, Graph, Node
from octavo.graph.patterns import producer
from octavo.graph.uncasting import stored_values, unsmoothed
from octavo.quantization.smoothing import Smoothing

_MADE_UP = 0.5  # of a difference, at most this much may be left


def undo_folded_smoothing(reference: GraphSubject, model: GraphSubject, pairs: Sequence[Pair]) -> None:
    ours, theirs = reference.graph, model.graph
    partners = {
        other.name: our_node
        for pair in pairs
        if (other := model.spans[pair.model[0].name].nodes[0]).op == "linear"
        and (our_node := reference.spans[pair.reference[0].name].nodes[0]).op == "linear"
        and _has_stored_parameters(ours, our_node)
        and _has_stored_parameters(theirs, other)
    }
    found: dict[str, Smoothing] = {}
    for name, our_node in partners.items():
        found |= _in_norm(ours, our_node, theirs, theirs.producers[name])

    def bias(name: str) -> Array:
        weight, values = unsmoothed(theirs.stored, theirs.producers[name])
        smoothed = found.get(source_of(theirs, theirs.producers[name].input))
        return values if smoothed is None else values - weight @ (smoothed.offset * smoothed.multiplier)

    for name, our_node in partners.items():  # attention passes on a shift of all its values
        attention = producer(theirs, source_of(theirs, theirs.producers[name].input), "attention")
        maker = source_of(theirs, attention.operand("value")) if attention else ""
        if attention and maker in partners and theirs.types[maker].shape[-1] == theirs.types[attention.name].shape[-1]:
            shift = unsmoothed(ours.stored, partners[maker])[1] - bias(maker)
            weight, expected = unsmoothed(ours.stored, our_node)
            if _makes_up(bias(name) - weight @ shift, bias(name), expected):
                found |= dict.fromkeys((maker, attention.name), Smoothing(shift, np.ones_like(shift)))
    model.undo(found)


def _has_stored_parameters(graph: Graph, node: Node) -> bool:
    return all(name in graph.stored for name in (node.weight, node.bias) if name is not None)


def _makes_up(undone: Array, as_is: Array, expected: Array) -> bool:
    return bool(np.linalg.norm(undone - expected) < _MADE_UP * np.linalg.norm(as_is - expected))


def _in_norm(ours: Graph, our_node: Node, theirs: Graph, other: Node) -> dict[str, Smoothing]:
    sides = [
        (graph, producer(graph, source_of(graph, node.input), "norm"))
        for graph, node in ((ours, our_node), (theirs, other))
    ]
    parameters = [
        [stored_values(graph.stored, norm, index) for index in (1, 2)]
        for graph, norm in sides
        if norm is not None and _has_stored_parameters(graph, norm)
    ]
    if len(parameters) < 2 or parameters[0][0].shape != parameters[1][0].shape:
        return {}
    (gain, shift), (new_gain, new_shift) = parameters
    if np.allclose(gain, new_gain, rtol=1e-2) or not (gain.all() and new_gain.all()):
        return {}
    multiplier, weight = new_gain / gain, unsmoothed(theirs.stored, other)[0]
    if not _makes_up(weight * multiplier, weight, unsmoothed(ours.stored, our_node)[0]):
        return {}
    return {source_of(theirs, other.input): Smoothing(shift - new_shift / multiplier, multiplier)}
