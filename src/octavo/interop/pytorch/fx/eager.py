"""Runs any part of a graph in PyTorch, on any device and with gradients, by making its FX calls at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from octavo.graph.attention_parts import spell_out_attention
from octavo.graph.casts import OUTPUT, slot_at
from octavo.graph.interpreter import concrete_attributes, symbols_of
from octavo.graph.ir import Array, Graph, Node
from octavo.graph.rotation_parts import spell_out_rotated_tables
from octavo.interop.pytorch.fx.calls import CALLS
from octavo.interop.pytorch.fx.casts import emit_cast
from octavo.interop.pytorch.fx.module import named
from octavo.interop.pytorch.fx.table import Global, Table

Tensors = dict[str, torch.Tensor]


class _Immediate(Table):
    """A table that keeps no rows, and gives each call's result in place of a reference to it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._tensors = device, Tensors()

    def add(self, opcode: str, target: str, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        first, *rest = (named(argument) if isinstance(argument, Global) else argument for argument in args)
        if opcode == "call_method":
            return getattr(first, target)(*rest, **kwargs)
        return named(target)(first, *rest, **kwargs)

    def attribute(self, path: str, name: str, value: Callable[[], Any]) -> Any:
        if path + name not in self._tensors:
            self._tensors[path + name] = as_tensor(value(), self._device)
        return self._tensors[path + name]


def as_tensor(array: Array, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # it is kept, and may later meet a gradient
        return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)


class EagerGraph:
    """A graph with no codes, ready to run. `constants` are filled as they are read, and may be replaced.

    If it is `lean`, a query that sees no key gets the mean value, and attention must have no casts inside.
    """

    def __init__(self, graph: Graph, device: torch.device, lean: bool = True) -> None:
        self.graph, self.device = spell_out_rotated_tables(spell_out_attention(graph, lean)), device
        self.constants: Tensors = {}
        self._table = _Immediate(device)

    def run(self, inputs: Mapping[str, Array], wanted: Iterable[str], given: Tensors | None = None) -> Tensors:
        """Any values of the graph, from its inputs and any others that are `given`."""
        values = {name: as_tensor(array, self.device) for name, array in inputs.items()}
        return self.evaluate(wanted, values | (given or {}), symbols_of(self.graph, inputs))

    def evaluate(self, wanted: Iterable[str], given: Tensors, symbols: Mapping[str, int]) -> Tensors:
        """As `run`, from tensors alone. Those that are `given` may also stand for constants."""
        graph, wanted = self.graph, list(wanted)
        needed = graph.ancestors(wanted, given)
        nodes = [node for node in graph.nodes if node.name in needed and node.name not in given]
        readers = Counter([*wanted, *(name for node in nodes for name in node.operands)])
        for name in readers.keys() & graph.constants.keys() - self.constants.keys() - given.keys():
            self.constants[name] = as_tensor(graph.constants[name], self.device)
        values = self.constants | given
        with torch.device(self.device):
            for node in nodes:
                values[node.name] = self._call(node, values, symbols)
                for name in node.operands:
                    readers[name] -= 1
                    if not readers[name]:
                        del values[name]
        return {name: values[name] for name in wanted}

    def _call(self, node: Node, values: Tensors, symbols: Mapping[str, int]) -> Any:
        def cast(slot: str | None, x: Any) -> Any:
            if slot is None or slot not in node.casts:
                return x
            return emit_cast(self._table, self.graph, node, slot, x, f"{node.name}/", shows_same=False)

        attrs = concrete_attributes(node, symbols)
        if node.op == "norm":
            attrs["shape"] = self.graph.types[node.name].shape[-1:]
        operands = [name and values[name] for name in node.inputs]
        if node.casts:
            operands = [cast(slot_at(node, index), x) for index, x in enumerate(operands)]
        return cast(OUTPUT, CALLS[node.op](self._table, *operands, **attrs))
