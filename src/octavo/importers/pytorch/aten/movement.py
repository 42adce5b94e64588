"""Operators that move elements."""

from __future__ import annotations

from typing import Any

from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import resized
from octavo.graph.sizes import Size
from octavo.importers.pytorch.aten.creation import filled
from octavo.importers.pytorch.aten.registry import axis_of, handles, refuse_unless

handles("view.default _unsafe_view reshape squeeze unsqueeze flatten unflatten view_as reshape_as")(
    lambda b, out, x, *_, **__: b.reshape(x, out.shape)
)
handles("expand expand_as broadcast_to")(lambda b, out, x, *_, **__: b.broadcast(x, out.shape))
handles("permute")(lambda b, out, x, dims: b.transpose(x, [axis_of(b, x, dim) for dim in dims]))
handles("transpose swapaxes")(lambda b, out, x, first, second: b.swap_axes(x, first, second))
handles("numpy_T")(lambda b, out, x: b.transpose(x, range(out.rank)[::-1]))
handles("mT")(lambda b, out, x: b.swap_axes(x, -1, -2))
handles("t")(lambda b, out, x: b.swap_axes(x, 0, -1))


def _place(b: Builder, x: str, axis: int, index: Size) -> Size:
    """An index from the start. An expression counts from the end if all its terms are negative."""
    negative = index < 0 if isinstance(index, int) else all(times < 0 for _, times in index.terms)
    return b.shape(x)[axis] + index if negative else index


@handles("slice")
def _slice(
    b: Builder, out: Type, x: str, dim: int = 0, start: Size | None = None, end: Any = None, step: int = 1
) -> str:
    axis = axis_of(b, x, dim)
    first = _place(b, x, axis, start or 0)
    whole = step == 1 and out.shape == b.shape(x)
    return x if whole else b.slice(x, axis, max(first, 0) if isinstance(first, int) else first, out.shape[axis], step)


handles("narrow")(lambda b, out, x, dim, start, length: _slice(b, out, x, dim, start))


@handles("select")
def _select(b: Builder, out: Type, x: str, dim: int, index: Size) -> str:
    axis = axis_of(b, x, dim)
    return b.reshape(b.slice(x, axis, _place(b, x, axis, index), 1), out.shape)


@handles("split split_with_sizes chunk")
def _split(b: Builder, out: list[Type], x: str, _sizes: Any, dim: int = 0) -> list[str]:
    axis = axis_of(b, x, dim)
    lengths = [part.shape[axis] for part in out]
    return [b.slice(x, axis, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


handles("unbind")(lambda b, out, x, dim=0: [_select(b, part, x, dim, index) for index, part in enumerate(out)])


@handles("cat concat")
def _cat(b: Builder, out: Type, parts: list[str], dim: int = 0) -> str:
    kept = [b.convert(part, out.dtype) for part in parts if b.shape(part) != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else b.emit("concat", *kept, axis=dim % out.rank)


@handles("stack")
def _stack(b: Builder, out: Type, parts: list[str], dim: int = 0) -> str:
    return _cat(b, out, [b.reshape(part, resized(out.shape, dim % out.rank, 1)) for part in parts], dim)


@handles("repeat")
def _repeat(b: Builder, out: Type, x: str, repeats: list[Size]) -> str:
    x = b.with_rank(x, out.rank)
    for axis, times in enumerate(repeats):
        before, (size, *after) = b.shape(x)[:axis], b.shape(x)[axis:]
        if size == 1:
            x = b.broadcast(x, (*before, times, *after))
        elif times != 1:
            copies = b.broadcast(b.reshape(x, (*before, 1, size, *after)), (*before, times, size, *after))
            x = b.reshape(copies, (*before, times * size, *after))
    return x


@handles("pad")
def _pad(b: Builder, out: Type, x: str, pad: list[Size], mode: str = "constant", value: float | None = None) -> str:
    refuse_unless(mode == "constant", f"in mode {mode!r}")
    for index, amount in enumerate(pad):
        axis, at_end = out.rank - 1 - index // 2, index % 2
        if isinstance(amount, int) and amount <= 0:
            x = b.slice(x, axis, 0 if at_end else -amount, b.shape(x)[axis] + amount)
        else:
            border = filled(b, Type(out.dtype, resized(b.shape(x), axis, amount)), value or 0)
            x = b.emit("concat", *((x, border) if at_end else (border, x)), axis=axis)
    return x


handles("constant_pad_nd")(lambda b, out, x, pad, value=0: _pad(b, out, x, pad, value=value))


@handles("index.Tensor")
def _index(b: Builder, out: Type, x: str, indices: list[str | None]) -> str:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    refuse_unless(all(b.dtype(index) == "int64" for index in given), "with a boolean index")
    if axes == list(range(axes[0], axes[-1] + 1)):
        return b.emit("gather", x, *given, axis=axes[0])
    # Indices that are apart put their axes first.
    others = [axis for axis in range(b.types[x].rank) if axis not in axes]
    return b.emit("gather", b.transpose(x, axes + others), *given, axis=0)


handles("index_select")(
    lambda b, out, x, dim, index: b.reshape(b.emit("gather", x, index, axis=axis_of(b, x, dim)), out.shape)
)


@handles("gather")
def _gather(b: Builder, out: Type, x: str, dim: int, index: str, sparse_grad: bool = False) -> str:
    ones = (1,) * out.rank
    counts = [b.reshape(b.range(size), resized(ones, axis, size)) for axis, size in enumerate(out.shape)]
    counts[axis_of(b, x, dim)] = index
    return b.emit("gather", x, *counts, axis=0)
