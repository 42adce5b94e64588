"""What each primitive is in PyTorch. Operands arrive cast, and sizes as numbers or rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from octavo.graph.ir import OPS, Op
from octavo.graph.ops.elementwise import FUNCTIONS
from octavo.interop.pytorch.fx.table import Global, Ref, Table
from octavo.interop.pytorch.fx.windows import conv, pool

F = "torch.nn.functional"

_FUNCTIONS = {
    "floor_div": "torch.floor_divide",
    "equal": "torch.eq",
    **{name: f"torch.logical_{name}" for name in ("and", "or", "not")},
    **{name: f"{F}.{name}" for name in ("relu", "silu", "hardswish")},
}
# dmx-compressor's table lists these, though they do nothing in inference.
_EMBEDDING_OPTIONS: dict[str, Any] = {
    "padding_idx": None,
    "max_norm": None,
    "norm_type": 2.0,
    "scale_grad_by_freq": False,
    "sparse": False,
}


def _elementwise(table: Table, *operands: Ref, function: str) -> Ref:
    if function in ("gelu", "gelu_tanh"):
        return table.call(f"{F}.gelu", *operands, approximate="none" if function == "gelu" else "tanh")
    if exact := FUNCTIONS[function].approximates:
        return table.call("octavo.coarse", *operands, exact, name=function)
    if function.startswith("round_"):
        narrow = table.add("call_method", "to", *operands, Global(f"torch.{function.removeprefix('round_')}"))
        return table.add("call_method", "to", narrow, Global("torch.float32"))
    name = "output" if function == "add" else None
    return table.call(_FUNCTIONS.get(function, f"torch.{function}"), *operands, name=name)


def _embedding(table: Table, ids: Ref, weight: Ref, gain: Ref | None, *, rotated: bool) -> Ref:
    assert not rotated
    rows = table.call(f"{F}.embedding", ids, weight, **_EMBEDDING_OPTIONS)
    return rows if gain is None else table.call("torch.mul", rows, gain)


def _norm(table: Table, x: Ref, gain: Ref, shift: Ref, *, shape: Ref, epsilon: Ref, centre: bool) -> Ref:
    if centre:
        return table.call(f"{F}.layer_norm", x, shape, gain, shift, epsilon, name="ln")
    return table.call("torch.add", table.call(f"{F}.rms_norm", x, shape, gain, epsilon), shift)


def _slice(table: Table, x: Ref, *, axis: int, start: Any, length: Any, step: int) -> Ref:
    if step != 1:
        return table.call("torch.index_select", x, axis, _range(table, start=start, length=length, step=step))
    return table.call("torch.narrow", x, axis, start, length)


def _range(table: Table, *, start: Any, length: Any, step: int) -> Ref:
    counts = table.call("torch.arange", length)
    counts = counts if step == 1 else table.call("torch.mul", counts, step)
    return counts if start == 0 else table.call("torch.add", counts, start)


def _reduce(table: Table, x: Ref, *, axis: int, reduction: str) -> Ref:
    return table.call("torch.sum" if reduction == "sum" else f"torch.a{reduction}", x, axis, keepdim=True)


def _scatter(table: Table, x: Ref, index: Ref, updates: Ref, *, axis: int, reduction: str) -> Ref:
    if reduction in ("replace", "sum"):
        return table.call("torch.scatter_add" if reduction == "sum" else "torch.scatter", x, axis, index, updates)
    return table.call(
        "torch.scatter_reduce", x, axis, index, updates, "prod" if reduction == "prod" else f"a{reduction}"
    )


def _recurrent(table: Table, gates: Ref, weight: Ref, bias: Ref, start: Ref, *, cell: str, reverse: bool) -> Ref:
    """PyTorch's layer, with an identity for the input's weight, which has been applied already."""
    call, count = table.call, 2 if cell == "lstm" else 1
    parts = call("torch.chunk", call("torch.unsqueeze", start, 0), count, 2)
    state = [call("torch.clone", call("operator.getitem", parts, place)) for place in range(count)]
    parameters = [call("torch.diag", call("torch.ones_like", bias)), weight, call("torch.zeros_like", bias), bias]
    function = f"torch.{cell}" if cell in ("lstm", "gru") else f"torch.rnn_{cell}"
    gates = call("torch.flip", gates, [1]) if reverse else gates
    found = call(function, gates, state if state[1:] else state[0], parameters, True, 1, 0.0, False, False, True)
    hidden = call("operator.getitem", found, 0)
    hidden = call("torch.flip", hidden, [1]) if reverse else hidden
    if cell != "lstm":
        return hidden
    return call("torch.cat", (hidden, call("torch.transpose", call("operator.getitem", found, 2), 0, 1)), 1)


def _as_recorded(op: Op, table: Table, *operands: Ref | None, **attrs: Any) -> Ref:
    return table.call(f"torch.{op.aten}", *operands, *(attrs[name] for name in op.attributes))


CALLS: dict[str, Callable[..., Ref]] = {
    **{name: functools.partial(_as_recorded, op) for name, op in OPS.items() if op.aten},
    "argsort": lambda table, x, descending: table.call("torch.argsort", x, dim=-1, descending=descending, stable=True),
    "broadcast": lambda table, x, shape: table.call("torch.broadcast_to", x, shape),
    "concat": lambda table, *parts, axis: table.call("torch.cat", parts, axis),
    "conv": conv,
    "convert": lambda table, x, dtype: table.add("call_method", "to", x, Global(f"torch.{dtype}")),
    "dropout": lambda table, x, p: table.call(f"{F}.dropout", x, p=p, training=False, inplace=False),
    "elementwise": _elementwise,
    "embedding": _embedding,
    "gather": lambda table, x, *indices, axis: table.call("operator.getitem", x, (*[slice(None)] * axis, *indices)),
    "identity": lambda table, x: x,
    "linear": lambda table, *operands: table.call(f"{F}.linear", *operands, name="_output"),
    "matmul": lambda table, *operands: table.call("torch.matmul", *operands, name="output"),
    "norm": _norm,
    "pool": pool,
    "range": _range,
    "recurrent": _recurrent,
    "reduce": _reduce,
    "reshape": lambda table, x, shape: table.call("torch.reshape", x, shape),
    "scatter": _scatter,
    "slice": _slice,
    "softmax": lambda table, x: table.call(f"{F}.softmax", x, dim=-1),
    "transpose": lambda table, x, order: table.call("torch.permute", x, order),
}
