"""What an ONNX value is while it is being translated.

A name is a value of our graph. An array is known already, and holds sizes if its dtype is object, as when it came
from Shape. Only what an operator really reads at run time becomes a node or a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Array
from octavo.graph.sizes import Shape
from octavo.interop.quantized import Coded
from octavo.support import limits

_COPIES_OF_STORED = 8


@dataclass(frozen=True)
class Call:
    """One node, with its inputs translated. An absent input is None."""

    inputs: list[Any]
    attrs: Mapping[str, Any]
    opset: int
    output_count: int

    def optional(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None


def is_known(value: object) -> bool:
    return isinstance(value, np.ndarray)


def size_array(values: Any) -> Array:
    array = np.asarray(values, object)
    return array.astype(np.int64) if not any(isinstance(size, sizes.Expression) for size in array.flat) else array


class Values:
    """The builder, and the conversions from each kind of value."""

    def __init__(self, stored_elements: int) -> None:
        self.builder = Builder()
        self._computed, self._most_computed = 0, limits.COMPUTED_ELEMENTS + _COPIES_OF_STORED * stored_elements
        self.coded: dict[str, Coded] = {}
        self.names: dict[int, tuple[Array, str]] = {}  # the file's name for an array, by its id
        self._added: dict[int, tuple[object, str]] = {}

    def spend(self, elements: int) -> None:
        """Counts elements against the limit before they are computed, since a few nodes can describe any number."""
        self._computed += elements
        limits.check(self._computed, self._most_computed, "the graph", "elements in constants that it computes")

    def tensor(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if id(value) not in self._added:
            self._added[id(value)] = value, self._add(value)
        return self._added[id(value)][1]

    def operands(self, call: Call, count: int) -> list[Any]:
        """A node's first inputs as values of our graph, with None for those that are absent."""
        return [None if x is None else self.tensor(x) for x in map(call.optional, range(count))]

    def _add(self, value: Any) -> str:
        b, name = self.builder, self.names.get(id(getattr(value, "elements", value)), (None, None))[1]
        if isinstance(value, Coded):
            self.coded[made := b.constant(value.values(), name)] = value
            return made
        if not is_known(value):
            raise OctavoError(
                "it reads 8-bit codes, which Octavo takes only into DequantizeLinear or an integer product"
            )
        if value.dtype == object:
            parts = [b.reshape(b.size_value(size), (1,)) for size in value.ravel().tolist()]
            return b.reshape(parts[0] if len(parts) == 1 else b.emit("concat", *parts, axis=0), value.shape)
        with np.errstate(over="ignore"):
            dtype = {"b": bool, "i": np.int64, "u": np.int64}.get(value.dtype.kind, np.float32)
            return b.constant(value.astype(dtype), name)

    def shape(self, value: Any) -> Shape:
        return value.shape if is_known(value) else self.builder.shape(self.tensor(getattr(value, "source", value)))

    def rank(self, value: Any) -> int:
        return len(self.shape(value))

    def known(self, value: Any) -> Array | None:
        """Its elements, if they do not depend on the inputs."""
        if not isinstance(value, str):
            return value.values() if isinstance(value, Coded) else value if is_known(value) else None
        graph = self.builder.graph({"value": value})
        varies = graph.ancestors([value]) & graph.inputs.keys() or any(
            sizes.symbols_in(tuple(node.attrs.values())) for node in graph.nodes
        )
        if varies:
            return None
        self.spend(sum(sizes.evaluate(sizes.product(graph.types[node.name].shape), {}) for node in graph.nodes))
        return evaluate(graph, [value], {}, {})[0]

    def listed(self, value: Any, what: str) -> list[Any]:
        array = self.known(value)
        if array is None:
            raise OctavoError(f"its {what} depends on the values of the inputs")
        limits.check(array.size, limits.NODES, f"its {what}", "entries")
        return array.ravel().tolist()


Translator = Callable[[Values, Call], Any]
