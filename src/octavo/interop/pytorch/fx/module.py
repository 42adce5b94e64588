"""Makes FX rows into a runnable GraphModule, and defines the `octavo` operators that they call."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from typing import Any

import numpy as np
import torch

from octavo.formats import Grid, Scaling, parse_format
from octavo.graph.ops.elementwise import COARSE_FORMS, elementwise
from octavo.interop.pytorch.fx.table import Global, Ref, Table

_NAMESPACES = {"torch": torch, "math": math, "operator": operator, "octavo": torch.ops.octavo}


def _for_each_value(part: Any, x: Any) -> Any:
    """Repeats a scale or zero point that has one entry for each equal block along the last axis."""
    in_blocks = part.ndim and 1 < part.shape[-1] < x.shape[-1]
    return part.repeat_interleave(x.shape[-1] // part.shape[-1], dim=-1) if in_blocks else part


def _quantize(x: Any, scale: Any, zero_point: Any, format: str, axis: int = -1) -> Any:
    """Rounds to the format's elements. If it finds its scales at each call, they come multiplied by those."""
    parsed, values = parse_format(format), x.detach().float().numpy()
    scales, zero_points = (_for_each_value(part, x).detach().float().numpy() for part in (scale, zero_point))
    with np.errstate(all="ignore"):
        if isinstance(parsed, Grid) or parsed.is_static or scale.ndim:
            scaling = Scaling(np.where(scales == 0, np.inf, scales), zero_points)
            elements = parsed.grid.quantize_scaled(np.atleast_1d(values), scaling, 0).reshape(values.shape)
        else:
            elements = np.moveaxis(parsed.round_trip(np.moveaxis(values / scales + zero_points, axis, -1)), -1, axis)
    return torch.from_numpy(np.array(elements, np.float32, order="C"))


def _dequantize(x: Any, scale: Any, zero_point: Any) -> Any:
    return ((x - _for_each_value(zero_point, x)) * _for_each_value(scale, x)).contiguous()


def _coarse(x: Any, function: str) -> Any:
    return torch.from_numpy(
        np.array(elementwise(x.detach().float().numpy(), function=COARSE_FORMS[function]), order="C")
    )


def _given_or(x: Any, otherwise: Any) -> Any:
    return (otherwise if x is None else x.to(otherwise.dtype)).clone()


for _name, _function, _schema in (
    ("quantize", _quantize, "(Tensor x, Tensor scale, Tensor zero_point, str format, int axis=-1) -> Tensor"),
    ("dequantize", _dequantize, "(Tensor x, Tensor scale, Tensor zero_point) -> Tensor"),
    ("coarse", _coarse, "(Tensor x, str function) -> Tensor"),
    ("given_or", _given_or, "(Tensor? x, Tensor otherwise) -> Tensor"),
):
    _operator = torch.library.custom_op(f"octavo::{_name}", _function, mutates_args=(), schema=_schema)
    _operator.register_fake((lambda x, *_: x.new_empty(x.shape)) if _function in (_quantize, _coarse) else _function)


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
