"""Makes FX rows into a runnable GraphModule."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from typing import Any

import numpy as np
import torch

from octavo.interop.pytorch.fx import operators
from octavo.interop.pytorch.fx.table import Global, Ref, Table

_NAMESPACES = {"torch": torch, "math": math, "operator": operator, "octavo": operators.NAMESPACE}


def named(dotted: str) -> Any:
    root, *rest = dotted.split(".")
    return functools.reduce(getattr, rest, _NAMESPACES[root])


def to_graph_module(table: Table) -> Any:
    graph = torch.fx.Graph()
    nodes: dict[str, Any] = {}

    def resolve(argument: Any) -> Any:
        if isinstance(argument, Ref):
            return named(argument) if isinstance(argument, Global) else nodes[argument]
        return argument

    for row in table.rows:
        args, kwargs = torch.fx.node.map_aggregate((row.args, row.kwargs), resolve)
        target = named(row.target) if row.opcode == "call_function" else row.target
        nodes[row.name] = graph.create_node(row.opcode, target, args, kwargs, row.name)

    tensors: dict[int, tuple[Any, Any]] = {}  # tied weights stay one tensor

    def attribute(value: Any) -> Any:
        if isinstance(value, np.ndarray) and id(value) not in tensors:
            tensors[id(value)] = value, torch.from_numpy(np.array(value))
        return tensors[id(value)][1] if isinstance(value, np.ndarray) else value

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not reference an nn.Module")  # a norm's shape and epsilon
        attributes = {target: attribute(read()) for target, read in table.attributes.items()}
        return torch.fx.GraphModule(attributes, graph).eval()
