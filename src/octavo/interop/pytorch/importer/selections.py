"""Boolean indexing, as in `x[mask]`, whose size the data decides.

No size in a graph may depend on data. So a selection stays its whole tensor beside its mask, until an operator gives
something of known size: it is assigned back under that mask, summed, averaged, or each row's nth item is taken.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import broadcast_shapes, expect
from octavo.graph.sizes import Shape
from octavo.interop.pytorch.importer.aten import HANDLERS
from octavo.interop.pytorch.importer.aten.registry import along, count_from
from octavo.interop.pytorch.importer.dtypes import dtype_name

UNKNOWN_SIZE = "on a boolean selection, whose size depends on the data"
_WHOLE_SLICE = ((None, 0), (None, 2**63 - 1), (1,))  # the starts, ends and step with which `:` is traced
_BY_ITEM = ("linear", "layer_norm", "_to_copy", "to", "alias", "detach", "dropout")  # beside the pointwise operators


@dataclass(frozen=True)
class Selection:
    """`whole[mask]`, where the mask covers the first axes. `by_row`, it has been viewed as [rows, -1, ...]."""

    whole: str
    mask: str
    by_row: bool = False


def _name(node: Any) -> str:
    return str(node.target).split(".")[1] if str(node.target).startswith("aten.") else ""


def involves_selection(b: Builder, node: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether a node makes a selection, or takes one."""
    if _name(node) == "index" and any(index and b.dtype(index) == "bool" for index in arguments[1]):
        return True
    return _name(node) == "masked_select" or any(isinstance(argument, Selection) for argument in arguments)


def translate_selection(
    b: Builder, node: Any, arguments: tuple[Any, ...], options: dict[str, Any], call: Callable[[Type, list[Any]], str]
) -> Selection | str:
    """Translates such a node. `call` runs its ordinary handler for a result's type, on other arguments."""
    name, (first, *rest), dtype = _name(node), arguments, dtype_name(node.meta["val"].dtype)
    if name == "index" and isinstance(first, str):
        expect(rest[0][0] and not any(rest[0][1:]), "with a boolean index that is not the first and only one")
        return Selection(first, rest[0][0])
    if name == "masked_select" and all(isinstance(argument, str) for argument in arguments):
        shape = broadcast_shapes(*map(b.shape, arguments))
        return Selection(b.broadcast(first, shape), b.broadcast(rest[0], shape))
    if name == "index_put" and isinstance(first, str):
        return _assigned_back(b, first, *rest)
    if torch.Tag.pointwise in node.target.tags or name in _BY_ITEM:
        return _item_by_item(b, node, arguments, call)
    expect(isinstance(first, Selection), UNKNOWN_SIZE)
    if name == "slice" and all(bound in whole for bound, whole in zip(rest[1:], _WHOLE_SLICE, strict=False)):
        return first
    if name in ("sum", "mean") and not first.by_row:
        return _reduced(b, name, replace(first, whole=b.convert(first.whole, dtype)), *rest, **options)
    if name in ("view", "reshape", "_unsafe_view") and b.types[first.mask].rank == 2:
        rows, _, *item = b.shape(first.whole)
        expect(list(rest[0]) == [rows, -1, *item], UNKNOWN_SIZE)
        return replace(first, by_row=True)
    if name == "select" and first.by_row and rest[0] == 1 and isinstance(rest[1], int):
        return _nth_of_each_row(b, first, rest[1])
    raise OctavoError(UNKNOWN_SIZE)


def _item_shape(b: Builder, selection: Selection) -> Shape:
    return b.shape(selection.whole)[b.types[selection.mask].rank :]


def _spread_mask(b: Builder, mask: str, like: str) -> str:
    return along(b, mask, b.types[mask].rank - 1, b.types[like].rank)


def _item_by_item(
    b: Builder, node: Any, arguments: tuple[Any, ...], call: Callable[[Type, list[Any]], str]
) -> Selection:
    """An operator that treats each item by itself runs on all of them, selected or not."""
    first, *others = (argument for argument in arguments if isinstance(argument, Selection))
    item = tuple(node.meta["val"].shape[1 + first.by_row :])
    wholes = [argument.whole if isinstance(argument, Selection) else argument for argument in arguments]
    is_alike = all(replace(other, whole=first.whole) == first for other in others)
    keeps_rank = all(len(_item_shape(b, selection)) == len(item) for selection in (first, *others))
    within_items = _name(node) == "linear" or all(
        b.types[x].rank <= len(item) for x in arguments if isinstance(x, str) and x in b.types
    )
    expect(is_alike and keeps_rank and within_items and all(isinstance(size, int) for size in item), UNKNOWN_SIZE)
    result = Type(dtype_name(node.meta["val"].dtype), (*b.shape(first.mask), *item))
    return replace(first, whole=call(result, wholes))


def _assigned_back(b: Builder, x: str, indices: list[Any], values: Selection, accumulate: bool = False) -> str:
    expect(list(indices) == [values.mask] and b.types[values.whole].rank == b.types[x].rank, UNKNOWN_SIZE)
    new = b.convert(values.whole, b.dtype(x))
    new = HANDLERS["add"](b, b.types[x], x, new) if accumulate else new
    return b.apply("where", _spread_mask(b, values.mask, x), new, x)


def _reduced(
    b: Builder, name: str, selection: Selection, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    """A sum or a mean over the selected items, and perhaps within them too."""
    whole, item, leading = selection.whole, _item_shape(b, selection), b.types[selection.mask].rank
    axes = {axis % (1 + len(item)) for axis in dim or range(1 + len(item))}
    expect(0 in axes, UNKNOWN_SIZE)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate((1, *item)) if keepdim or axis not in axes)
    summed = [*range(leading), *(leading + axis - 1 for axis in axes if axis)]
    kept = b.apply("where", _spread_mask(b, selection.mask, whole), whole, 0)
    total = HANDLERS["sum"](b, Type(b.dtype(whole), shape), kept, summed)
    if name == "sum":
        return total
    each = b.size_value(sizes.product(item[axis - 1] for axis in axes if axis))
    count = b.apply("mul", HANDLERS["sum"](b, Type("int64", ()), selection.mask), each)
    return b.apply("div", total, b.convert(count, "float32"))


def _nth_of_each_row(b: Builder, selection: Selection, nth: int) -> str:
    """Each row's nth selected item, as it would be if the row ran alone. A row without one fails the call."""
    whole, mask, length = selection.whole, selection.mask, b.shape(selection.mask)[1]
    if nth not in (0, -1):
        flags = b.convert(mask, "int64")
        wanted = nth + 1 if nth > 0 else b.apply("add", b.reduce("sum", flags, 1), nth + 1)
        mask = b.apply("and", mask, b.apply("equal", b.emit("cumsum", flags, axis=1), wanted))
    places, outside = count_from(b, 0, length), 2**40
    found = b.reduce("min" if nth == 0 else "max", b.apply("where", mask, places, -outside if nth else outside), 1)
    # A sum under a mask, unlike a gather by row, can be proved to keep the rows apart.
    chosen = b.apply("equal", places, b.emit("gather", places, found, axis=0))
    picked = b.apply("where", _spread_mask(b, chosen, whole), whole, 0)
    return HANDLERS["sum"](b, Type(b.dtype(whole), (b.shape(whole)[0], *b.shape(whole)[2:])), picked, 1)
