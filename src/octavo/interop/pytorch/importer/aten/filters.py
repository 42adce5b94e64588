"""Interpolation filters: an axis is read at fractional places, as a weighted sum of a few gathered *taps*."""

from __future__ import annotations

from octavo.graph.builder import Builder
from octavo.graph.ops.record import resized
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.elementwise import polynomial
from octavo.interop.pytorch.importer.aten.registry import along, as_value, count_from

CUBIC = -0.75  # PyTorch's usual choice of Keys' parameter, and ONNX's default


def clamped_index(b: Builder, place: str, length: Size) -> str:
    """The index of the element at a whole place, or else of the edge that it is past."""
    return b.apply("minimum", b.apply("maximum", b.convert(place, "int64"), 0), b.size_value(length - 1))


def is_inside(b: Builder, place: str, length: Size) -> str:
    return b.apply("and", b.apply("less_equal", 0, place), b.apply("less", place, as_value(b, length, "float32")))


def taps(b: Builder, sources: str, cubic: float | None = None) -> list[tuple[str, str]]:
    """The whole places around each source, and their weights: linear ones, or Keys' cubic with this parameter."""
    below = b.apply("floor", sources)
    past = b.apply("sub", sources, below)
    if cubic is None:
        return [(below, b.apply("sub", 1, past)), (b.apply("add", below, 1), past)]
    return [
        (b.apply("add", below, offset), _keys(b, b.apply("abs", b.apply("sub", past, offset)), cubic, offset in (0, 1)))
        for offset in (-1, 0, 1, 2)
    ]


def _keys(b: Builder, distance: str, a: float, inner: bool) -> str:
    """Keys' cubic in the distance, up to 1 or from 1 to 2."""
    return polynomial(b, distance, [a + 2, -(a + 3), 0, 1] if inner else [a, -5 * a, 8 * a, -4 * a])


def nearest_along(b: Builder, x: str, axis: int, sources: str) -> str:
    """Reads an axis at a vector of float places, each rounded down. The edges repeat."""
    return b.emit("gather", x, clamped_index(b, b.apply("floor", sources), b.shape(x)[axis]), axis=axis)


def interpolate_along(b: Builder, x: str, axis: int, sources: str, cubic: float | None = None) -> str:
    """Reads an axis at a vector of float places, with a linear or a cubic filter. The edges repeat."""
    rank, length = b.types[x].rank, b.shape(x)[axis]
    terms = [
        b.apply("mul", b.emit("gather", x, clamped_index(b, place, length), axis=axis), along(b, weight, axis, rank))
        for place, weight in taps(b, sources, cubic)
    ]
    return b.total(*terms)


def antialias_along(
    b: Builder,
    x: str,
    axis: int,
    sources: str,
    stride: str,
    most_stride: Size,
    cubic: float | None = None,
    excludes_outside: bool = True,
) -> str:
    """As `interpolate_along`, with a filter that widens with a stride over 1, and weights that are made to sum to 1.

    `most_stride` is at least the stride, and at least 1. Taps past an edge are left out, or else read the edge.
    """
    rank, length, (count,) = b.types[x].rank, b.shape(x)[axis], b.shape(sources)
    radius, width, sources = 1 if cubic is None else 2, b.apply("maximum", stride, 1), along(b, sources, 0, 2)
    first = b.apply("floor", b.apply("sub", sources, b.apply("mul", width, radius)))
    places = b.apply("add", first, b.convert(count_from(b, 1, 2 * radius * most_stride), "float32"))
    distance = b.apply("div", b.apply("abs", b.apply("sub", places, sources)), width)
    if cubic is None:
        weights = b.apply("sub", 1, distance)
    else:
        parts = (_keys(b, distance, cubic, inner) for inner in (True, False))
        weights = b.apply("where", b.apply("less", distance, 1), *parts)
    counted = b.apply("less", distance, radius)
    counted = b.apply("and", counted, is_inside(b, places, length)) if excludes_outside else counted
    weights = b.apply("where", counted, weights, 0.0)
    weights = along(b, b.apply("div", weights, b.reduce("sum", weights, 1)), axis, rank)
    terms = b.apply("mul", b.emit("gather", x, clamped_index(b, places, length), axis=axis), weights)
    return b.reshape(b.reduce("sum", terms, axis + 1), resized(b.shape(x), axis, count))
