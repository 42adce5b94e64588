"""Arithmetic on shapes, whose results stay sizes so that Reshape, Slice and Resize can read them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from octavo.graph import sizes
from octavo.graph.ir import Array
from octavo.graph.sizes import Size
from octavo.interop.onnx.importer.call import Call
from octavo.interop.onnx.importer.values import Values, holds_sizes, is_known, size_array
from octavo.support import limits

_LONGEST_LIST = 4096
_DEEPEST = 16

Bounds = tuple[float, float]


class _UndecidedError(ArithmeticError):
    """The result is not a size, and is left to run time."""


def bounds(size: Size) -> Bounds:
    """The least and the most that a size can be, where each named one is at least 1."""
    if isinstance(size, int):
        return size, size
    return sizes.fold(size, bounds, lambda _: (1, math.inf), _joined_bounds, _scaled_bounds)


def _scaled_bounds(scaled: sizes.Scaled) -> Bounds:
    return (0 if bounds(scaled.size)[0] >= 0 and scaled.factor >= 0 else -math.inf), math.inf


def _joined_bounds(function: str, left: Bounds, right: Bounds) -> Bounds:
    if function == "multiply":
        corners = [x * y if x and y else 0 for x in left for y in right]
        return min(corners), max(corners)
    if function == "floordiv":
        if right[0] < 1:
            return -math.inf, math.inf
        least, most = min(left[0], 0) if right[0] != right[1] else left[0], max(left[1], 0)
        return tuple(end if math.isinf(end) else end // right[0] for end in (least, most))  # type: ignore[return-value]
    join: Any = {"add": operator.add, "min": min, "max": max}.get(function)
    return (join(left[0], right[0]), join(left[1], right[1])) if join else (-math.inf, math.inf)


def _sign(v: Values, size: Size) -> int | None:
    """1 for a size that is never negative, and -1 for one that is never positive."""
    least, most = bounds(size)
    if least >= 0 or most <= 0:
        return 1 if least >= 0 else -1
    return 1 if any(size in kind.shape for kind in v.builder.types.values()) else None


def _quotient(v: Values, left: Size, right: Size) -> Size:
    """Division that rounds towards zero."""
    if right == 0 or (by := _sign(v, right)) is None:
        raise _UndecidedError
    if (exact := sizes.divide_exactly(left, right)) * right == left:
        return exact
    if sign := _sign(v, left):
        return sizes.divide_exactly(left * sign, right * by) * sign * by
    above, below = (sizes.apply("floordiv", sizes.apply("max", part, 0), right * by) for part in (left, -left))
    return (above - below) * by


def _is_less(left: Size, right: Size) -> bool:
    least, most = bounds(left - right)
    if least < 0 <= most:
        raise _UndecidedError
    return most < 0


def _is_equal(left: Size, right: Size) -> bool:
    """Equality. Exports compare lengths with -1, which none is."""
    least, most = bounds(left - right)
    if left != right and least <= 0 <= most and -1 not in (left, right):
        raise _UndecidedError
    return left == right


_COMPARISONS: dict[str, Callable[[Size, Size], bool]] = {
    "Equal": _is_equal,
    "Less": _is_less,
    "Greater": lambda left, right: _is_less(right, left),
    "LessOrEqual": lambda left, right: not _is_less(right, left),
    "GreaterOrEqual": lambda left, right: not _is_less(left, right),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Min": functools.partial(sizes.apply, "min"),
    "Max": functools.partial(sizes.apply, "max"),
    "Where": lambda condition, chosen, other: chosen if condition else other,
}


def _function(op: str, v: Values, c: Call) -> Callable[..., Any]:
    if op in _FUNCTIONS:
        return _FUNCTIONS[op]
    divide = functools.partial(_quotient, v)
    if op == "Div":
        return divide
    if not c.flag("fmod"):
        divide = functools.partial(sizes.apply, "floordiv")
    return lambda left, right: left - divide(left, right) * right


def on_sizes(op: str, v: Values, c: Call) -> Any:
    """The result of arithmetic on shapes, or None if this is not that."""
    if (op not in _FUNCTIONS and op not in ("Div", "Mod")) or not all(
        is_known(x) and x.dtype.kind in "ibO" and x.ndim < 2 and x.size <= _LONGEST_LIST for x in c.inputs
    ):
        return None
    try:
        result = np.frompyfunc(_function(op, v, c), len(c.inputs), 1)(*(x.astype(object) for x in c.inputs))
        return np.asarray(result, bool) if op in _COMPARISONS or c.inputs[-1].dtype == bool else size_array(result)
    except (ArithmeticError, TypeError):
        return None


class _Scaled(NamedTuple):
    """A float that is a size times a factor."""

    size: Size
    factor: Fraction = Fraction(1)

    def floor(self) -> Size:
        if self.factor.numerator == 1:
            return sizes.apply("floordiv", self.size, self.factor.denominator)
        return sizes.scale(self.size, float(self.factor), 32)


def floats_as_sizes(v: Values, value: str) -> Array | None:
    """A float32 value as whole sizes, if it is lengths that were scaled by constants, as in `int(height * 0.5)`."""
    try:
        found = _scaled_lengths(v, value, _DEEPEST)
    except _UndecidedError:
        return None
    if any(_sign(v, size) != 1 or factor < 0 for size, factor in found):
        return None
    result = size_array([element.floor() for element in found]).reshape(v.shape(value))  # type: ignore[arg-type]
    return result if holds_sizes(result) else None


def _scaled_lengths(v: Values, value: str, depth: int) -> list[_Scaled]:
    """The elements of a short vector."""
    b, node, count = v.builder, v.builder.producers.get(value), sizes.product(v.shape(value))
    if depth <= 0 or v.rank(value) > 1 or count not in range(limits.RANK + 1) or b.dtype(value) == "bool":
        raise _UndecidedError
    if value in b.constants and np.isfinite(b.constants[value]).all():
        numbers = b.constants[value].ravel().tolist()
        return [_Scaled(int(number)) if number % 1 == 0 else _Scaled(1, Fraction(number)) for number in numbers]
    if node is not None and node.op == "range" and count == 1:
        return [_Scaled(node.attrs["start"])]
    if node is None or node.kind not in ("reshape", "convert", "concat", "floor", "mul", "div"):
        raise _UndecidedError
    parts = [_scaled_lengths(v, name, depth - len(node.operands)) for name in node.operands]
    if node.kind == "floor":
        return [_Scaled(element.floor()) for element in parts[0]]
    if node.kind in ("mul", "div"):
        pairs = zip(*(part if len(part) == count else part * count for part in parts), strict=True)  # type: ignore[operator]
        return [_joined(node.kind, left, right) for left, right in pairs]
    if b.dtype(value) == "int64" and any(element.factor != 1 for element in parts[0]):
        raise _UndecidedError
    return [element for part in parts for element in part]


def _joined(function: str, left: _Scaled, right: _Scaled) -> _Scaled:
    """A product or a quotient, where that is still rounded only once."""
    if (
        function == "mul"
        and 1 in (left.factor, right.factor)
        and (1 in (left.size, right.size) or left.factor == right.factor)
    ):
        return _Scaled(left.size * right.size, left.factor * right.factor)
    if function == "div" and left.factor == right.factor == 1 and isinstance(right.size, int) and right.size > 0:
        return _Scaled(left.size, Fraction(1, right.size))
    raise _UndecidedError
