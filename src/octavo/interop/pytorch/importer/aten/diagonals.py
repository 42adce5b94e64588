"""Diagonals, and other strided views."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.registry import along, axis_of, count_from, handles
from octavo.interop.pytorch.importer.aten.scattering import put


def _last_two(b: Builder, x: str, *dims: int) -> list[int]:
    """The order of axes that puts two last."""
    axes = [axis_of(b, x, dim) for dim in dims]
    return [*(axis for axis in range(b.types[x].rank) if axis not in axes), *axes]


def _diagonal_places(b: Builder, offset: int, length: Size) -> list[str]:
    return [count_from(b, max(start, 0), length) for start in (-offset, offset)]


@handles("diagonal diagonal_copy")
def _diagonal(b: Builder, out: Type, x: str, offset: int = 0, dim1: int = 0, dim2: int = 1) -> str:
    matrices = b.transpose(x, _last_two(b, x, dim1, dim2))
    return b.emit("gather", matrices, *_diagonal_places(b, offset, out.shape[-1]), axis=out.rank - 1)


@handles("diagonal_scatter")
def _diagonal_scatter(b: Builder, out: Type, x: str, part: str, offset: int = 0, dim1: int = 0, dim2: int = 1) -> str:
    order, places = _last_two(b, x, dim1, dim2), _diagonal_places(b, offset, b.shape(part)[-1])
    changed = put(b, b.transpose(x, order), out.rank - 2, places, b.convert(part, out.dtype))
    return b.transpose(changed, [order.index(axis) for axis in range(out.rank)])


def _strided_places(b: Builder, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None) -> str:
    places = b.size_value(offset or 0)
    for axis, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        places = b.apply(
            "add", places, along(b, b.apply("mul", b.range(length), b.size_value(stride)), axis, len(shape))
        )
    return places


@handles("as_strided")
def _as_strided(
    b: Builder, out: Type, x: str, shape: list[Size], strides: list[Size], offset: Size | None = None
) -> str:
    flat = b.reshape(x, (sizes.product(b.shape(x)),))
    return b.emit("gather", flat, _strided_places(b, shape, strides, offset), axis=0)


@handles("as_strided_scatter")
def _as_strided_scatter(
    b: Builder, out: Type, x: str, part: str, shape: list[Size], strides: list[Size], offset: Size | None = None
) -> str:
    flat = b.reshape(x, (sizes.product(out.shape),))
    return b.reshape(put(b, flat, 0, [_strided_places(b, shape, strides, offset)], part), out.shape)
