"""Finds the activations that may be coarse because their result is rounded to 8 bits, and measures what that costs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from octavo.formats import Integer
from octavo.graph.builder import Builder
from octavo.graph.coarse import coarse_form
from octavo.graph.ir import Graph, Node, Trait
from octavo.graph.ops.elementwise import COARSE_FORMS
from octavo.quantization.assignment import Choice
from octavo.quantization.convolutions import channel_gains
from octavo.quantization.fitting import measured_part
from octavo.quantization.statistics import Sampled


def _gate(graph: Graph, activation: Node) -> Node | None:
    user = graph.sole_user(activation.name)
    return user if user and user.kind == "mul" else None


def reading_layers(graph: Graph, activation: Node) -> list[Node]:
    """The layers whose input is an activation's result, directly or through a gate, if nothing else reads it."""
    value = (_gate(graph, activation) or activation).name
    users = graph.users[value]
    are_layers = all(user.has(Trait.GEMM) and value not in user.parameters for user in users)
    return users if are_layers and value not in graph.results else []


def rounded_activations(graph: Graph, choices: Mapping[str, Choice]) -> list[Node]:
    """The activations that have a coarse form, that no rule decides, and that only layers with 8-bit inputs read."""

    def rounds_input(layer: Node) -> bool:
        format = choices.get(layer.name, Choice()).format("input")
        is_stored = all(name in graph.constants for name in layer.parameters)
        return is_stored and format is not None and isinstance(format.grid, Integer) and format.grid.bits <= 8

    return [
        node
        for node in graph.nodes
        if node.kind in COARSE_FORMS and choices.get(node.name, Choice()).coarse is None
        if (layers := reading_layers(graph, node)) and all(map(rounds_input, layers))
    ]


def with_coarse_errors(graph: Graph, activations: Iterable[Node]) -> tuple[Graph, dict[str, str]]:
    """Adds a value for each activation: what its coarse form would change in its layers' input."""
    builder, errors = Builder.extending(graph), {}
    for node in activations:
        builder.stand_for(f"{node.name}.coarse", node.origin)
        twin = builder.add(replace(coarse_form(node), name=builder.fresh_name(f"{node.name}.coarse")))
        error = builder.apply("sub", twin, node.name)
        if gate := _gate(graph, node):
            error = builder.apply("mul", *(error if name == node.name else name for name in gate.operands))
        errors[node.name] = error
    return builder.successor_to(graph, outputs={value: value for value in builder.producers}), errors


def output_power(graph: Graph, layer: Node, inputs: Sampled) -> float:
    """The power that these inputs give a layer's output, counted as it is in the layer's noise."""
    weight = graph.constants[layer.weight]
    if layer.has(Trait.WINDOWED):
        return float(inputs.counts @ np.square(inputs.rows, dtype=np.float64) @ channel_gains(layer, weight))
    return inputs.power(inputs.rows @ measured_part(weight).T)
