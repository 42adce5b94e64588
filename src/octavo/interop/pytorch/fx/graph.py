"""Writes a graph as FX rows with every cast explicit, in the layout of dmx-compressor's compiler graphs.

A graph of one layer uses dmx's names as they are, and a larger one puts each layer's path before them.
"""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Iterable
from typing import Any

from octavo.graph import sizes
from octavo.graph.attention_parts import spell_out_attention
from octavo.graph.casts import (
    OUTPUT,
    PARAMETER_SLOTS,
    apply_cast,
    family_of,
    slot_at,
    slots_of,
)
from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.graph.rotation_parts import spell_out_rotated_tables
from octavo.interop.pytorch.fx.calls import CALLS
from octavo.interop.pytorch.fx.casts import emit_cast
from octavo.interop.pytorch.fx.table import Global, Ref, Table

# The slots that dmx shows even when they are SAME.
_ALWAYS_SHOWN = {
    "linear": ("input", "weight", "bias", OUTPUT),
    "conv": ("input", "weight", "bias", OUTPUT),
    "add": ("input", "residual", OUTPUT),
    "matmul": ("input", "multiplier", OUTPUT),
    "norm": ("weight", "bias"),
}
_PLAIN_INPUT = ("embedding", "dropout", "activation")  # these layers' placeholder has no underscore
_GRAPH_MODULE_NAMES = ("graph", "code", "meta", "recompile", "constants")
_SIZE_FUNCTIONS = {"multiply": "operator.mul", "min": "torch.sym_min", "max": "torch.sym_max"}


def to_fx_table(graph: Graph) -> Table:
    return Writer(spell_out_rotated_tables(spell_out_attention(graph.extract(graph.outputs)))).write()


def _layer_paths(graph: Graph) -> dict[str, str]:
    """The attribute path that holds each node's tensors: its module's path, if it stands for that module."""
    attributes = _as_attributes(node.origin.module for node in graph.nodes)
    modules = set(attributes.values())
    around = {module.rsplit(".", cut)[0] for module in modules for cut in range(1, module.count(".") + 1)} | {""}
    taken, paths = set(around), {}
    for node in filter(slots_of, graph.nodes):
        path, count = attributes[node.origin.module], 0
        while path in taken or (count and path in modules):
            path, count = f"{attributes[node.origin.module]}.{node.kind}_{count}".lstrip("."), count + 1
        taken.add(path)
        paths[node.name] = f"{path}."
    return paths


def _as_attributes(modules: Iterable[str]) -> dict[str, str]:
    """Each module's path in names that FX can write as code, and that still differ."""
    paths = {"": ""}

    def attribute(module: str) -> str:
        if module not in paths:
            parent, _, name = module.rpartition(".")
            name = re.sub(r"\W", "_", name)
            if keyword.iskeyword(name) or (not parent and name.lstrip("_") in _GRAPH_MODULE_NAMES):
                name += "_"
            path = f"{attribute(parent)}.{name}".lstrip(".")
            while path in paths.values():
                path += "_"
            paths[module] = path
        return paths[module]

    return {module: attribute(module) for module in dict.fromkeys(modules)}


