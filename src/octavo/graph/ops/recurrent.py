"""The part of an LSTM, a GRU or a plain recurrent layer that must go a step at a time.

`gates` [batch, steps, gates * width] are the input's part of each gate, in PyTorch's order. `start` [batch, state]
has the hidden values, and for an LSTM then its cells. The result has each step's hidden values, and for an LSTM the
last cells as one step more.
"""

from __future__ import annotations

import numpy as np

from octavo.errors import unknown
from octavo.graph.ir import Array, Trait, Type
from octavo.graph.ops.elementwise import elementwise
from octavo.graph.ops.record import expect, expect_floats, op

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def _infer(gates: Type, weight: Type, bias: Type, start: Type, *, cell: str, reverse: bool) -> Type:
    expect_floats(gates, weight, bias, start)
    if cell not in GATES:
        raise unknown("cell", cell, GATES)
    width = weight.shape[-1] if weight.rank == 2 else None
    expect(isinstance(width, int) and width > 0 and gates.rank == 3, f"{gates} and {weight} are no sequence and matrix")
    assert isinstance(width, int)
    fits = gates.shape[2:] == weight.shape[:1] == bias.shape == (GATES[cell] * width,)
    expect(
        fits and start.shape == (gates.shape[0], width * (1 + (cell == "lstm"))), f"its operands do not fit the {cell}"
    )
    return Type("float32", (gates.shape[0], gates.shape[1] + int(cell == "lstm"), width))


def _next_state(cell: str, given: Array, recurring: Array, last: Array) -> Array:
    def sigmoid(x: Array) -> Array:
        return elementwise(x, function="sigmoid")

    if cell == "lstm":
        admit, keep, fresh, show = np.split(given + recurring, 4, axis=1)
        cells = sigmoid(keep) * last[:, fresh.shape[1] :] + sigmoid(admit) * np.tanh(fresh)
        return np.concatenate([sigmoid(show) * np.tanh(cells), cells], axis=1)
    if cell == "gru":
        width = last.shape[1]
        reset, keep = np.split(sigmoid((given + recurring)[:, : 2 * width]), 2, axis=1)
        fresh = np.tanh(given[:, 2 * width :] + reset * recurring[:, 2 * width :])
        return fresh + keep * (last - fresh)
    return elementwise(given + recurring, function=cell)


@op(
    "recurrent",
    "gates weight bias start",
    _infer,
    lambda axis, *_, **__: None if axis else [0, None, None, 0],
    {"cell": "str", "reverse": "bool"},
    "weight output",
    traits=Trait.LAYER | Trait.WEIGHTED,
    defaults={"reverse": False},
)
def recurrent(gates: Array, weight: Array, bias: Array, start: Array, *, cell: str, reverse: bool) -> Array:
    (batch, steps, _), width, state = gates.shape, weight.shape[1], start
    hidden = np.empty((batch, steps, width), np.float32)
    for step in range(steps)[:: -1 if reverse else 1]:
        state = _next_state(cell, gates[:, step], state[:, :width] @ weight.T + bias, state)
        hidden[:, step] = state[:, :width]
    return np.concatenate([hidden, state[:, None, width:]], axis=1) if cell == "lstm" else hidden
