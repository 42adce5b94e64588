"""`grid_sample`, which reads an image at the places that a grid gives, from -1 to 1 along each axis."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.filters import CUBIC, clamped_index, is_inside, taps
from octavo.interop.pytorch.importer.aten.registry import along, as_value, handles

_MODES, _PADDINGS = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")


class _Tap(NamedTuple):
    place: str
    weight: str


def grid_sample(b: Builder, x: str, grid: str, mode: str, padding: str, corners: bool) -> str:
    """Samples [batch, channels, ...] at [batch, ..., axes], whose coordinates name the last axis first.

    The mode is "linear", "nearest" or "cubic", and the padding "zeros", "border" or "reflection".
    """
    batch, _, *lengths = b.shape(x)
    rank = b.types[grid].rank
    pixels = b.transpose(x, (0, *range(2, len(lengths) + 2), 1))
    by_axis = [
        _taps_along(b, b.slice(grid, rank - 1, len(lengths) - 1 - axis, 1), length, mode, padding, corners)
        for axis, length in enumerate(lengths)
    ]
    samples, terms = along(b, b.range(batch), 0, rank - 1), []
    for corner in itertools.product(*by_axis):
        places = [(tap.place, length) for tap, length in zip(corner, lengths, strict=True)]
        indices = [b.reshape(clamped_index(b, *place), b.shape(grid)[:-1]) for place in places]
        weight = functools.reduce(functools.partial(b.apply, "mul"), (tap.weight for tap in corner))
        picked = b.emit("gather", pixels, samples, *indices, axis=0)
        if padding == "zeros":
            inside = functools.reduce(functools.partial(b.apply, "and"), (is_inside(b, *place) for place in places))
            picked = b.apply("where", inside, picked, 0.0)
        terms.append(b.apply("mul", picked, weight))
    return b.transpose(b.total(*terms), (0, rank - 1, *range(1, rank - 1)))


def _taps_along(b: Builder, coordinates: str, length: Size, mode: str, padding: str, corners: bool) -> list[_Tap]:
    span, last = as_value(b, length - int(corners), "float32"), as_value(b, length - 1, "float32")
    margin = 0.0 if corners else 0.5
    sources = b.apply("sub", b.apply("mul", b.apply("add", coordinates, 1), b.apply("mul", span, 0.5)), margin)

    def padded(place: str) -> str:
        if padding == "reflection":
            period, distance = (
                b.apply("maximum", b.apply("mul", span, 2), 1),
                b.apply("abs", b.apply("add", place, margin)),
            )
            phase = b.apply("sub", distance, b.apply("mul", b.apply("floor", b.apply("div", distance, period)), period))
            place = b.apply("sub", b.apply("minimum", phase, b.apply("sub", period, phase)), margin)
        return place if padding == "zeros" else b.apply("minimum", b.apply("maximum", place, 0), last)

    if mode == "nearest":
        return [_Tap(b.apply("round", padded(sources)), b.scalar(1, "float32"))]
    if mode == "cubic":
        return [_Tap(padded(place), weight) for place, weight in taps(b, sources, CUBIC)]
    return [_Tap(place, weight) for place, weight in taps(b, padded(sources))]


@handles("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sampler(b: Builder, out: Type, x: str, grid: str, mode: int, padding: int, corners: bool) -> str:
    return grid_sample(b, x, grid, _MODES[mode], _PADDINGS[padding], corners)
