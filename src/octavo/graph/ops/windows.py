"""Convolution and pooling, on [batch, ..., channels] with one to three axes between.

Each of those axes has an entry in `kernel`, `stride` and `dilation`, and padding `before` and `after` it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from octavo.errors import unknown
from octavo.graph import sizes
from octavo.graph.ir import Array, Following, Trait, Type
from octavo.graph.ops.record import expect, expect_floats, expect_same, op

WINDOW = dict.fromkeys(("kernel", "stride", "dilation", "before", "after"), "ints")
LARGEST_SETTING = 1 << 20


def _places(shape: sizes.Shape, window: Mapping[str, Any]) -> sizes.Shape:
    """The result's sizes between its batch and its channels."""
    settings = [window[name] for name in WINDOW]
    expect(3 <= len(shape) <= 5 and {len(axes) for axes in settings} == {len(shape) - 2}, "its window does not fit")
    in_range = all(
        least <= n <= LARGEST_SETTING for least, axes in zip((1, 1, 1, 0, 0), settings, strict=True) for n in axes
    )
    expect(in_range, "its window has a setting out of range")
    places = tuple(
        sizes.apply("floordiv", size + before + after - dilation * (kernel - 1) - 1, stride) + 1
        for size, kernel, stride, dilation, before, after in zip(shape[1:-1], *settings, strict=True)
    )
    expect(all(size > 0 for size in places if isinstance(size, int)), "the input is smaller than the window")
    return places


def _follow(axis: int, _result: Type, _x: Type, *parameters: Type | None, **_: object) -> Following:
    return None if axis else [0, *[None] * len(parameters)]


def _taps(x: Array, fill: float, window: Mapping[str, Any]) -> Iterator[Array]:
    """For each place in the window, what lies there for each place in the result."""
    places = [sizes.evaluate(size, {}) for size in _places(x.shape, window)]
    padded = np.pad(x, [(0, 0), *zip(window["before"], window["after"], strict=True), (0, 0)], constant_values=fill)
    for tap in itertools.product(*map(range, window["kernel"])):
        along = zip(tap, window["dilation"], window["stride"], places, strict=True)
        yield padded[(slice(None), *(slice(at * gap, at * gap + count * step, step) for at, gap, step, count in along))]


def _infer_conv(x: Type, weight: Type, bias: Type | None, *, groups: int, **window: Any) -> Type:
    expect_floats(x, weight, bias)
    places = _places(x.shape, window)
    expect(
        weight.rank == 2 and all(isinstance(size, int) and size > 0 for size in weight.shape), f"{weight} is no matrix"
    )
    outputs, depth = (sizes.evaluate(size, {}) for size in weight.shape)
    taps = math.prod(window["kernel"])
    unfit = f"{x} does not fit the weight {weight} in {groups} groups"
    expect(groups >= 1 and outputs % groups == depth % taps == 0, unfit)
    expect_same(x.shape[-1:], [depth // taps * groups], unfit)
    expect(bias is None or bias.shape == (outputs,), f"the bias {bias} does not fit the weight {weight}")
    return Type("float32", (x.shape[0], *places, outputs))


@op(
    "conv",
    "input weight bias?",
    _infer_conv,
    _follow,
    {**WINDOW, "groups": "int"},
    "input weight bias output",
    related="convolution",
    traits=Trait.LAYER | Trait.WEIGHTED | Trait.GEMM | Trait.WINDOWED,
    defaults={"groups": 1},
)
def conv(x: Array, weight: Array, bias: Array | None, *, groups: int, **window: Any) -> Array:
    """Convolution. A row of `weight` has, for each place in the window, one value for each channel of its group."""
    channels = x.shape[-1] // groups
    filters = weight.reshape(groups, len(weight) // groups, -1, channels).transpose(2, 0, 3, 1)
    total: Any = 0
    for seen, tap_weights in zip(_taps(x, 0, window), filters, strict=True):
        total = total + seen.reshape(-1, groups, channels).swapaxes(0, 1) @ tap_weights
    result = total.swapaxes(0, 1).reshape(*seen.shape[:-1], len(weight))
    return result if bias is None else result + bias


def as_filters(weight: Array, kernel: tuple[int, ...]) -> Array:
    """A convolution's matrix in the layout of PyTorch and ONNX: [outputs, channels, ...kernel]."""
    return np.ascontiguousarray(np.moveaxis(weight.reshape(len(weight), *kernel, -1), -1, 1))


def _infer_pool(x: Type, *, reduction: str, **window: Any) -> Type:
    expect_floats(x)
    if reduction not in ("sum", "max"):
        raise unknown("reduction", reduction, ("sum", "max"))
    places = _places(x.shape, window)
    expect(reduction == "max" or set(window["dilation"]) == {1}, "only a pool of the largest may be dilated")
    return Type("float32", (*x.shape[:1], *places, x.shape[-1]))


@op(
    "pool",
    "input",
    _infer_pool,
    _follow,
    {**WINDOW, "reduction": "str"},
    "input output",
    on_codes=True,
    traits=Trait.WINDOWED,
)
def pool(x: Array, *, reduction: str, **window: Any) -> Array:
    """The sum or the maximum of each window, leaving out padding."""
    fill, combine = (0, np.add) if reduction == "sum" else (-np.inf, np.maximum)
    return np.array(functools.reduce(combine, _taps(x, fill, window)))
