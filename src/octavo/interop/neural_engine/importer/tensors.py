"""The engine's tensors as values of our graph, with their ranges and their shape patterns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from octavo.errors import unknown
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Array
from octavo.graph.ops.record import expect
from octavo.graph.sizes import Shape, Size
from octavo.interop.neural_engine.dialect import Coding
from octavo.interop.neural_engine.importer.files import Files, Operator

BATCH, TOKENS = sizes.symbol("batch"), sizes.symbol("tokens")


class Tensors:
    def __init__(self, files: Files) -> None:
        self.files, self.builder = files, Builder()
        self.values: dict[str, str] = {}
        self.codings: dict[str, Coding] = {}
        self.ranges: dict[str, tuple[float, ...]] = {}

    def note_range(self, value: str, names: Sequence[str]) -> None:
        lowest, highest = self.bounds(names)
        self.ranges[value] = float(lowest.min()), float(highest.max())

    def value(self, name: str) -> str:
        """A tensor's value in our graph. It is real even where the engine has codes: its reader gets the cast."""
        if name not in self.values:
            array = self.files.constants[name]
            expect(array.itemsize == 4, f"it cannot take the 8-bit constant {name!r} there")
            self.values[name] = self.builder.constant(array.astype("int64") if array.dtype.kind == "i" else array, name)
        return self.values[name]

    def plain(self, name: str) -> str:
        expect(name not in self.codings, f"it cannot take the 8-bit tensor {name!r} there")
        return self.value(name)

    def constant(self, name: str) -> Array:
        expect(name in self.files.constants, f"{name!r} must be a constant. Is the model dynamically quantized?")
        return self.files.constants[name]

    def bounds(self, names: Sequence[str]) -> tuple[Array, Array]:
        expect(len(names) == 2, "it lacks the min and max of an 8-bit tensor")
        lowest, highest = (self.constant(name).ravel() for name in names)
        is_range = lowest.dtype == highest.dtype == np.float32 and lowest.shape == highest.shape
        expect(
            is_range and np.isfinite(highest - lowest).all() and (lowest <= highest).all(),
            f"{names[0]!r} and {names[1]!r} are not a range",
        )
        return lowest, highest

    def coding(self, dtype: str, names: Sequence[str]) -> Coding | None:
        if dtype not in ("fp32", "u8", "s8"):
            raise unknown("output_dtype", dtype, ("fp32", "u8", "s8"))
        if dtype == "fp32":
            return None
        lowest, highest = self.bounds(names)
        expect(lowest.size == 1, f"{names[0]!r} must be one number for the whole tensor")
        return Coding(dtype, lowest.item(), highest.item())

    def coding_read(self, name: str, names: Sequence[str]) -> Coding | None:
        """The coding of an operand, which must be the one that it was made with."""
        made = self.codings.get(name)
        read = made and self.coding(made.dtype, names)
        expect(
            not (made and read) or (made.per_unit, made.origin) == (read.per_unit, read.origin),
            f"it reads {name!r} with another range than it was quantized with",
        )
        return made

    def define(self, name: str, value: str, coding: Coding | None = None) -> None:
        self.values[name] = value
        if coding is not None:
            self.codings[name] = coding

    def by_token(self, value: str) -> str:
        """Gives a value a batch axis, if its rows are all the tokens of the batch."""
        shape = self.builder.shape(value)
        return self.builder.reshape(value, (BATCH, TOKENS, *shape[1:])) if shape[:1] == (BATCH * TOKENS,) else value

    def permuted(self, value: str, operator: Operator, key: str) -> str:
        order, kind = operator.ints(key), self.builder.types[value]
        expect(not order or len(order) == kind.rank, f"its {key} does not fit {kind}")
        return self.builder.emit("transpose", value, order=tuple(order)) if order != list(range(len(order))) else value

    def pattern(self, operator: Operator, keys: tuple[str, str], value: str, first_axis: int = 0) -> Shape:
        """The shape that an operator's pattern and dims give. Its last input is the source of sizes."""
        dims = operator.ints(keys[1])
        source = self.builder.shape(self.value(operator.inputs[-1])) if dims else ()
        expect(all(0 <= axis < len(source) for axis in dims), f"its {keys[1]} names an axis that its last input lacks")
        taken = [source[axis] for axis in dims]
        shape: list[Size] = [taken.pop(0) if size == -1 and taken else size for size in operator.ints(keys[0])]
        is_valid = shape.count(-1) <= 1 and all(not isinstance(size, int) or size == -1 or size > 0 for size in shape)
        expect(shape and is_valid, f"its {keys[0]} is not a valid shape")
        if -1 in shape:
            shape[shape.index(-1)] = sizes.divide_exactly(
                sizes.product(self.builder.shape(value)), -sizes.product(shape)
            )
        merged = [axis - first_axis for axis in operator.ints("mul")]
        expect(all(0 <= axis < len(shape) for axis in merged), "its mul names an axis that its shape lacks")
        if merged:
            rest = [size for axis, size in enumerate(shape) if axis > merged[0] and axis not in merged]
            shape = [*shape[: merged[0]], sizes.product(shape[axis] for axis in merged), *rest]
        return tuple(shape)

    def reshaped(self, value: str, operator: Operator, first_axis: int = 0) -> str:
        """The reshape that several operators can end in."""
        if "reshape" not in operator.attrs:
            return value
        return self.builder.reshape(value, self.pattern(operator, ("reshape", "reshape_dims"), value, first_axis))


def without_shape_source(operator: Operator) -> list[str]:
    return list(operator.inputs[:-1] if "reshape_dims" in operator.attrs else operator.inputs)
