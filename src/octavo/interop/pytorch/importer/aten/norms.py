"""Norms. Those over channels work axis by axis, so that they serve a channels-last layout too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import expect
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.creation import filled
from octavo.interop.pytorch.importer.aten.reductions import mean_over
from octavo.interop.pytorch.importer.aten.registry import along, handles


def norm(
    b: Builder, x: str, shape: Sequence[Size], gain: str | None, shift: str | None, epsilon: float, centre: bool
) -> str:
    flat = Type("float32", (sizes.product(shape),))
    gain, shift = (
        filled(b, flat, fill) if given is None else b.reshape(given, flat.shape)
        for given, fill in ((gain, 1), (shift, 0))
    )
    rows = b.reshape(x, (*b.shape(x)[: -len(shape)], *flat.shape))
    return b.reshape(b.emit("norm", rows, gain, shift, epsilon=float(epsilon), centre=centre), b.shape(x))


handles("layer_norm")(
    lambda b, out, x, shape, weight=None, bias=None, eps=1e-5, *_: norm(b, x, shape, weight, bias, eps, True)
)
handles("rms_norm")(
    lambda b, out, x, shape, weight=None, eps=None: norm(
        b, x, shape, weight, None, 2**-23 if eps is None else eps, False
    )
)


def _scaled(b: Builder, centred: str, variance: str, weight: str | None, bias: str | None, epsilon: float) -> str:
    rank = b.types[centred].rank
    deviation = b.apply("sqrt", b.apply("add", variance, epsilon))
    result = b.apply("mul", centred, b.apply("div", along(b, weight, 1, rank) if weight else 1, deviation))
    return b.apply("add", result, along(b, bias, 1, rank)) if bias else result


def _standardised(
    b: Builder, x: str, mean: Callable[[str], str], weight: str | None, bias: str | None, epsilon: float
) -> str:
    centred = b.apply("sub", x, mean(x))
    return _scaled(b, centred, mean(b.apply("mul", centred, centred)), weight, bias, epsilon)


def _channel_norm(
    other_axes: Sequence[int],
    b: Builder,
    out: Type,
    x: str,
    weight: str | None,
    bias: str | None,
    mean: str | None,
    variance: str | None,
    measures: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> str:
    """Batch or instance norm. If it `measures`, statistics come from the input, over its places and `other_axes`."""
    rank = b.types[x].rank
    if measures or mean is None or variance is None:
        expect(mean is None, "in training mode, which updates its statistics")
        return _standardised(b, x, lambda of: mean_over(b, of, [*other_axes, *range(2, rank)]), weight, bias, eps)
    return _scaled(b, b.apply("sub", x, along(b, mean, 1, rank)), along(b, variance, 1, rank), weight, bias, eps)


handles("batch_norm")(functools.partial(_channel_norm, [0]))
handles("instance_norm")(functools.partial(_channel_norm, []))


@handles("group_norm")
def _group_norm(
    b: Builder, out: Type, x: str, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> str:
    grouped = (out.shape[0], groups, sizes.divide_exactly(out.shape[1], groups))

    def mean(of: str) -> str:
        by_channel = mean_over(b, of, range(2, out.rank))
        return b.reshape(b.broadcast(mean_over(b, b.reshape(by_channel, grouped), [2]), grouped), b.shape(by_channel))

    return _standardised(b, x, mean, weight, bias, eps)


# The forms that give their statistics too.


def moments(b: Builder, x: str, axes: Sequence[int], epsilon: float) -> list[str]:
    """The mean, and the reciprocal of the deviation."""
    mean = mean_over(b, x, axes)
    centred = b.apply("sub", x, mean)
    deviation = b.apply("sqrt", b.apply("add", mean_over(b, b.apply("mul", centred, centred), axes), epsilon))
    return [mean, b.apply("div", 1, deviation)]


def _statistics(b: Builder, out: Type, x: str, axes: Sequence[int], epsilon: float) -> list[str]:
    return [b.reshape(part, out.shape) for part in moments(b, x, axes, epsilon)]


@handles("native_layer_norm")
def _native_layer_norm(
    b: Builder, out: list[Type], x: str, shape: list[Size], gain: Any, shift: Any, eps: float
) -> Any:
    axes = range(out[0].rank - len(shape), out[0].rank)
    return [norm(b, x, shape, gain, shift, eps, True), *_statistics(b, out[1], x, axes, eps)]


@handles("native_group_norm")
def _native_group_norm(b: Builder, out: list[Type], x: str, weight: Any, bias: Any, *settings: Any) -> list[str]:
    batch, channels, places, groups, eps = settings
    grouped = b.reshape(x, (batch, groups, sizes.divide_exactly(channels, groups) * places))
    return [_group_norm(b, out[0], x, groups, weight, bias, eps), *_statistics(b, out[1], grouped, [2], eps)]


@handles("_native_batch_norm_legit.no_stats")
def _measuring_batch_norm(b: Builder, out: list[Type], x: str, weight: Any, bias: Any, *settings: Any) -> list[str]:
    result = _channel_norm([0], b, out[0], x, weight, bias, None, None, *settings)
    return [result, *_statistics(b, out[1], x, [0, *range(2, out[0].rank)], settings[-1])]


@handles("_native_batch_norm_legit_no_training")
def _stored_batch_norm(b: Builder, out: list[Type], x: str, *arguments: Any) -> list[str]:
    weight, bias, mean, variance, momentum, eps = arguments
    result = _channel_norm([0], b, out[0], x, weight, bias, mean, variance, False, momentum, eps)
    return [result, *(filled(b, empty, 0) for empty in out[1:])]
