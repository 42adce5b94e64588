"""Resize and GridSample.

Places are computed in float32 and in ONNX Runtime's order, because rounding decides which element is nearest.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ops.record import expect
from octavo.graph.sizes import Size
from octavo.interop.onnx.importer.call import Call, Translator
from octavo.interop.onnx.importer.values import Values
from octavo.interop.pytorch.importer.aten import filters
from octavo.interop.pytorch.importer.aten.grid_sampling import grid_sample
from octavo.interop.pytorch.importer.aten.registry import along, as_value, count_from

_CROP = "tf_crop_and_resize"
_PLACINGS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", _CROP)


@dataclass(frozen=True)
class _Method:
    mode: str
    placing: str
    rounding: str
    cubic_coefficient: float
    antialias: bool
    excludes_outside: bool
    outside_value: float


@dataclass(frozen=True)
class _Axis:
    axis: int
    before: Size
    after: Size
    factor: float | None  # if it is not just the ratio of the two
    crop: tuple[float, float]

    def scale(self, b: Builder) -> str:
        if self.factor is not None:
            return b.scalar(self.factor, "float32")
        return b.apply("div", as_value(b, self.after, "float32"), as_value(b, self.before, "float32"))

    @property
    def most_stride(self) -> Size:
        if self.factor is not None:
            return math.ceil(1 / self.factor)
        return sizes.apply("floordiv", self.before + self.after - 1, self.after)


def _sources(b: Builder, placing: str, axis: _Axis) -> str:
    """The place in the input that each place in the result stands at."""
    places = b.convert(count_from(b, 0, axis.after), "float32")
    before, after = (as_value(b, length, "float32") for length in (axis.before, axis.after))
    scale = axis.scale(b)
    if placing == "asymmetric":
        return b.apply("div", places, scale)
    centres = b.apply("sub", b.apply("div", b.apply("add", places, 0.5), scale), 0.5)
    if placing == "half_pixel":
        return centres
    if placing == "tf_half_pixel_for_nn":
        return b.apply("div", b.apply("add", places, 0.5), scale)
    if placing == "half_pixel_symmetric":
        kept = b.apply("div", after, b.apply("mul", scale, before))
        return b.apply("add", b.apply("mul", b.apply("div", before, 2), b.apply("sub", 1, kept)), centres)
    is_single, last = b.apply("equal", after, 1), b.apply("sub", before, 1)
    if placing == "pytorch_half_pixel":
        return b.apply("where", is_single, 0.0, centres)
    (start, end), gaps = axis.crop, b.apply("maximum", b.apply("sub", after, 1), 1)
    spread = b.apply("div", b.apply("mul", b.apply("mul", places, end - start), last), gaps)
    if placing == "align_corners":
        return spread
    middle = b.apply("mul", last, (start + end) / 2)
    return b.apply("where", is_single, middle, b.apply("add", b.apply("mul", last, start), spread))


def _nearest(b: Builder, rounding: str, source: str) -> str:
    if rounding.startswith("round"):
        source = b.apply("add", source, 0.5 if rounding == "round_prefer_ceil" else -0.5)
    if rounding in ("floor", "round_prefer_ceil"):
        return b.apply("floor", source)
    return b.apply("neg", b.apply("floor", b.apply("neg", source)))


def _resized(v: Values, method: _Method, x: str, axis: _Axis) -> str:
    b, sources = v.builder, _sources(v.builder, method.placing, axis)
    cubic = method.cubic_coefficient if method.mode == "cubic" else None
    expect(method.mode == "nearest" or b.dtype(x) == "float32", "it interpolates integers")
    if method.mode == "nearest":
        result = filters.nearest_along(b, x, axis.axis, _nearest(b, method.rounding, sources))
    elif method.antialias or method.excludes_outside:
        widening = (
            (b.apply("div", 1, axis.scale(b)), axis.most_stride) if method.antialias else (b.scalar(1, "float32"), 1)
        )
        result = filters.antialias_along(b, x, axis.axis, sources, *widening, cubic, method.excludes_outside)
    else:
        result = filters.interpolate_along(b, x, axis.axis, sources, cubic)
    if method.placing != _CROP:
        return result
    last = as_value(b, axis.before - 1, "float32")
    is_inside = b.apply("and", b.apply("less_equal", 0, sources), b.apply("less_equal", sources, last))
    return b.apply("where", along(b, is_inside, axis.axis, v.rank(x)), result, method.outside_value)


def _targets(v: Values, c: Call, lengths: list[Size]) -> list[tuple[Size, float | None]]:
    """Each axis's new length and its factor."""
    factors, given = (
        [] if c.optional(place) is None else v.listed(c.inputs[place], what)
        for place, what in ((2, "scales"), (3, "sizes"))
    )
    policy = c.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    expect(bool(factors) != bool(given), "it does not have just one of scales and sizes")
    expect(all(factor > 0 for factor in factors), "its scales are not positive")
    if factors:
        return [(sizes.scale(length, factor, 32), factor) for length, factor in zip(lengths, factors, strict=True)]
    if policy == "stretch":
        return [(size, None) for size in given]
    expect(all(isinstance(size, int) for size in (*lengths, *given)), "it keeps the aspect of axes of varying size")
    factor = (min if policy == "not_larger" else max)(new / old for new, old in zip(given, lengths, strict=True))
    return [(math.floor(factor * length + 0.5), factor) for length in lengths]


def _resize(v: Values, c: Call) -> str:
    x, region = v.tensor(c.inputs[0]), c.optional(1)
    method = _Method(
        c.choice("mode", "nearest", "linear", "cubic"),
        c.choice("coordinate_transformation_mode", *_PLACINGS, "tf_half_pixel_for_nn"),
        c.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        c.attrs.get("cubic_coeff_a", filters.CUBIC),
        c.flag("antialias"),
        c.flag("exclude_outside"),
        c.attrs.get("extrapolation_value", 0.0),
    )
    axes = [v.axis(axis, v.rank(x)) for axis in c.attrs.get("axes") or range(v.rank(x))]
    lengths = [v.shape(x)[axis] for axis in axes]
    ends = v.listed(region, "roi") if method.placing == _CROP else [0.0] * len(axes) + [1.0] * len(axes)
    crops = zip(ends[: len(axes)], ends[len(axes) :], strict=True)
    changes = zip(axes, lengths, _targets(v, c, lengths), crops, strict=True)
    for axis, before, (after, factor), crop in reversed(list(changes)):
        if (before, factor or 1, crop) != (after, 1, (0, 1)):
            v.spend(after if isinstance(after, int) else 0)
            x = _resized(v, method, x, _Axis(axis, before, after, factor, crop))
    return x


def _grid_sample(v: Values, c: Call) -> str:
    (x, grid), padding = v.tensors(c.inputs, 2), c.choice("padding_mode", "zeros", "border", "reflection")
    mode = c.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic").removeprefix("bi")
    return grid_sample(v.builder, x, grid, mode, padding, c.flag("align_corners"))


RESIZE: dict[str, Translator] = {"GridSample": _grid_sample, "Resize": _resize}
