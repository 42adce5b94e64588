"""Sorting and top-k. The sort is stable, so the first of equal elements wins."""

from __future__ import annotations

from typing import Any

from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.interop.pytorch.importer.aten.movement import take_along
from octavo.interop.pytorch.importer.aten.registry import axis_of, common_dtype, handles


def _first_in_order(b: Builder, out: Type, x: str, dim: int, descending: bool) -> list[str]:
    """As many elements as the result holds, and their places."""
    x = b.with_rank(x, max(out.rank, 1))
    axis = axis_of(b, x, dim)
    order = b.emit("argsort", b.swap_axes(b.convert(x, common_dtype(b, [x, 0])), axis, -1), descending=bool(descending))
    places = b.swap_axes(b.slice(order, b.types[x].rank - 1, 0, (out.shape or (1,))[axis]), axis, -1)
    return [b.reshape(take_along(b, x, axis, places), out.shape), b.reshape(places, out.shape)]


@handles("sort")
def _sort(b: Builder, out: list[Type], x: str, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _first_in_order(b, out[0], x, dim, descending)


@handles("argsort")
def _argsort(b: Builder, out: Type, x: str, dim: int = -1, descending: bool = False, stable: Any = None) -> str:
    return _first_in_order(b, out, x, dim, descending)[1]


@handles("topk")
def _topk(b: Builder, out: list[Type], x: str, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _first_in_order(b, out[0], x, dim, largest)
