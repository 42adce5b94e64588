"""Turns what a caller passes into the arrays that a plan takes, or says what is wrong with it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.errors import OctavoError, first_line, unknown
from octavo.graph import sizes
from octavo.graph.ir import Array, Graph
from octavo.graph.patterns import call, match, number_in
from octavo.support import limits
from octavo.support.arrays import as_numpy

_REMEMBERED_SHAPES = 256


class Shapes(NamedTuple):
    """The concrete sizes of one call."""

    symbols: list[int]
    inputs: list[tuple[int, ...]]
    outputs: list[tuple[int, ...]]
    bytes: int  # of all the outputs


def value_bounds(graph: Graph) -> dict[str, tuple[int, int]]:
    """The lowest value allowed, and one past the highest, in each integer input that is a mask or indexes a table."""
    bounds = {}
    for name, spec in graph.inputs.items():
        tables = [user.weight for user in graph.users[name] if user.op == "embedding"]
        ends = [sizes.evaluate(graph.types[table].shape[0], {}) for table in tables]
        if spec.type.dtype == "int64" and (spec.is_mask or ends):
            bounds[name] = (0, 2 if spec.is_mask else min(ends))
    return bounds


def sought_ids(graph: Graph) -> dict[str, int]:
    """The id whose place the graph looks for in each row of an input, as BART's classifier does its end token's."""
    sought: dict[str, int] = {}
    for node in graph.nodes_of("reduce"):
        found = match(graph, node.input, call("where", call("equal", "ids", "id"), "places", "nowhere"))
        if found and found["ids"] in graph.inputs and any(user.op == "gather" for user in graph.users[node.name]):
            number = number_in(graph, found["id"])
            sought |= {} if number is None else {found["ids"]: int(number)}
    return sought


def made_up_inputs(graph: Graph, symbols: Mapping[str, int]) -> dict[str, Array]:
    """Random inputs of these sizes, with no padding."""
    random = np.random.default_rng(0)
    bounds, inputs = value_bounds(graph), {}
    for name, spec in graph.inputs.items():
        shape = [sizes.evaluate(size, symbols) for size in spec.type.shape]
        try:
            if spec.default is not None or spec.is_mask or spec.type.dtype == "bool":
                values: Any = np.full(shape, "pad" not in name if spec.default is None else spec.default)
            elif spec.type.dtype == "float32":
                values = random.standard_normal(shape)
            else:
                values = random.integers(*bounds.get(name, (0, 1)), shape)
        except (MemoryError, ValueError):
            raise OctavoError(f"an input of shape {shape} does not fit in memory") from None
        inputs[name] = np.asarray(values, spec.type.dtype)
    for name, token in sought_ids(graph).items():
        inputs[name][inputs[name] == token] = token == 0
        inputs[name][..., -1:] = token
    return inputs


class Signature:
    """Checks and converts a graph's inputs, and finds the sizes that they imply."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names = list(graph.inputs)
        self._specs = [(name, np.dtype(spec.type.dtype), spec) for name, spec in graph.inputs.items()]
        self._accepted = {*graph.inputs, *graph.ignored_inputs}
        self._shapes: dict[tuple[Any, ...], Shapes] = {}

    def bind(self, inputs: Any) -> tuple[list[Array], Shapes]:
        given = inputs if type(inputs) is dict else self._by_name(inputs)
        for name in given:
            if name not in self._accepted and given[name] is not None:
                raise unknown("input", name, self._names)
        arrays: list[Any] = []
        for name, dtype, spec in self._specs:
            array = given.get(name)
            if array is None:
                if spec.default is None:
                    raise OctavoError(f"the input {name!r} is missing. The model takes: {', '.join(self._names)}.")
            elif (
                type(array) is not np.ndarray
                or array.dtype != dtype
                or not (array.flags.c_contiguous and array.flags.aligned)
            ):
                array = _convert(name, array, dtype)
            if spec.is_mask and array is not None and dtype.kind == "f":
                _check_zeros_and_ones(name, array)
            arrays.append(array)

        key = tuple([None if array is None else array.shape for array in arrays])
        shapes = self._shapes.get(key)
        if shapes is None:
            if len(self._shapes) >= _REMEMBERED_SHAPES:
                self._shapes = {}
            shapes = self._shapes[key] = self.solve(key)
        if None in key:
            for index, (_, dtype, spec) in enumerate(self._specs):
                if arrays[index] is None:
                    arrays[index] = np.full(shapes.inputs[index], spec.default, dtype)
        return arrays, shapes

    def explain_values(self, arrays: Sequence[Array]) -> None:
        """Raises if an input holds a value that it must not. The plan checks that quickly, without saying much."""
        for name, (lowest, end) in value_bounds(self._graph).items():
            array = arrays[self._names.index(name)]
            if self._graph.inputs[name].is_mask:
                _check_zeros_and_ones(name, array)
            if (outside := np.argwhere((array < lowest) | (array >= end))).size:
                place = outside[0].tolist()
                raise OctavoError(
                    f"the input {name!r} has the id {array[tuple(place)]} at {place}, outside the model's "
                    f"vocabulary of {end} (0 to {end - 1}). Are the ids from this model's tokenizer?"
                )
        for name, token in sought_ids(self._graph).items():
            if (lacking := np.flatnonzero(~(arrays[self._names.index(name)] == token).any(axis=-1))).size:
                raise OctavoError(
                    f"row {lacking[0]} of the input {name!r} lacks the id {token}, whose place the model reads"
                )

    def _by_name(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            return inputs
        if not isinstance(inputs, tuple):
            if not hasattr(inputs, "shape"):
                raise OctavoError(
                    f"inputs must be a mapping by name or a tuple, not {type(inputs).__name__}. "
                    f"The model takes: {', '.join(self._names)}."
                )
            inputs = (inputs,)
        if len(inputs) > len(self._names):
            raise OctavoError(f"got {len(inputs)} inputs, but the model takes: {', '.join(self._names)}.")
        return dict(zip(self._names, inputs, strict=False))

    def solve(self, shapes: Sequence[tuple[int, ...] | None]) -> Shapes:
        """The sizes for inputs of these shapes, in order. None stands for one that is left to its default."""
        graph = self._graph
        present = [
            (name, spec.type, shape)
            for (name, _, spec), shape in zip(self._specs, shapes, strict=True)
            if shape is not None
        ]
        for name, kind, shape in present:
            if len(shape) != kind.rank:
                raise OctavoError(f"the input {name!r} has shape {list(shape)}, but the model takes {kind}")
        given = {name: shape for name, _, shape in present}
        sources = sizes.sources_of({name: kind.shape for name, kind, _ in present})
        symbols = {symbol: self._read_size(symbol, source, given[source.tensor]) for symbol, source in sources.items()}
        needed = sizes.symbols_in(tuple(kind.shape for kind in graph.types.values()))
        if unbound := needed - symbols.keys():
            raise OctavoError(f"none of the inputs that were given says how large {min(unbound)!r} is")

        def concrete(value: str) -> tuple[int, ...]:
            shape = tuple(max(0, sizes.evaluate(size, symbols)) for size in graph.types[value].shape)
            limits.check(math.prod(filter(None, shape)), limits.ELEMENTS, f"for these inputs, {value!r}", "elements")
            return shape

        for name, kind, shape in present:
            if shape != concrete(name):
                raise OctavoError(
                    f"the input {name!r} has shape {list(shape)}, but the model takes {kind}, "
                    f"which here is {list(concrete(name))}"
                )
        for name in graph.inputs.keys() - {name for name, _, _ in present}:
            limits.check(
                math.prod(concrete(name)),
                max(limits.COMPUTED_ELEMENTS, *(math.prod(shape) for _, _, shape in present), 0),
                f"the default for {name!r}",
                "elements",
            )
        outputs = [concrete(value) for value in graph.outputs.values()]
        return Shapes(
            [symbols.get(name, allowed.least) for name, allowed in graph.limits.items()],
            [concrete(name) for name in graph.inputs],
            outputs,
            sum(
                math.prod(shape) * np.dtype(graph.types[value].dtype).itemsize
                for shape, value in zip(outputs, graph.outputs.values(), strict=True)
            ),
        )

    def _read_size(self, symbol: str, source: sizes.SizeSource, shape: tuple[int, ...]) -> int:
        """A symbol's value in an input of this shape, which must be within its limits."""
        name, allowed, length = source.tensor, self._graph.limits[symbol], source.solve(shape[source.axis])
        if (below := length * source.times + source.offset) != shape[source.axis]:
            raise OctavoError(
                f"the input {name!r} has shape {list(shape)}, but the model takes {self._graph.inputs[name].type}, "
                f"so axis {source.axis} goes in steps of {source.times}. Make it {below + source.times}, for example."
            )
        found = f"the input {name!r} has " + (f"{length} tokens" if symbol == "tokens" else f"{symbol} = {length}")
        if length < allowed.least:
            raise OctavoError(f"{found}, but the model needs at least {allowed.least}")
        if allowed.most is not None and length > allowed.most:
            raise OctavoError(f"{found}, but the model takes at most {allowed.most}. Truncate or split the input.")
        return length


def _check_zeros_and_ones(name: str, array: Array) -> None:
    if (others := array[(array != 0) & (array != 1)]).size:
        raise OctavoError(f"the input {name!r} is a mask and must hold only 0 and 1, but it has {others[0]}")


def _convert(name: str, given: Any, dtype: np.dtype[Any]) -> Array:
    try:
        array = as_numpy(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise OctavoError(
            f"the input {name!r} is not a rectangular array of numbers; pad its rows alike ({first_line(error)})"
        ) from None
    if array.dtype.kind not in "biuf":
        raise OctavoError(f"the input {name!r} has dtype {array.dtype}, but the model takes {dtype}")
    with np.errstate(all="ignore"):
        converted = np.array(array, dtype, order="C")
    if dtype.kind != "f" and not np.can_cast(array.dtype, dtype) and (changed := array[converted != array]).size:
        wanted = "only 0 and 1" if dtype.kind == "b" else "whole numbers"
        raise OctavoError(
            f"the input {name!r} must hold {wanted} ({dtype}), but it is {array.dtype} and has {changed[0]}"
        )
    return converted
