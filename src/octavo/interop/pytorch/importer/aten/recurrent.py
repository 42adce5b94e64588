"""LSTM, GRU and plain recurrent layers: a linear layer on all the steps at once, and then our recurrent primitive."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import expect
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.registry import handles


def run_direction(
    b: Builder, cell: str, x: str, parameters: Sequence[str | None], start: Sequence[str], reverse: bool
) -> list[str]:
    """Runs one direction on x [batch, steps, features]. Gives the hidden values, then each part of the last state.

    The parameters are the input's and the state's weights, their biases, and an LSTM's projection.
    """
    expect(all(name is None or name in b.constants for name in parameters), "with weights that are computed")
    input_weight, state_weight, input_bias, state_bias, projection = parameters
    assert state_weight is not None
    gates = b.emit("linear", x, input_weight, input_bias)
    batch, steps, gate_width = b.shape(gates)
    first, last = (steps - 1, 0) if reverse else (0, steps - 1)
    if projection:  # the state is kept before its projection, which the first step's has had already
        is_first = b.reshape(b.apply("equal", b.range(steps), b.size_value(first)), (steps, 1))
        carried = b.reshape(b.emit("linear", start[0], state_weight, None), (batch, 1, gate_width))
        gates = b.apply("add", gates, b.apply("where", is_first, carried, 0.0))
        start = [b.filled(0, "float32", b.shape(start[1])), start[1]]
        state_weight = b.constant(b.constants[state_weight] @ b.constants[projection], f"{state_weight}:projected")
    state_bias = state_bias or b.constant(np.zeros(sizes.evaluate(gate_width, {}), np.float32))
    begun = b.emit("concat", *start, axis=1) if start[1:] else start[0]
    states = b.emit("recurrent", gates, state_weight, state_bias, begun, cell=cell, reverse=reverse)
    hidden = b.slice(states, 1, 0, steps)
    hidden = b.emit("linear", hidden, projection, None) if projection else hidden

    def at(sequence: str, step: Size) -> str:
        return b.reshape(b.slice(sequence, 1, step, 1), (batch, b.shape(sequence)[2]))

    return [hidden, at(hidden, last), *[at(states, steps) for _ in start[1:]]]


def _layers(cell: str, b: Builder, out: list[Type], x: str, start: Any, flat: list[str], *settings: Any) -> list[str]:
    has_biases, layers, dropout, train, bidirectional, batch_first = settings
    expect(not (train and dropout), "in training mode, which is random")
    starts, directions = start if isinstance(start, list | tuple) else [start], 1 + bidirectional
    each = len(flat) // (layers * directions)
    x, ends = x if batch_first else b.swap_axes(x, 0, 1), []
    for layer in range(layers):
        found = []
        for place in range(layer * directions, (layer + 1) * directions):
            parameters: list[str | None] = list(flat[place * each : (place + 1) * each])
            parameters[2:2] = [] if has_biases else [None, None]
            begun = [b.reshape(b.slice(part, 0, place, 1), b.shape(part)[1:]) for part in starts]
            found.append(run_direction(b, cell, x, [*parameters, None][:5], begun, reverse=bool(place % directions)))
        x = b.emit("concat", *(results[0] for results in found), axis=2) if bidirectional else found[0][0]
        ends += [results[1:] for results in found]
    stacked = [b.emit("concat", *(b.with_rank(part, 3) for part in parts), axis=0) for parts in zip(*ends, strict=True)]
    return [x if batch_first else b.swap_axes(x, 0, 1), *stacked]


for _name, _cell in (("lstm", "lstm"), ("gru", "gru"), ("rnn_tanh", "tanh"), ("rnn_relu", "relu")):
    handles(f"{_name}.input")(functools.partial(_layers, _cell))
