"""Operators that make or move elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.errors import unknown
from octavo.graph import sizes
from octavo.graph.ir import Array, Following, Trait, Type
from octavo.graph.ops.record import broadcast_axis, broadcast_shapes, expect, expect_axis, expect_same, op, resized
from octavo.graph.sizes import Shape, Size


def follow_other_axes(result_axis: int, _result: Type, *operands: Type, axis: int, **_: object) -> Following:
    """The `follow` rule of an operator that works along `axis` and leaves the others alone."""
    return None if result_axis == axis else [result_axis] * len(operands)


def _infer_reshape(x: Type, *, shape: Shape) -> Type:
    before, after = sizes.product(x.shape), sizes.product(shape)
    # What algebra cannot decide is checked at each call.
    expect(before == after or not sizes.is_polynomial(before - after), f"{x} cannot be reshaped to {list(shape)}")
    return Type(x.dtype, shape)


def _follow_reshape(axis: int, result: Type, x: Type, **_: object) -> Following:
    outside = sizes.product(result.shape[:axis])
    for input_axis, size in enumerate(x.shape):
        if size == result.shape[axis] and sizes.product(x.shape[:input_axis]) == outside:
            return [input_axis]
    return None


@op(
    "shape",
    "input",
    _infer_reshape,
    _follow_reshape,
    {"shape": "shape"},
    related="view flatten unflatten squeeze unsqueeze resize shape size numel",
    traits=Trait.VIEW | Trait.REARRANGES,
)
def reshape(x: Array, *, shape: tuple[int, ...]) -> Array:
    return x.reshape(shape)


def _infer_transpose(x: Type, *, order: tuple[int, ...]) -> Type:
    expect(sorted(order) == list(range(x.rank)), f"{order} is not an order of the axes of {x}")
    return Type(x.dtype, tuple(x.shape[axis] for axis in order))


@op(
    "shape",
    "input",
    _infer_transpose,
    lambda axis, *_, order: [order[axis]],
    {"order": "ints"},
    related="permute t",
    traits=Trait.VIEW | Trait.REARRANGES,
)
def transpose(x: Array, *, order: tuple[int, ...]) -> Array:
    return x.transpose(order)


def _infer_broadcast(x: Type, *, shape: Shape) -> Type:
    expect(broadcast_shapes(x.shape, shape) == shape, f"{x} cannot be broadcast to {list(shape)}")
    return Type(x.dtype, shape)


@op(
    "shape",
    "input",
    _infer_broadcast,
    lambda axis, result, x, **_: [broadcast_axis(axis, result, x)],
    {"shape": "shape"},
    related="expand repeat repeat_interleave",
    traits=Trait.VIEW,
)
def broadcast(x: Array, *, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(x, shape)


def _infer_slice(x: Type, *, axis: int, start: Size, length: Size, step: int) -> Type:
    expect_axis(x, axis)
    expect(step >= 1, "the step must be positive")
    return Type(x.dtype, resized(x.shape, axis, length))


@op(
    "shape",
    "input",
    _infer_slice,
    follow_other_axes,
    {"axis": "int", "start": "size", "length": "size", "step": "int"},
    related="narrow select chunk split getitem",
    traits=Trait.ALONG_AXIS,
    defaults={"step": 1},
)
def slice_(x: Array, *, axis: int, start: int, length: int, step: int) -> Array:
    part = x[(*[slice(None)] * axis, slice(start, start + length * step, step))]
    expect(start >= 0 and part.shape[axis] == length, f"{length} places from {start} do not fit in {x.shape[axis]}")
    return part


def _infer_concat(*parts: Type, axis: int) -> Type:
    for part in parts:
        expect_axis(part, axis)
    different = f"{', '.join(map(str, parts))} differ outside axis {axis}"
    expect(len({part.dtype for part in parts}) == 1, different)
    for part in parts[1:]:
        expect_same(resized(parts[0].shape, axis, 0), resized(part.shape, axis, 0), different)
    return Type(parts[0].dtype, resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts)))


@op("shape", "input*", _infer_concat, follow_other_axes, {"axis": "int"}, related="cat stack", traits=Trait.ALONG_AXIS)
def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def _infer_gather(x: Type, *indices: Type, axis: int) -> Type:
    expect(axis >= 0 and axis + len(indices) <= x.rank, f"{x} has too few axes")
    expect(all(index.dtype == "int64" for index in indices), "indices must be integers")
    picked = broadcast_shapes(*(index.shape for index in indices))
    return Type(x.dtype, (*x.shape[:axis], *picked, *x.shape[axis + len(indices) :]))


def _follow_gather(result_axis: int, result: Type, x: Type, *indices: Type, axis: int) -> Following:
    picked = Type("int64", broadcast_shapes(*(index.shape for index in indices)))
    if axis <= result_axis < axis + picked.rank:
        return [None, *(broadcast_axis(result_axis - axis, picked, index) for index in indices)]
    return [result_axis if result_axis < axis else result_axis - result.rank + x.rank, *[None] * len(indices)]


@op("shape", "input index*", _infer_gather, _follow_gather, {"axis": "int"}, traits=Trait.ALONG_AXIS)
def gather(x: Array, *indices: Array, axis: int) -> Array:
    """Indexes consecutive axes, from `axis` on. Negative indices count from the end."""
    where: tuple[Any, ...] = (*[slice(None)] * axis, *indices)
    return np.asarray(x[where])


_COMBINING = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _infer_scatter(x: Type, index: Type, updates: Type, *, axis: int, reduction: str) -> Type:
    if reduction != "replace" and reduction not in _COMBINING:
        raise unknown("reduction", reduction, ("replace", *_COMBINING))
    expect_axis(x, axis)
    expect(reduction == "replace" or x.dtype != "bool", "it combines only numbers")
    expect(index == Type("int64", updates.shape), f"the index {index} does not fit the updates {updates}")
    fits = updates.rank == x.rank and Type(updates.dtype, resized(updates.shape, axis, x.shape[axis])) == x
    expect(fits, f"{x} and the updates {updates} differ outside axis {axis}")
    return x


@op(
    "reduce",
    "input index updates",
    _infer_scatter,
    follow_other_axes,
    {"axis": "int", "reduction": "str"},
    related="scatter_add scatter_reduce index_add index_copy index_put",
    traits=Trait.ALONG_AXIS,
    defaults={"reduction": "replace"},
)
def scatter(x: Array, index: Array, updates: Array, *, axis: int, reduction: str) -> Array:
    """A copy of `x` with each update combined in at its index along `axis`. They go in order, so the last one wins."""
    expect(((index >= 0) & (index < x.shape[axis])).all(), f"an index is outside an axis of {x.shape[axis]}")
    places: list[Array] = list(np.indices(index.shape, sparse=True))
    places[axis] = index
    result, flat = x.flatten(), np.ravel_multi_index(places, x.shape).ravel() if index.size else index.ravel()
    if reduction == "replace":
        np.put(result, flat, updates)
    else:
        _COMBINING[reduction].at(result, flat, updates.ravel())
    return result.reshape(x.shape)


@op(
    "shape",
    "",
    lambda *, start, length, step: Type("int64", (length,)),
    lambda *_, **__: None,
    {"start": "size", "length": "size", "step": "int"},
    defaults={"start": 0, "step": 1},
)
def range_(*, start: int, length: int, step: int) -> Array:
    """Counts from `start`. With a length of 1, this is how a size becomes a value."""
    return start + step * np.arange(length, dtype=np.int64)
