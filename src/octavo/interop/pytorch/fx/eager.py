"""Runs any part of a float graph in PyTorch, on any device and with gradients, by making its FX calls at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from octavo.graph.attention_parts import spell_out_attention
from octavo.graph.interpreter import concrete_attributes, symbols_of
from octavo.graph.ir import Array, Graph, Node
from octavo.interop.pytorch.fx.calls import CALLS
from octavo.interop.pytorch.fx.module import named
from octavo.interop.pytorch.fx.table import Global, Table

Tensors = dict[str, torch.Tensor]


class _Immediate(Table):
    """A table that keeps no rows, and gives each call's result in place of a reference to it."""

    def add(self, opcode: str, target: str, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        first, *rest = (named(argument) if isinstance(argument, Global) else argument for argument in args)
        if opcode == "call_method":
            return getattr(first, target)(*rest, **kwargs)
        return named(target)(first, *rest, **kwargs)


def as_tensor(array: Array, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)


class EagerGraph:
    """A graph with no casts, ready to run. `constants` are filled as they are read, and may be replaced."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph, self.device = spell_out_attention(graph, lean=True), device
        self.constants: Tensors = {}

    def run(self, inputs: Mapping[str, Array], wanted: Iterable[str], given: Tensors | None = None) -> Tensors:
        """Any values of the graph, from its inputs and any others that are `given`."""
        graph, wanted = self.graph, list(wanted)
        values = {name: as_tensor(array, self.device) for name, array in inputs.items()} | (given or {})
        needed, symbols = graph.ancestors(wanted, values), symbols_of(graph, inputs)
        nodes = [node for node in graph.nodes if node.name in needed and node.name not in values]
        readers = Counter([*wanted, *(name for node in nodes for name in node.operands)])
        for name in needed & graph.constants.keys() - self.constants.keys():
            self.constants[name] = as_tensor(graph.constants[name], self.device)
        values |= self.constants
        with torch.device(self.device):
            for node in nodes:
                values[node.name] = self._call(node, values, symbols)
                for name in node.operands:
                    readers[name] -= 1
                    if not readers[name]:
                        del values[name]
        return {name: values[name] for name in wanted}

    def _call(self, node: Node, values: Tensors, symbols: Mapping[str, int]) -> Any:
        attrs = concrete_attributes(node, symbols)
        if node.op == "norm":
            attrs["shape"] = self.graph.types[node.name].shape[-1:]
        return CALLS[node.op](_Immediate(), *(name and values[name] for name in node.inputs), **attrs)
