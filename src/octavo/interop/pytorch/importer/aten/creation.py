"""Operators that make tensors."""

from __future__ import annotations

import functools
from typing import Any

from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.sizes import Expression, Size
from octavo.interop.pytorch.importer.aten.elementwise import call_function
from octavo.interop.pytorch.importer.aten.registry import as_value, handles


def filled(b: Builder, out: Type, value: Any) -> str:
    return b.broadcast(as_value(b, value, out.dtype), out.shape)


handles("zeros zeros_like new_zeros empty empty_like new_empty")(lambda b, out, *_, **__: filled(b, out, 0))
handles("ones ones_like new_ones")(lambda b, out, *_, **__: filled(b, out, 1))
handles("full full_like fill")(lambda b, out, _shape, value, **_: filled(b, out, value))
handles("new_full")(lambda b, out, _x, _shape, value, **_: filled(b, out, value))
handles("scalar_tensor")(lambda b, out, value, **_: filled(b, out, value))


@handles("arange")
def _arange(b: Builder, out: Type, *bounds: Any, **_: Any) -> str:
    start, step = (0 if len(bounds) == 1 else bounds[0]), (bounds[2] if len(bounds) == 3 else 1)
    if isinstance(start, int | Expression) and isinstance(step, int):
        return b.convert(b.range(out.shape[0], start, step), out.dtype)
    return call_function("add", b, out, call_function("mul", b, out, b.range(out.shape[0]), step), start)


def _triangle(lower: bool, b: Builder, out: Type, x: str, diagonal: Size = 0) -> str:
    rows, columns = out.shape[-2:]
    row, column = b.reshape(b.range(rows, diagonal), (rows, 1)), b.reshape(b.range(columns), (1, columns))
    return b.apply("where", b.apply("less_equal", *((column, row) if lower else (row, column))), x, 0)


handles("tril")(functools.partial(_triangle, True))
handles("triu")(functools.partial(_triangle, False))
