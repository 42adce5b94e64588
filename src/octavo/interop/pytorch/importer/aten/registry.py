"""The table of handlers, and what they share.

A handler takes the builder, the result's type (a list of them for several results) and the operator's own
arguments, in which a tensor is a value's name and a size is an int or an expression.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from octavo.graph.builder import Builder
from octavo.graph.ir import OPS, Op, Type
from octavo.graph.sizes import Expression, Size

Handler = Callable[..., Any]
HANDLERS: dict[str, Handler] = {}

WIDTH = {"bool": 0, "int64": 1, "float32": 2}


def handles(names: str) -> Callable[[Handler], Handler]:
    """Registers a handler for ATen operators. A name covers all of an operator's overloads, unless it names one."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def as_value(b: Builder, x: Any, dtype: str) -> str:
    """A tensor, size or number as a value of this dtype."""
    if isinstance(x, Expression):
        x = b.size_value(x)
    return b.convert(x, dtype) if isinstance(x, str) else b.scalar(x, dtype)


def common_dtype(b: Builder, operands: Sequence[Any]) -> str:
    def dtype(x: Any) -> str:
        return b.dtype(x) if isinstance(x, str) else {bool: "bool", float: "float32"}.get(type(x), "int64")

    return max(map(dtype, operands), key=WIDTH.__getitem__)


def axis_of(b: Builder, x: str, dim: int) -> int:
    return dim % max(1, b.types[x].rank)


def along(b: Builder, vector: str, axis: int, rank: int) -> str:
    """A vector that broadcasts along one axis of a value of this rank."""
    return b.reshape(vector, (*b.shape(vector), *[1] * (rank - axis - 1)))


def count_from(b: Builder, start: Size, length: Size, step: int = 1) -> str:
    """A range, as a constant where it can be, so that what is computed from it is folded too."""
    if isinstance(start, int) and isinstance(length, int):
        return b.shared_constant(start + step * np.arange(length, dtype=np.int64), "places")
    return b.range(length, start, step)


def _as_recorded(op: Op, b: Builder, out: Type, x: str, *arguments: Any, **named: Any) -> str:
    """The handler of a primitive whose record names its ATen operator. The input takes the result's dtype."""
    given = {**op.defaults, **dict(zip([*op.places, *op.attributes][1:], arguments, strict=False)), **named}
    if "axis" in op.attributes:
        given["axis"] = axis_of(b, x, given["dim" if "dim" in given else "axis"])
    others = [given.get(name) for name in list(op.places)[1:]]
    return b.emit(op.name, b.convert(x, out.dtype), *others, **{name: given[name] for name in op.attributes})


HANDLERS.update({op.aten: functools.partial(_as_recorded, op) for op in OPS.values() if op.aten})
