"""Gives the graph of a quantized model's float twin the codes and casts that the model came with.

Neither a quantized module nor a quantized checkpoint can be traced. So a *twin* is, whose weights are the values that
the codes stand for. Its graph's constants are then known by those values, whatever renamed or copied them on the way.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from octavo.formats import Format
from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.graph.patterns import before_views
from octavo.interop.quantized import Coded, with_coded_weights

CastInput: TypeAlias = Callable[[Builder, str], str]  # emits the cast of a layer's input, and gives its result


def casting_to(format: Format) -> CastInput:
    """The cast of an input to a format that finds its own scales."""
    return lambda builder, x: builder.cast(x, Cast(format))


@dataclass(frozen=True)
class QuantizedLayer:
    """A layer as its source stores it. `read` is called when its codes are wanted, since all would fill memory.

    With an `order`, the codes' columns are the weight's in that order, which brings each group's together. If it
    `is_turned`, the twin holds the weight as [inputs, outputs].
    """

    name: str
    shape: tuple[int, ...]  # in the twin
    read: Callable[[], Coded]
    cast_input: CastInput | None = None
    order: Array | None = None
    is_turned: bool = False

    @classmethod
    def in_memory(cls, name: str, coded: Coded, cast_input: CastInput | None) -> QuantizedLayer:
        return cls(name, coded.elements.shape, lambda: coded, cast_input)

    def values(self, rows: slice = slice(None)) -> Array:
        """Some rows of the twin's weight."""
        coded = self.read()
        values = (coded if self.is_turned else coded.rows(rows)).values()
        values = values if self.order is None else values[:, np.argsort(self.order)]
        return np.ascontiguousarray(values.T[rows] if self.is_turned else values)


def _shared_ending(first: str, second: str) -> int:
    pairs = zip(reversed(first.split(".")), reversed(second.split(".")), strict=False)
    return sum(itertools.takewhile(bool, (ours == theirs for ours, theirs in pairs)))


def _layers_by_constant(graph: Graph, layers: Sequence[QuantizedLayer]) -> dict[str, QuantizedLayer]:
    alike, found = defaultdict(list), {}
    for layer in layers:
        alike[layer.shape].append(layer)
    for name, values in graph.constants.items():
        # Names only say which to try first, and tell apart layers with equal weights.
        for layer in sorted(alike.get(values.shape, ()), key=lambda layer: -_shared_ending(name, layer.name)):
            if np.array_equal(layer.values(slice(1)), values[:1]) and np.array_equal(layer.values(), values):
                found[name] = layer
                break
    return found


class _Reading(Mapping[str, Coded]):
    """The layers' codes, each read when it is asked for."""

    def __init__(self, layers: Mapping[str, QuantizedLayer]) -> None:
        self._layers = layers

    def __getitem__(self, name: str) -> Coded:
        layer = self._layers[name]
        return layer.read().transposed() if layer.is_turned else layer.read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)


def with_source_casts(graph: Graph, layers: Sequence[QuantizedLayer]) -> Graph:
    found = _layers_by_constant(graph, layers)

    def prepare_input(builder: Builder, node: Node) -> str | None:
        if node.op not in ("linear", "matmul"):
            return None
        x, weight = node.operands[:2]
        weight = before_views(builder, weight, "transpose")
        if (layer := found.get(weight)) is None:
            return None
        if layer.order is not None:
            x = builder.emit("gather", x, builder.shared_constant(layer.order, "order"), axis=builder.types[x].rank - 1)
        x = layer.cast_input(builder, x) if layer.cast_input else x
        return builder.add(node.with_operands(input=x), merge=False)

    # A table's columns cannot be reordered, so such a one stays in float.
    looked_up = {node.weight for node in graph.nodes_of("embedding")}
    found = {name: layer for name, layer in found.items() if layer.order is None or name not in looked_up}
    return with_coded_weights(rewrite(graph, prepare_input), _Reading(found))
