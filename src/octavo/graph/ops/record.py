"""How an operator's record is declared, and the checks that its shape rule is written with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from octavo.errors import OctavoError
from octavo.graph.ir import OPS, Array, Following, Node, Op, Type, op_of
from octavo.graph.sizes import Expression, Shape, Size


def _is_int(value: object) -> bool:
    return type(value) is int and abs(value) < 2**62


def _is_size(value: object) -> bool:
    return _is_int(value) or isinstance(value, Expression)


ATTRIBUTE_KINDS: dict[str, Callable[[Any], bool]] = {
    "int": _is_int,
    "int or None": lambda value: value is None or _is_int(value),
    "ints": lambda value: isinstance(value, tuple) and all(map(_is_int, value)),
    "float": lambda value: type(value) is float,
    "bool": lambda value: type(value) is bool,
    "str": lambda value: type(value) is str,
    "size": _is_size,
    "shape": lambda value: isinstance(value, tuple) and all(map(_is_size, value)),
}


Meaning = TypeVar("Meaning", bound=Callable[..., Array])


def op(
    family: str,
    operands: str,
    infer: Callable[..., Type],
    follow: Callable[..., Following],
    attributes: Mapping[str, str] | None = None,
    slots: str = "",
    **facts: Any,
) -> Callable[[Meaning], Meaning]:
    """Registers the decorated function as the NumPy meaning of the operator of its name. `Op` has the fields."""

    def register(meaning: Meaning) -> Meaning:
        name = meaning.__name__.rstrip("_")
        OPS[name] = Op(
            name,
            family,
            tuple(operands.split()),
            infer,
            follow,
            meaning,
            attributes or {},
            tuple(slots.split()),
            **facts,
        )
        return meaning

    return register


def following(node: Node, types: Mapping[str, Type], axis: int) -> Following:
    """The axis of each operand that runs along an axis of the result, or None if the node or its casts mix along it."""
    casts, block_axes = node.casts.values(), 2 if op_of(node).column_slot else 1
    in_blocks = axis >= types[node.name].rank - block_axes
    by_sample = axis > 0 and any(cast.format.by_sample for cast in casts)
    if by_sample or any(cast.mixes_vectors or (in_blocks and not cast.is_pointwise) for cast in casts):
        return None
    operands = [None if name is None else types[name] for name in node.inputs]
    return op_of(node).follow(axis, types[node.name], *operands, **node.attrs)


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise OctavoError(otherwise)


class SizeMismatchError(OctavoError):
    """Sizes that have to be equal are not. An importer that is free to name its sizes can solve the `equations`."""

    equations: Sequence[tuple[Size, Size]] = ()


def expect_same(left: Sequence[Size], right: Sequence[Size], otherwise: str) -> None:
    if tuple(left) != tuple(right):
        error = SizeMismatchError(otherwise)
        error.equations = [pair for pair in zip(left, right, strict=False) if pair[0] != pair[1]]
        raise error


def expect_axis(x: Type, axis: int) -> None:
    expect(0 <= axis < x.rank, f"axis {axis} is not one of {x}")


def expect_floats(*operands: Type | None) -> None:
    for operand in operands:
        expect(operand is None or operand.dtype == "float32", f"it takes floats, not {operand}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    by_axis = list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    result = tuple(next((size for size in sizes if size != 1), 1) for sizes in by_axis)
    clashes = [
        (kept, size) for kept, sizes in zip(result, by_axis, strict=True) for size in sizes if size not in (1, kept)
    ]
    if clashes:
        kept, others = zip(*clashes, strict=True)
        expect_same(kept, others, f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return result


def broadcast_axis(axis: int, result: Type, operand: Type | None) -> int | None:
    """The operand's axis that lines up with the result's, unless the operand is broadcast along it."""
    if operand is None:
        return None
    aligned = axis - (result.rank - operand.rank)
    return aligned if aligned >= 0 and operand.shape[aligned] == result.shape[axis] else None


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
