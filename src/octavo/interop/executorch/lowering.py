"""Takes the FX graph through ExecuTorch's own lowering, and reads off what it delegated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from octavo.errors import OctavoError, first_line
from octavo.graph import sizes
from octavo.graph.ir import Graph
from octavo.interop.executorch.writer import to_table
from octavo.interop.pytorch.fx.module import to_graph_module
from octavo.support.quiet import quiet

_LAYERS = {"linear layer": ("linear", "addmm", "mm"), "convolution": ("convolution",)}


@dataclass(frozen=True)
class Lowered:
    """A serialized program, and what became of the graph in it."""

    program: bytes
    planned_bytes: int  # what the runtime allocates to load it
    modules: dict[int, str]  # by debug handle
    layers: dict[str, tuple[int, list[str]]]  # by kind: how many XNNPACK took, and the modules of the rest
    portable: list[str]


def lower(graph: Graph, limits: Mapping[str, int]) -> Lowered:
    # Export fixes a size that is 1 in its example.
    example = {
        name: min(limits[name], span.nearest(2 + place)) for place, (name, span) in enumerate(graph.limits.items())
    }
    dims = {
        name: torch.export.Dim(name, min=graph.limits[name].least, max=most)
        for name, most in limits.items()
        if example[name] > 1 and most > graph.limits[name].least
    }
    kinds = [spec.type for spec in graph.inputs.values()]
    inputs = tuple(
        torch.zeros([sizes.evaluate(size, example) for size in kind.shape], dtype=getattr(torch, kind.dtype))
        for kind in kinds
    )
    shapes = tuple({axis: _as_dim(size, dims) for axis, size in enumerate(kind.shape)} for kind in kinds)

    table = to_table(graph)
    module, paths = to_graph_module(table), {row.name: row.module for row in table.rows}
    for node in module.graph.nodes:
        node.meta["custom"] = {"module": paths[node.name]}
    try:
        with quiet():
            program = torch.export.export(module, inputs, dynamic_shapes=shapes)
            edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
            top = edge.exported_program().graph_module
            left, inside = _calls(top), [node for part in top.children() for node in _calls(part.original_module)]
            found = {
                node.meta["debug_handle"]: _module_of(node) for node in (*left, *inside) if "debug_handle" in node.meta
            }
            layers = {
                noun: (
                    sum(_name(node) in names for node in inside),
                    [_module_of(node) for node in left if _name(node) in names],
                )
                for noun, names in _LAYERS.items()
            }
            portable = sorted({_name(node) for node in left if hasattr(node.target, "_schema")})
            final = edge.to_executorch()
            data, planned = final.buffer, sum(final.executorch_program.execution_plan[0].non_const_buffer_sizes)
    except Exception as error:
        raise OctavoError(f"ExecuTorch cannot lower this model: {first_line(error)}") from error
    return Lowered(data, planned, dict(sorted(found.items())), layers, portable)


def _as_dim(size: sizes.Size, dims: dict[str, Any]) -> Any:
    """A size as `torch.export` declares it, or None if it is fixed."""
    name, times, offset = sizes.linear_parts(size) or ("", 1, 0)
    if name not in dims:
        return None
    dim = dims[name] if times == 1 else times * dims[name]
    return dim + offset if offset else dim


def _calls(module: Any) -> list[Any]:
    return [node for node in module.graph.nodes if node.op == "call_function"]


def _name(node: Any) -> str:
    return node.target._schema.name.rpartition(":")[2] if hasattr(node.target, "_schema") else ""


def _module_of(node: Any) -> str:
    return node.meta.get("custom", {}).get("module", "")
