"""Operators that move elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import resized
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.registry import along, axis_of, count_from, handles

handles("view.default _unsafe_view reshape squeeze unsqueeze flatten unflatten view_as reshape_as")(
    lambda b, out, x, *_, **__: b.reshape(x, out.shape)
)
handles("expand expand_as broadcast_to")(lambda b, out, x, *_, **__: b.broadcast(x, out.shape))
handles("permute")(lambda b, out, x, dims: b.transpose(x, [axis_of(b, x, dim) for dim in dims]))
handles("transpose swapaxes")(lambda b, out, x, first, second: b.swap_axes(x, first, second))
handles("mT")(lambda b, out, x: b.swap_axes(x, -1, -2))
handles("t numpy_T")(lambda b, out, x: b.transpose(x, range(out.rank)[::-1]))


def counts_from_end(index: Size) -> bool:
    """Whether an index is negative, as an expression is if all its terms are."""
    return index < 0 if isinstance(index, int) else all(times < 0 for _, times in index.terms)


def _place(b: Builder, x: str, axis: int, index: Size) -> Size:
    return b.shape(x)[axis] + index if counts_from_end(index) else index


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


@handles("split split_with_sizes chunk unsafe_split unsafe_chunk")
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


@handles("repeat_interleave.self_int")
def _repeat_each(b: Builder, out: Type, x: str, repeats: Size, dim: int | None = None, **_: Any) -> str:
    shape = (sizes.product(b.shape(x)),) if dim is None else b.shape(x)
    after = (dim or 0) % len(shape) + 1
    spaced = b.reshape(x, (*shape[:after], 1, *shape[after:]))
    return b.reshape(b.broadcast(spaced, (*shape[:after], repeats, *shape[after:])), out.shape)


@handles("repeat_interleave.Tensor")
def _repeat_places(b: Builder, out: Type, repeats: str, **_: Any) -> str:
    """The source of each place in the result, which is the number of runs that have ended before it."""
    ended = b.apply("less_equal", b.emit("cumsum", repeats, axis=0), along(b, count_from(b, 0, out.shape[0]), 0, 2))
    return b.reshape(b.reduce("sum", b.convert(ended, "int64"), 1), out.shape)


@handles("repeat_interleave.self_Tensor")
def _repeat_unevenly(b: Builder, out: Type, x: str, repeats: str, dim: int | None = None, **_: Any) -> str:
    x = b.reshape(x, (sizes.product(b.shape(x)),)) if dim is None else x
    axis = axis_of(b, x, dim or 0)
    places = _repeat_places(b, Type("int64", (out.shape[axis],)), b.broadcast(repeats, (b.shape(x)[axis],)))
    return b.emit("gather", x, places, axis=axis)


@handles("flip")
def _flip(b: Builder, out: Type, x: str, dims: list[int]) -> str:
    for dim in dims if out.rank else ():
        x = b.emit("gather", x, count_from(b, out.shape[dim] - 1, out.shape[dim], -1), axis=axis_of(b, x, dim))
    return x


@handles("roll")
def _roll(b: Builder, out: Type, x: str, shifts: list[Size], dims: Sequence[int] = ()) -> str:
    if 0 in out.shape:
        return x
    x = x if dims else b.reshape(x, (sizes.product(out.shape),))
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis, length = axis_of(b, x, dim), b.shape(x)[dim]
        wrapped = shift - sizes.apply("floordiv", shift, length) * length
        x = b.emit("gather", x, count_from(b, -wrapped, length), axis=axis)  # negative places count from the end
    return b.reshape(x, out.shape)


@handles("unfold")
def _unfold(b: Builder, out: Type, x: str, dim: int, size: int, step: int) -> str:
    if out.rank == 1:  # of a 0-d tensor
        return b.slice(x, 0, 0, size)
    axis = axis_of(b, x, dim)
    places = b.apply("add", along(b, count_from(b, 0, out.shape[axis], step), 0, 2), count_from(b, 0, size))
    return b.transpose(b.emit("gather", x, places, axis=axis), sorted(range(out.rank), key=lambda at: at == axis + 1))


@handles("slice_scatter")
def _slice_scatter(
    b: Builder, out: Type, x: str, part: str, dim: int = 0, start: Size | None = None, end: Any = None, step: int = 1
) -> str:
    """What assignment to a slice becomes."""
    axis, part = axis_of(b, x, dim), b.convert(part, out.dtype)
    length, count = out.shape[axis], b.shape(part)[axis]
    if count in (0, length):
        return part if count == length else x
    first = _place(b, x, axis, start or 0)
    first = max(first, 0) if isinstance(first, int) else first
    if not isinstance(count, int):  # it may then be empty, which a gather could not read
        places = b.broadcast(along(b, b.range(count, first, step), axis, out.rank), b.shape(part))
        return b.emit("scatter", x, places, part, axis=axis)
    places = count_from(b, -first, length)
    sources = b.apply("minimum", b.apply("maximum", b.apply("floor_div", places, step), 0), b.size_value(count - 1))
    assigned = along(b, b.apply("equal", b.apply("mul", sources, step), places), axis, out.rank)
    return b.apply("where", assigned, part if count == 1 else b.emit("gather", part, sources, axis=axis), x)


@handles("select_scatter")
def _select_scatter(b: Builder, out: Type, x: str, part: str, dim: int, index: Size) -> str:
    return _slice_scatter(b, out, x, b.reshape(part, resized(out.shape, axis_of(b, x, dim), 1)), dim, index)


@handles("index.Tensor")
def _index(b: Builder, out: Type, x: str, indices: list[str | None]) -> str:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if axes == list(range(axes[0], axes[-1] + 1)):
        return b.emit("gather", x, *given, axis=axes[0])
    # Indices that are apart put their axes first.
    others = [axis for axis in range(b.types[x].rank) if axis not in axes]
    return b.emit("gather", b.transpose(x, axes + others), *given, axis=0)


handles("index_select")(
    lambda b, out, x, dim, index: b.reshape(b.emit("gather", x, index, axis=axis_of(b, x, dim)), out.shape)
)


def take_along(b: Builder, x: str, axis: int, index: str) -> str:
    shape = b.shape(index)
    counts = [b.reshape(b.range(size), resized((1,) * len(shape), at, size)) for at, size in enumerate(shape)]
    counts[axis] = index
    return b.emit("gather", x, *counts, axis=0)


@handles("gather")
def _gather(b: Builder, out: Type, x: str, dim: int, index: str, sparse_grad: bool = False) -> str:
    if 0 in out.shape:  # an empty index may have any rank
        return b.filled(0, out.dtype, out.shape)
    return take_along(b, x, axis_of(b, x, dim), b.with_rank(index, b.types[x].rank))


handles("take")(lambda b, out, x, index: b.emit("gather", b.reshape(x, (sizes.product(b.shape(x)),)), index, axis=0))
