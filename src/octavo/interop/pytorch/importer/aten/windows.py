"""Convolutions and pools. Ours have their channels last, and a pass cancels the transposes between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Array, Type
from octavo.graph.ops.record import expect, resized
from octavo.graph.sizes import Shape, Size
from octavo.interop.pytorch.importer.aten.registry import along, as_value, handles

Ints = tuple[int, ...]


def _each(given: Any, axes: int) -> Ints:
    values = tuple(given) if isinstance(given, Sequence) else (given,)
    expect(all(isinstance(value, int) for value in values), "with a window that depends on the input's size")
    return values * axes if len(values) == 1 else values


def _channels_last(b: Builder, x: str, axes: int) -> str:
    return b.transpose(b.with_rank(x, axes + 2), (0, *range(2, axes + 2), 1))


def _channels_first(b: Builder, x: str, out: Type | None) -> str:
    rank = b.types[x].rank
    x = b.transpose(x, (0, rank - 1, *range(1, rank - 1)))
    return x if out is None or out.rank == rank else b.reshape(x, b.shape(x)[1:])


def _as_matrix(b: Builder, weight: str) -> str:
    outputs, *rest = b.shape(weight)
    return b.reshape(_channels_last(b, weight, len(rest) - 1), (outputs, sizes.product(rest)))


@handles("conv1d conv2d conv3d")
def convolve(
    b: Builder,
    out: Type | None,
    x: str,
    weight: str,
    bias: str | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> str:
    """A convolution. `padding` is "same", "valid", each axis's amount, or the amounts before and then after."""
    expect(b.dtype(x) == "float32", "on integers")
    axes = b.types[weight].rank - 2
    kernel, stride, dilation = _each(b.shape(weight)[2:], axes), _each(stride, axes), _each(dilation, axes)
    if isinstance(padding, str):
        totals = [gap * (size - 1) if padding == "same" else 0 for gap, size in zip(dilation, kernel, strict=True)]
        padding = [*(total // 2 for total in totals), *(total - total // 2 for total in totals)]
    window = window_of(axes, kernel, stride, padding, dilation, ceil_mode=False)
    result = b.emit("conv", _channels_last(b, x, axes), _as_matrix(b, weight), bias, groups=groups, **window)
    return _channels_first(b, result, out)


def _phase_filters(weight: Array, stride: Ints, dilation: Ints, groups: int) -> Array:
    """An ordinary convolution's weight, whose outputs are each group's channels at each place within a stride."""
    axes = len(stride)
    taps = [gap * (size - 1) // step + 1 for size, step, gap in zip(weight.shape[2:], stride, dilation, strict=True)]
    spread = np.zeros(
        (*weight.shape[:2], *(count * step for count, step in zip(taps, stride, strict=True))), weight.dtype
    )
    places = [slice(0, gap * size, gap) for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    spread[(slice(None), slice(None), *places)] = weight
    split = spread.reshape(
        groups, -1, weight.shape[1], *(size for pair in zip(taps, stride, strict=True) for size in pair)
    )
    tap_axes, phase_axes = (range(first, 3 + 2 * axes, 2) for first in (3, 4))
    turned = np.flip(split, tuple(tap_axes)).transpose(0, 2, *phase_axes, 1, *tap_axes)
    return turned.reshape(-1, len(weight) // groups, *taps)


@handles("conv_transpose1d conv_transpose2d conv_transpose3d")
def convolve_transposed(
    b: Builder,
    out: Type | None,
    x: str,
    weight: str,
    bias: str | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> str:
    """A transposed convolution: an ordinary one gives each place within a stride as channels, which are spread out."""
    shape = _each(b.shape(weight), 1)
    axes, channels = len(shape) - 2, shape[1] * groups
    stride, padding, extra, dilation = (_each(given, axes) for given in (stride, padding, output_padding, dilation))
    filters = _rearranged(b, weight, lambda values: _phase_filters(values, stride, dilation, groups))
    lengths = [
        (size - 1) * step + gap * (kernel - 1) + 1 - first - last + more
        for size, step, gap, kernel, first, last, more in zip(
            b.shape(x)[-axes:], stride, dilation, shape[2:], padding[:axes], padding[-axes:], extra, strict=True
        )
    ]
    before = [taps - 1 for taps in _each(b.shape(filters)[2:], axes)]
    after = [first + -(-more // step) for first, more, step in zip(before, extra, stride, strict=True)]
    bias = bias and _rearranged(b, bias, lambda values: np.repeat(values, math.prod(stride)))
    x = convolve(b, None, x, filters, bias, 1, before + after, 1, groups)
    batch, _, *places = b.shape(x)
    x = b.reshape(x, (batch * channels, *stride, *places))
    x = b.transpose(x, (0, *(first + axis for axis in range(axes) for first in (1 + axes, 1))))
    x = b.reshape(x, (batch, channels, *(size * step for size, step in zip(places, stride, strict=True))))
    for axis, (start, length) in enumerate(zip(padding, lengths, strict=False), 2):
        x = b.slice(x, axis, start, length)
    return x if out is None or out.rank == axes + 2 else b.reshape(x, b.shape(x)[1:])


def _rearranged(b: Builder, value: str, move: Callable[[Array], Array]) -> str:
    """A parameter with its elements moved, repeated or padded with zeros: a constant, unless the input decides it."""
    graph = b.graph({"value": value})
    if graph.ancestors([value]).isdisjoint(graph.inputs):
        return b.constant(move(evaluate(graph, [value], {}, {})[0]), f"{value}:phases")
    shape = _each(b.shape(value), 1)
    places = move(np.arange(1, math.prod(shape) + 1).reshape(shape))
    padded = b.emit("concat", b.constant(np.zeros(1, np.float32)), b.reshape(value, (math.prod(shape),)), axis=0)
    return b.emit("gather", padded, b.constant(places), axis=0)


@handles("convolution _convolution")
def _convolution(b: Builder, out: Type, x: str, weight: str, bias: Any, *settings: Any) -> str:
    stride, padding, dilation, transposed, output_padding, groups, *_ = settings
    if transposed:
        return convolve_transposed(b, out, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return convolve(b, out, x, weight, bias, stride, padding, dilation, groups)


def window_of(axes: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> dict[str, Any]:
    kernel, padding, dilation = (_each(given, axes) for given in (kernel, padding, dilation))
    stride, after = _each(stride or kernel, axes), padding[-axes:]
    if ceil_mode:  # a last window may hang over the end, if it starts inside
        along = zip(after, stride, kernel, dilation, strict=True)
        after = tuple(min(pad + step - 1, gap * (size - 1)) for pad, step, size, gap in along)
    return {"kernel": kernel, "stride": stride, "dilation": dilation, "before": padding[:axes], "after": after}


def max_pool(
    axes: int,
    b: Builder,
    out: Type | None,
    x: str,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> str:
    expect(b.dtype(x) == "float32", "on integers")
    window = window_of(axes, kernel, stride, padding, dilation, ceil_mode)
    return _channels_first(b, b.emit("pool", _channels_last(b, x, axes), reduction="max", **window), out)


def _avg_pool(
    axes: int,
    b: Builder,
    out: Type | None,
    x: str,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> str:
    expect(b.dtype(x) == "float32", "on integers")
    window, x = window_of(axes, kernel, stride, padding, 1, ceil_mode), _channels_last(b, x, axes)
    counted, places, given = dict(window), b.shape(x)[1:-1], _each(padding, axes)
    if count_include_pad:  # but not what hangs over the padding
        places = tuple(size + first + last for size, first, last in zip(places, given, given[-axes:], strict=False))
        overhang = tuple(pad - last for pad, last in zip(window["after"], given[-axes:], strict=True))
        counted |= {"before": (0,) * axes, "after": overhang}
    count: Any = divisor_override or math.prod(window["kernel"])
    if not divisor_override and any(counted["before"] + counted["after"]):
        count = b.emit("pool", b.filled(1, "float32", (1, *places, 1)), reduction="sum", **counted)
    return _channels_first(b, b.apply("div", b.emit("pool", x, reduction="sum", **window), count), out)


def adaptive_reach(b: Builder, length: Size, count: Size) -> tuple[str, str]:
    """For each adaptive window, a row of places from its first, and its last.

    Window i is from floor(i * length / count) to ceil((i + 1) * length / count).
    """
    widest = sizes.apply("floordiv", length + count - 1, count) + 1
    places, size, parts = b.reshape(b.range(count), (count, 1)), b.size_value(length), b.size_value(count)
    first = b.apply("floor_div", b.apply("mul", places, size), parts)
    last = b.apply("floor_div", b.apply("sub", b.apply("mul", b.apply("add", places, 1), size), 1), parts)
    return b.apply("add", first, b.range(widest)), last


def _adaptive_along(b: Builder, x: str, axis: int, count: Size, reduction: str) -> str:
    length, rank = b.shape(x)[axis], b.types[x].rank
    if count == 1:
        total = b.reduce(reduction, x, axis)
        return total if reduction == "max" else b.apply("div", total, as_value(b, length, "float32"))
    reached, last = adaptive_reach(b, length, count)
    taken = b.emit("gather", x, b.apply("minimum", reached, last), axis=axis)
    shape: Shape = resized(b.shape(x), axis, count)
    if reduction == "max":
        return b.reshape(b.reduce("max", taken, axis + 1), shape)
    inside = along(b, b.apply("less_equal", reached, last), axis, rank)
    total = b.reshape(b.reduce("sum", b.apply("where", inside, taken, 0.0), axis + 1), shape)
    widths = b.convert(b.apply("add", b.apply("sub", last, b.slice(reached, 1, 0, 1)), 1), "float32")
    return b.apply("div", total, b.reshape(widths, (count, *[1] * (rank - axis - 1))))


def adaptive_pool(axes: int, reduction: str, b: Builder, out: Type, x: str, *_: Any) -> str:
    expect(b.dtype(x) == "float32", "on integers")
    x = _channels_last(b, x, axes)
    for axis, count in enumerate(out.shape[-axes:], 1):
        x = x if count == b.shape(x)[axis] else _adaptive_along(b, x, axis, count, reduction)
    return _channels_first(b, x, out)


for _axes in (1, 2, 3):
    handles(f"max_pool{_axes}d")(functools.partial(max_pool, _axes))
    handles(f"avg_pool{_axes}d")(functools.partial(_avg_pool, _axes))
    handles(f"adaptive_avg_pool{_axes}d _adaptive_avg_pool{_axes}d")(functools.partial(adaptive_pool, _axes, "sum"))
