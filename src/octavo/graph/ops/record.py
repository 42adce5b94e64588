"""One record holds all that is known about an operator, apart from its kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from octavo.errors import OctavoError, unknown
from octavo.graph.ir import Array, Node, Type
from octavo.graph.sizes import Expression, Shape, Size

# For an axis of the result, the axis of each operand that runs along with it, or None for an operand that is
# the same all along it. No answer at all means that places along the axis affect each other.
Following = Sequence[int | None] | None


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


@dataclass(frozen=True)
class Op:
    """`infer` takes the operands' types and `meaning` their arrays, each followed by the attributes.

    An operand's name ends in `?` if it may be None, and the last one in `*` if it repeats. `slots` are what may
    have a cast: operands by name, and the output. An operator with `inner_casts` applies all but the last itself.
    `related` are PyTorch's other names for it, and with `on_codes`, PyTorch's form also takes quantized tensors.
    """

    name: str
    family: str
    operands: tuple[str, ...]
    attributes: Mapping[str, str]
    infer: Callable[..., Type]
    follow: Callable[..., Following]
    meaning: Callable[..., Array]
    slots: tuple[str, ...] = ()
    inner_casts: bool = False
    related: str = ""
    on_codes: bool = False

    def operand_names(self, count: int) -> list[str]:
        names = [name.rstrip("?*") for name in self.operands]
        return names + names[-1:] * (count - len(names))


OPS: dict[str, Op] = {}

Meaning = TypeVar("Meaning", bound=Callable[..., Array])


def op(
    family: str,
    operands: str,
    infer: Callable[..., Type],
    follow: Callable[..., Following],
    attributes: Mapping[str, str] | None = None,
    slots: str = "",
    inner_casts: bool = False,
    related: str = "",
    on_codes: bool = False,
) -> Callable[[Meaning], Meaning]:
    """Registers the decorated function as the NumPy meaning of the operator of its name."""

    def register(meaning: Meaning) -> Meaning:
        name = meaning.__name__.rstrip("_")
        OPS[name] = Op(
            name,
            family,
            tuple(operands.split()),
            attributes or {},
            infer,
            follow,
            meaning,
            tuple(slots.split()),
            inner_casts,
            related,
            on_codes,
        )
        return meaning

    return register


def op_of(node: Node) -> Op:
    if node.op not in OPS:
        raise unknown("operator", node.op, OPS)
    return OPS[node.op]


def following(node: Node, types: Mapping[str, Type], axis: int) -> Following:
    casts, block_axes = node.casts.values(), 2 if node.op == "matmul" else 1
    in_blocks = axis >= types[node.name].rank - block_axes
    by_sample = axis > 0 and any(cast.format.by_sample for cast in casts)
    if by_sample or any(cast.mixes_vectors or (in_blocks and not cast.is_pointwise) for cast in casts):
        return None
    operands = [None if name is None else types[name] for name in node.inputs]
    return op_of(node).follow(axis, types[node.name], *operands, **node.attrs)


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise OctavoError(otherwise)


def expect_axis(x: Type, axis: int) -> None:
    expect(0 <= axis < x.rank, f"axis {axis} is not one of {x}")


def expect_floats(*operands: Type | None) -> None:
    for operand in operands:
        expect(operand is None or operand.dtype == "float32", f"it takes floats, not {operand}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(sizes) - {1}
        expect(len(distinct) <= 1, f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def broadcast_axis(axis: int, result: Type, operand: Type | None) -> int | None:
    """The operand's axis that lines up with the result's, unless the operand is broadcast along it."""
    if operand is None:
        return None
    own = axis - (result.rank - operand.rank)
    return own if own >= 0 and operand.shape[own] == result.shape[axis] else None


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
