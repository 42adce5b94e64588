"""Max pools that also give the place of each maximum, as unpooling needs it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import resized
from octavo.interop.pytorch.importer.aten.movement import take_along
from octavo.interop.pytorch.importer.aten.reductions import first_place_of
from octavo.interop.pytorch.importer.aten.registry import along, handles
from octavo.interop.pytorch.importer.aten.windows import adaptive_pool, adaptive_reach, max_pool, window_of


def _places_of_largest(b: Builder, x: str, windows: Sequence[str]) -> str:
    """Each window's first maximum, as a flat place in its image. `windows` has, by axis, the places that each reads."""
    rank = b.types[x].rank
    image = b.shape(x)[-len(windows) :]
    places = b.broadcast(b.reshape(b.range(sizes.product(image)), image), b.shape(x))
    for axis, window in zip(reversed(range(rank)), reversed(windows), strict=False):
        shape = resized(b.shape(x), axis, b.shape(window)[0])
        x, places = (b.emit("gather", value, window, axis=axis) for value in (x, places))
        best = first_place_of("max", b, Type("int64", resized(b.shape(x), axis + 1, 1)), x, axis + 1)
        x, places = (b.reshape(take_along(b, value, axis + 1, best), shape) for value in (x, places))
    return places


def _max_pool(
    axes: int,
    b: Builder,
    out: list[Type],
    x: str,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[str]:
    window, windows = window_of(axes, kernel, stride, padding, dilation, ceil_mode), []
    settings = (window[name] for name in ("kernel", "stride", "before", "dilation"))
    for length, count, size, step, before, gap in zip(b.shape(x)[-axes:], out[0].shape[-axes:], *settings, strict=True):
        # A tap in the padding repeats the nearest one inside.
        starts = along(b, b.range(count, -before, step), 0, 2)
        first = b.apply("neg", b.apply("floor_div", starts, gap))
        last = b.apply("floor_div", b.apply("sub", b.size_value(length - 1), starts), gap)
        taps = b.apply("minimum", b.apply("maximum", b.range(size), first), last)
        windows.append(b.apply("add", starts, b.apply("mul", taps, gap)))
    largest = max_pool(axes, b, out[0], x, kernel, stride, padding, dilation, ceil_mode)
    return [largest, _places_of_largest(b, x, windows)]


def _adaptive_max_pool(axes: int, b: Builder, out: list[Type], x: str, *_: Any) -> list[str]:
    sides = zip(b.shape(x)[-axes:], out[0].shape[-axes:], strict=True)
    windows = [b.apply("minimum", *adaptive_reach(b, length, count)) for length, count in sides]
    return [adaptive_pool(axes, "max", b, out[0], x), _places_of_largest(b, x, windows)]


for _axes in (1, 2, 3):
    handles(f"max_pool{_axes}d_with_indices")(functools.partial(_max_pool, _axes))
    handles(f"adaptive_max_pool{_axes}d")(functools.partial(_adaptive_max_pool, _axes))
