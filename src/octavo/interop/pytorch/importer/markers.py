"""An operator that does nothing in PyTorch, and is a static cast in the graph. A quantized module's twin calls it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from octavo.formats import Grid, Scaling, parse_format
from octavo.graph.builder import Builder
from octavo.graph.ir import Graph
from octavo.graph.uncasting import without_casts
from octavo.interop.quantized import cast_statically

_marker = torch.library.custom_op(
    "octavo::cast_marker",
    lambda x, grid, scale, zero_point: x.clone(),
    mutates_args=(),
    schema="(Tensor x, str grid, float scale, int zero_point) -> Tensor",
)
_marker.register_fake(lambda x, *_: torch.empty_like(x))
MARKER = torch.ops.octavo.cast_marker.default


def marked(x: Any, grid: Grid, scale: float, zero_point: int) -> Any:
    return MARKER(x, str(grid), scale, zero_point)


def translate_marker(b: Builder, out: object, x: str, grid: str, scale: float, zero_point: int) -> str:
    return cast_statically(b, x, parse_format(grid).grid, Scaling(np.array(scale), np.array(zero_point)))


def without_markers(graph: Graph) -> Graph:
    """The graph as the module that was traced computes it."""
    return without_casts(graph) if any(node.origin.operator == str(MARKER) for node in graph.nodes) else graph