class Writer:
    def __init__(self, graph: Graph, as_dmx: bool = True) -> None:
        self.graph, self.table = graph, Table()
        layers = [node for node in graph.nodes if family_of(node) != "shape"]
        is_lone = as_dmx and len(layers) == 1 and all(spec.default is None for spec in graph.inputs.values())
        self.lone = layers[0] if is_lone else None
        self.paths = {self.lone.name: ""} if self.lone else _layer_paths(graph)
        self.values: dict[str, Ref] = {}
        self.waiting_inputs = list(graph.inputs)
        self.size = functools.cache(self._size)
        self.decoded = functools.cache(self._decoded)

    def write(self) -> Table:
        graph, table = self.graph, self.table
        if self.lone is None:
            self._declare_inputs()
        for node in graph.nodes:
            table.module = node.origin.module
            self.values[node.name] = self._node(node)
        table.module = ""
        for name in [*self.waiting_inputs]:
            self._value(name)
        results = {name: self._value(value) for name, value in graph.outputs.items()}
        is_tuple = list(results) == [f"output_{index}" for index in range(len(results))]
        returned = results["output"] if list(results) == ["output"] else (*results.values(),) if is_tuple else results
        table.add("output", "output", returned)
        return table

    def _declare_inputs(self) -> None:
        graph, table, self.waiting_inputs = self.graph, self.table, []
        specs = list(graph.inputs.items())
        for index, (name, _) in enumerate(specs):
            default = [None] if all(spec.default is not None for _, spec in specs[index:]) else []
            self.values[name] = table.add("placeholder", re.sub(r"\W", "_", name), *default)
        for name in graph.ignored_inputs:
            table.add("placeholder", name, None)
        for name, spec in specs:
            if spec.default is not None:
                shape = tuple(map(self.size, spec.type.shape))
                filled = table.call("torch.full", shape, spec.default, dtype=Global(f"torch.{spec.type.dtype}"))
                self.values[name] = table.call("octavo.given_or", self.values[name], filled)

    def _placeholder_name(self, value: str) -> str:
        assert self.lone is not None
        source = {index: self.graph.ancestors([name]) for index, name in enumerate(self.lone.inputs) if name}
        slots = {0: "input", **{index: slot for slot, index in slots_of(self.lone).items() if index}}
        index = next((index for index, names in source.items() if value in names), None)
        alone = index is not None and len(source[index] & self.graph.inputs.keys()) == 1
        if not alone or index not in slots:
            return re.sub(r"\W", "_", value)
        return slots[index] if index or family_of(self.lone) in _PLAIN_INPUT else "_input"

    def _value(self, name: str) -> Ref:
        # As in dmx, a lone layer's placeholder comes where it is first read, though never out of order.
        while name in self.waiting_inputs:
            first = self.waiting_inputs.pop(0)
            self.values[first] = self.table.add("placeholder", self._placeholder_name(first))
        if name not in self.values:
            target = f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[-32:]}_{len(self.table.attributes)}"
            self.values[name] = self.table.attribute("_constants.", target, lambda: self.graph.constants[name])
        return self.values[name]

    def _size(self, size: sizes.Size) -> Any:
        if isinstance(size, int):
            return size
        return sizes.fold(size, self.size, self._symbol, self._join_sizes, self._scaled_size)

    def _scaled_size(self, scaled: sizes.Scaled) -> Ref:
        size = self.size(scaled.size)
        if scaled.bits == 32:
            size = self.table.call("torch.scalar_tensor", size, dtype=Global("torch.float32"))
        return self.table.call("math.floor", self.table.call("operator.mul", size, scaled.factor))

    def _join_sizes(self, function: str, left: Any, right: Any) -> Any:
        return self.table.call(_SIZE_FUNCTIONS.get(function, f"operator.{function}"), left, right)

    def _symbol(self, symbol: str) -> Ref:
        if f"<{symbol}>" not in self.values:
            by_need = sorted(self.graph.inputs.items(), key=lambda entry: entry[1].default is not None)
            name, axis, times, offset = sizes.sources_of({name: spec.type.shape for name, spec in by_need})[symbol]
            length = self.table.add("call_method", "size", self._value(name), axis, name=symbol)
            length = self.table.call("operator.sub", length, offset) if offset else length
            self.values[f"<{symbol}>"] = length if times == 1 else self.table.call("operator.floordiv", length, times)
        return self.values[f"<{symbol}>"]

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._attribute, value))
        return self.size(value) if isinstance(value, sizes.Expression) else value

    def _decoded(self, name: str, cast: Cast | None) -> Array:
        if cast and name in self.graph.codes:
            return apply_cast(self.graph.codes[name], cast, self.graph.stored)
        return self.graph.constants[name]

    def _node(self, node: Node) -> Ref:
        table, path = self.table, self.paths.get(node.name, "")
        operands: list[Ref | None] = []
        for index, name in enumerate(node.inputs):
            slot = slot_at(node, index)
            if name is None or slot is None:
                operands.append(None if name is None else self._value(name))
            elif name in self.graph.stored and (slot in PARAMETER_SLOTS or name in self.graph.codes):
                target = slot if node.op == "embedding" else f"_{slot}"
                stored = table.attribute(path, target, functools.partial(self.decoded, name, node.casts.get(slot)))
                operands.append(self._cast(node, slot, stored, name))
            else:
                operands.append(self._cast(node, slot, self._value(name), name))
        attrs = {key: self._attribute(value) for key, value in node.attrs.items()}
        if node.op == "norm":
            attrs["shape"] = table.attribute(path, "normalized_shape", lambda: self.graph.types[node.name].shape[-1:])
            attrs["epsilon"] = table.attribute(path, "eps", lambda: node.attrs["epsilon"])
        return self._cast(node, OUTPUT, CALLS[node.op](table, *operands, **attrs), node.name)

    def _cast(self, node: Node, slot: str, x: Ref, value: str) -> Ref:
        kind = self.graph.types[value]
        if slot not in node.casts and (slot not in _ALWAYS_SHOWN.get(node.kind, ()) or kind.dtype != "float32"):
            return x
        return emit_cast(self.table, self.graph, node, slot, x, self.paths[node.name])
