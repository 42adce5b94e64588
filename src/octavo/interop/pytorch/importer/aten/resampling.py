"""Interpolation and pixel shuffles.

Interpolation works on one axis at a time, as a weighted sum of a few gathered *taps*. Their places are computed in
float32, in PyTorch's order, because rounding decides which pixel is nearest.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Type
from octavo.graph.ops.record import expect
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.registry import along, as_value, count_from, handles

_CUBIC, _ANTIALIASED_CUBIC = -0.75, -0.5  # PyTorch's choices of Keys' parameter


class _Axis:
    """Gives the taps that take an axis from `before` places to `after`, each as its indices and its weights."""

    def __init__(self, b: Builder, before: Size, after: Size, factor: float | None, corners: bool) -> None:
        self.b, self.before, self.after, self.corners = b, before, after, corners
        self.places = b.convert(count_from(b, 0, after), "float32")
        if factor and not corners:
            self.stride = b.scalar(1 / factor, "float32")
        else:
            spans = (as_value(b, length - int(corners), "float32") for length in (before, after))
            self.stride = b.apply("div", next(spans), b.apply("maximum", next(spans), 1))

    def _index(self, place: str, offset: int = 0) -> str:
        b = self.b
        index = b.apply("maximum", b.apply("add", b.convert(b.apply("floor", place), "int64"), offset), 0)
        return b.apply("minimum", index, b.size_value(self.before - 1))

    def _centres(self) -> str:
        return self.b.apply("mul", self.b.apply("add", self.places, 0.5), self.stride)

    def _sources(self) -> str:
        b = self.b
        return b.apply("mul", self.places, self.stride) if self.corners else b.apply("sub", self._centres(), 0.5)

    def nearest(self) -> list[tuple[str, str | None]]:
        return [(self._index(self.b.apply("mul", self.places, self.stride)), None)]

    def nearest_exact(self) -> list[tuple[str, str | None]]:
        return [(self._index(self._centres()), None)]

    def linear(self) -> list[tuple[str, str | None]]:
        b, source = self.b, self.b.apply("maximum", self._sources(), 0)
        past = b.apply("sub", source, b.apply("floor", source))
        return [(self._index(source), b.apply("sub", 1, past)), (self._index(source, 1), past)]

    def cubic(self) -> list[tuple[str, str | None]]:
        b, source = self.b, self._sources()
        past = b.apply("sub", source, b.apply("floor", source))

        def weight(offset: int) -> str:
            distance = b.apply("abs", b.apply("sub", past, offset))
            first, *others = _keys(_CUBIC, inner=offset in (0, 1))
            total = b.scalar(first, "float32")
            for coefficient in others:
                total = b.apply("add", b.apply("mul", total, distance), coefficient)
            return total

        return [(self._index(source, offset), weight(offset)) for offset in (-1, 0, 1, 2)]


def _keys(a: float, inner: bool) -> list[float]:
    """Keys' cubic in the distance, up to 1 or from 1 to 2, with the highest power first."""
    return [a + 2, -(a + 3), 0, 1] if inner else [a, -5 * a, 8 * a, -4 * a]


def _triangle(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)


def _cubic(distance: Array) -> Array:
    inner, outer = (np.polyval(_keys(_ANTIALIASED_CUBIC, inner), distance) for inner in (True, False))
    return np.where(distance < 1, inner, np.where(distance < 2, outer, 0))


def _taps(
    b: Builder, mode: str, before: Size, after: Size, factor: float | None, corners: bool
) -> Sequence[tuple[str, str | None]]:
    if not mode.endswith("_aa"):
        taps: Sequence[tuple[str, str | None]] = getattr(_Axis(b, before, after, factor, corners), mode)()
        return taps
    expect(isinstance(before, int) and isinstance(after, int), "along an axis of varying size")
    assert isinstance(before, int) and isinstance(after, int)
    stride = (before - 1) / (after - 1) if corners and after > 1 else 0 if corners else 1 / (factor or after / before)
    centres, width = stride * (np.arange(after) + 0.5), max(stride, 1)
    # The kernel widens with the stride, and is cut off at the edges.
    radius, kernel = (width, _triangle) if mode == "linear_aa" else (2 * width, _cubic)
    indices = np.floor(centres - radius + 0.5).astype(np.int64) + np.arange(int(2 * radius) + 1)[:, None]
    weights = kernel(np.abs(indices + 0.5 - centres) / width) * ((indices >= 0) & (indices < before))
    weights = (weights / weights.sum(axis=0)).astype(np.float32)
    return list(zip(map(b.constant, indices.clip(0, before - 1)), map(b.constant, weights), strict=True))


def _interpolate(mode: str, b: Builder, out: Type, x: str, _size: Any, *options: Any) -> str:
    """Upsampling. `options` are align_corners, where the mode has it, and the factors, in a list or one by one."""
    expect(out.dtype == "float32" or mode.startswith("nearest"), "on integers")
    corners, *factors = (False, *options) if mode.startswith("nearest") else options
    factors = [*(factors[0] if factors and isinstance(factors[0], Sequence) else factors), *[None] * out.rank]
    for axis in reversed(range(2, out.rank)):
        before, after, factor = b.shape(x)[axis], out.shape[axis], factors[axis - 2]
        if before == after and not (mode == "cubic" and factor):
            continue
        terms = []
        for index, weight in _taps(b, mode, before, after, factor, corners):
            picked = b.emit("gather", x, index, axis=axis)
            terms.append(picked if weight is None else b.apply("mul", picked, along(b, weight, axis, out.rank)))
        x = functools.reduce(functools.partial(b.apply, "add"), terms)
    return x


for _mode, _names in {
    "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "nearest_exact": "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    "linear": "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    "cubic": "upsample_bicubic2d",
    "linear_aa": "_upsample_bilinear2d_aa",
    "cubic_aa": "_upsample_bicubic2d_aa",
}.items():
    handles(_names)(functools.partial(_interpolate, _mode))


@handles("pixel_shuffle")
def _pixel_shuffle(b: Builder, out: Type, x: str, factor: int) -> str:
    parts = (sizes.product(out.shape[:-3]), out.shape[-3], factor, factor, *b.shape(x)[-2:])
    return b.reshape(b.transpose(b.reshape(x, parts), (0, 1, 4, 2, 5, 3)), out.shape)


@handles("pixel_unshuffle")
def _pixel_unshuffle(b: Builder, out: Type, x: str, factor: int) -> str:
    parts = (sizes.product(out.shape[:-3]), b.shape(x)[-3], out.shape[-2], factor, out.shape[-1], factor)
    return b.reshape(b.transpose(b.reshape(x, parts), (0, 1, 3, 5, 2, 4)), out.shape)
