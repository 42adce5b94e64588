"""One node as its translator sees it. It records what is read, so that the rest can be refused by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from octavo.graph.ops.record import expect
from octavo.interop.onnx.importer.values import Values


class Typed(NamedTuple):
    """A translated value and its ONNX element type, which may be narrower than the dtype that holds it."""

    value: Any
    element_type: ir.DataType | None


ABSENT = Typed(None, None)


class WatchedInputs(Sequence[Any]):
    """A node's inputs, with the places of those that are present and have not been read."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values
        self.unread = {place for place, value in enumerate(values) if value is not None}

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self._values))[index]
        self.unread.difference_update(places if isinstance(places, range) else [places])
        return self._values[index]


class WatchedAttributes(Mapping[str, Any]):
    """A node's attributes, with those that have not been read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self.unread = values, dict(values)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __getitem__(self, name: str) -> Any:
        self.unread.pop(name, None)
        return self._values[name]


@dataclass(frozen=True)
class Call:
    """One node, with its inputs translated. An absent input is None."""

    inputs: Sequence[Any]
    types: Sequence[ir.DataType | None]
    attrs: Mapping[str, Any]
    opset: int
    wanted: Sequence[bool]  # for each output, whether anything reads it
    run_subgraph: Callable[[ir.Graph, Sequence[Typed]], list[Typed]]

    def optional(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def typed(self, index: int) -> Typed:
        return Typed(self.inputs[index], self.types[index]) if index < len(self.inputs) else ABSENT

    def element_type(self, index: int) -> ir.DataType:
        found = self.typed(index).element_type
        expect(found is not None, f"its input {index + 1} is missing")
        assert found is not None
        return found

    def choice(self, name: str, default: Any, *others: Any) -> Any:
        """An attribute that must have one of these values."""
        value = self.attrs.get(name, default)
        expect(value in (default, *others), f"Octavo does not support its attribute {name}={value!r}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.choice(name, int(default), int(not default)))


# Gives a node's result, or a list of them. None leaves the node to the function that ONNX defines it by.
Translator = Callable[[Values, Call], Any]
