"""What an ONNX value is while it is being translated.

A name is a value of our graph. An array is known already, and holds sizes if its dtype is object, as when it came
from Shape. Only what an operator really reads at run time becomes a node or a constant.
"""

from __future__ import annotations

import abc
import enum
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.interpreter import run_node
from octavo.graph.ir import Array, Limits
from octavo.graph.ops.record import expect
from octavo.graph.sizes import Shape
from octavo.interop.quantized import Coded
from octavo.support import limits

_COPIES_OF_STORED = 8
# GELU is recognised by its values, so a file in 16 bits gets back the digits that these lost.
_GELU_CONSTANTS = (math.sqrt(2), math.sqrt(1 / 2), math.sqrt(2 / math.pi), 0.044715)


class Halves(enum.Enum):
    """What a file's casts to 16-bit floats are."""

    ROUNDINGS = enum.auto()  # part of what it computes
    OUR_CASTS = enum.auto()  # those of a recipe, in a file that Octavo wrote
    WORKING_PRECISION = enum.auto()  # the way into layers that run in 16 bits, and that here run in float32


class Deferred(abc.ABC):
    """A step of a quantized layer. A later operator usually makes a cast of it, and only otherwise is it computed."""

    @abc.abstractmethod
    def computed(self, v: Values) -> str: ...


def is_known(value: object) -> bool:
    return isinstance(value, np.ndarray)


def holds_sizes(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def size_array(values: Any) -> Array:
    array = np.asarray(values, object)
    return array.astype(np.int64) if not any(isinstance(size, sizes.Expression) for size in array.flat) else array


def dtype_for(element_type: ir.DataType) -> str:
    """The one of our three dtypes that holds an ONNX type."""
    is_number = element_type.is_integer() or element_type.is_floating_point()
    expect(is_number or element_type == ir.DataType.BOOL, f"Octavo does not support the type {element_type}")
    return "float32" if element_type.is_floating_point() else "int64" if is_number else "bool"


class Values:
    """The builder, and the conversions from each kind of value."""

    def __init__(self, stored_elements: int, halves: Halves) -> None:
        self.builder = Builder()
        self.halves = halves
        self._computed, self._most_computed = 0, limits.COMPUTED_ELEMENTS + _COPIES_OF_STORED * stored_elements
        self.coded: dict[str, Coded] = {}
        self.names: dict[int, tuple[Array, str]] = {}  # the file's name for an array, by its id
        self._added: dict[int, tuple[object, str]] = {}

    def spend(self, elements: int) -> None:
        """Counts elements against the limit before they are computed, since a few nodes can describe any number."""
        self._computed += elements
        limits.check(self._computed, self._most_computed, "the graph", "elements in constants that it computes")

    def limit(self, name: str, most: int) -> None:
        """Lowers the most that a named size may be."""
        known = self.builder.limits.get(name, Limits())
        self.builder.limits[name] = replace(known, most=min(most, known.most or most))

    def tensor(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if id(value) not in self._added or self._added[id(value)][1] not in self.builder.types:  # or it was renamed
            self._added[id(value)] = value, self._add(value)
        return self._added[id(value)][1]

    def tensors(self, values: Iterable[Any], count: int) -> list[Any]:
        """The first of a node's inputs as values of our graph, with None for those that are absent."""
        given = [None if x is None else self.tensor(x) for _, x in zip(range(count), values, strict=False)]
        return given + [None] * (count - len(given))

    def _add(self, value: Any) -> str:
        b, name = self.builder, self.names.get(id(getattr(value, "elements", value)), (None, None))[1]
        if isinstance(value, Coded):
            self.coded[made := b.constant(value.values(), name)] = value
            return made
        if isinstance(value, Deferred):
            return value.computed(self)
        expect(is_known(value), "a tensor that it needs is missing")
        if holds_sizes(value):
            parts = [b.reshape(b.size_value(size), (1,)) for size in value.ravel().tolist()]
            return b.reshape(parts[0] if len(parts) == 1 else b.emit("concat", *parts, axis=0), value.shape)
        expect(value.dtype != np.uint64 or (value < 2**63).all(), "it reads an integer past the range of int64")
        if self.halves is Halves.WORKING_PRECISION and value.size == 1 and value.dtype.name.endswith("float16"):
            exact = (np.full(value.shape, number) for number in _GELU_CONSTANTS if value.dtype.type(number) == value)
            value = next(exact, value)
        with np.errstate(over="ignore"):
            return b.constant(value.astype(dtype_for(ir.DataType.from_numpy(value.dtype))), name)

    def shape(self, value: Any) -> Shape:
        return value.shape if is_known(value) else self.builder.shape(self.tensor(value))

    def rank(self, value: Any) -> int:
        return len(self.shape(value))

    def dtype(self, value: Any) -> str:
        return self.builder.dtype(self.tensor(value))

    def axis(self, axis: int, rank: int) -> int:
        """An axis counted from the start."""
        expect(-rank <= axis < rank, f"its axis {axis} is not one of {rank}")
        return axis % rank

    def known(self, value: Any) -> Array | None:
        """Its elements, if they do not depend on the inputs."""
        if not isinstance(value, str):
            return value.values() if isinstance(value, Coded) else value if is_known(value) else None
        b, arrays, waiting = self.builder, dict[str, Array](), [value]
        while waiting:
            name, node = waiting[-1], b.producers.get(waiting[-1])
            if name in arrays or name in b.constants:
                arrays.setdefault(waiting.pop(), b.constants.get(name))  # type: ignore[arg-type]
            elif node is None or sizes.symbols_in(tuple(node.attrs.values())):
                return None
            elif missing := [operand for operand in node.operands if operand not in arrays]:
                waiting += missing
            else:
                self.spend(sizes.evaluate(sizes.product(b.shape(name)), {}))
                arrays[name] = run_node(node, [x and arrays[x] for x in node.inputs], b.stored, {})
        return arrays[value]

    def constant(self, value: Any, what: str) -> Array:
        array = self.known(value)
        if array is None:
            raise OctavoError(f"its {what} {'is missing' if value is None else 'depends on the values of the inputs'}")
        return array

    def listed(self, value: Any, what: str) -> list[Any]:
        array = self.constant(value, what)
        limits.check(array.size, limits.NODES, f"its {what}", "entries")
        return array.ravel().tolist()

    def number(self, value: Any, what: str) -> Any:
        numbers = self.listed(value, what)
        expect(len(numbers) == 1, f"its {what} is not one number")
        return numbers[0]
