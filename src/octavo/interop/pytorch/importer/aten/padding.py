"""Padding, one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import expect, resized
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.creation import filled
from octavo.interop.pytorch.importer.aten.registry import count_from, handles


@handles("pad")
def _pad(b: Builder, out: Type, x: str, pad: Sequence[Size], mode: str = "constant", value: float | None = None) -> str:
    expect(mode in ("constant", "reflect", "replicate", "circular"), f"in mode {mode!r}")
    for index, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = out.rank - 1 - index
        if mode in ("constant", "circular"):
            x, before, after = _cropped(b, x, axis, before, after)
        if (before, after) == (0, 0):
            continue
        if mode == "constant":
            first, last = (
                [filled(b, Type(out.dtype, resized(b.shape(x), axis, amount)), value or 0)] if amount != 0 else []
                for amount in (before, after)
            )
            x = b.emit("concat", *first, x, *last, axis=axis)
        else:
            x = b.emit("gather", x, _sources(b, mode, b.shape(x)[axis], before, after), axis=axis)
    return x


def _cropped(b: Builder, x: str, axis: int, before: Size, after: Size) -> tuple[str, Size, Size]:
    """Crops by the negative amounts, and returns that with the amounts that are left to add."""
    first, last = (min(amount, 0) if isinstance(amount, int) else 0 for amount in (before, after))
    return b.slice(x, axis, -first, b.shape(x)[axis] + first + last), before - first, after - last


def _sources(b: Builder, mode: str, length: Size, before: Size, after: Size) -> str:
    """The place in the input that each place in the result copies."""
    places, last = count_from(b, -before, before + length + after), b.size_value(length - 1)
    if mode == "replicate":
        return b.apply("minimum", b.apply("maximum", places, 0), last)
    if mode == "reflect":
        return b.apply("sub", last, b.apply("abs", b.apply("sub", last, b.apply("abs", places))))
    period = b.size_value(length)
    return b.apply("sub", places, b.apply("mul", b.apply("floor_div", places, period), period))


handles("constant_pad_nd")(lambda b, out, x, pad, value=0: _pad(b, out, x, pad, value=value))
handles("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda b, out, x, pad: _pad(b, out, x, pad, "reflect"))
handles("replication_pad1d replication_pad2d replication_pad3d")(
    lambda b, out, x, pad: _pad(b, out, x, pad, "replicate")
)
