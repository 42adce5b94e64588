"""Resizing and pixel shuffles.

Resizing works on one axis at a time. The places that it reads are computed in float32, in PyTorch's order, because
rounding decides which pixel is nearest.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import expect
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.filters import CUBIC, antialias_along, interpolate_along, nearest_along
from octavo.interop.pytorch.importer.aten.registry import as_value, count_from, handles

_ANTIALIASED_CUBIC = -0.5  # Keys' parameter, as Pillow has it
_SMALL_IMAGE = 128  # the height plus width up to which PyTorch uses its other kernel for nearest neighbours


def _stride(b: Builder, mode: str, out: Type, axis: int, before: Size, factor: float | None, corners: bool) -> str:
    """How far the input moves for each place in the result."""
    after = out.shape[axis]
    if corners and after == 1:
        return b.scalar(0, "float32")
    input_span, result_span = (as_value(b, length - int(corners), "float32") for length in (before, after))
    by_sizes = b.apply("div", input_span, b.apply("maximum", result_span, 1))
    if corners or not factor:
        return by_sizes
    # Some of PyTorch's kernels ignore the factor where an axis comes out as long as it was, or twice that.
    ignores = None
    if 1 < factor < 2 and mode in ("linear", "linear_aa", "cubic_aa"):
        ignores = b.apply("equal", by_sizes, 1)
    elif 1 < factor < 3 and factor != 2 and (mode, out.rank) == ("nearest", 4):
        is_small = b.apply("less_equal", b.size_value(out.shape[2] + out.shape[3]), _SMALL_IMAGE)
        ignores = b.apply("and", is_small, b.apply("equal", by_sizes, 1 / int(factor)))
    return b.scalar(1 / factor, "float32") if ignores is None else b.apply("where", ignores, by_sizes, 1 / factor)


def _resize_along(b: Builder, mode: str, out: Type, x: str, axis: int, factor: float | None, corners: bool) -> str:
    before, after = b.shape(x)[axis], out.shape[axis]
    stride = _stride(b, mode, out, axis, before, factor, corners)
    places = b.convert(count_from(b, 0, after), "float32")
    starts, centres = b.apply("mul", places, stride), b.apply("mul", b.apply("add", places, 0.5), stride)
    if mode.startswith("nearest"):
        return nearest_along(b, x, axis, starts if mode == "nearest" else centres)
    sources = b.apply("sub", centres, 0.5)
    if mode.endswith("_aa"):
        most_stride = sizes.apply("floordiv", before, sizes.apply("max", after - int(corners), 1)) + 1
        return antialias_along(
            b, x, axis, sources, stride, most_stride, _ANTIALIASED_CUBIC if "cubic" in mode else None
        )
    sources = starts if corners else sources
    if mode == "cubic":
        return interpolate_along(b, x, axis, sources, CUBIC)
    return interpolate_along(b, x, axis, b.apply("maximum", sources, 0))


def _interpolate(mode: str, b: Builder, out: Type, x: str, _size: Any, *options: Any) -> str:
    """Upsampling. `options` are align_corners, where the mode has it, and the factors, in a list or one by one."""
    expect(out.dtype == "float32" or mode.startswith("nearest"), "on integers")
    corners, *factors = (False, *options) if mode.startswith("nearest") else options
    factors = [*(factors[0] if factors and isinstance(factors[0], Sequence) else factors), *[None] * out.rank]
    for axis in reversed(range(2, out.rank)):
        factor = factors[axis - 2]
        if b.shape(x)[axis] != out.shape[axis] or factor not in (None, 1):
            x = _resize_along(b, mode, out, x, axis, factor, corners)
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
