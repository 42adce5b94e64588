"""Graph-to-graph functions that bring any importer's output to the forms that have fast kernels."""

from __future__ import annotations

from collections.abc import Callable

from octavo.errors import OctavoError
from octavo.graph.ir import Graph
from octavo.graph.verify import verify
from octavo.passes.attention import recognise_attention
from octavo.passes.layers import recognise_layers
from octavo.passes.masks import read_masks
from octavo.passes.simplify import drop_inner_dropout, simplify

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    drop_inner_dropout,
    simplify,
    recognise_layers,
    recognise_attention,
    simplify,
    read_masks,
    simplify,
)


def run_passes(graph: Graph) -> Graph:
    verify(graph)
    for index, step in enumerate(PASSES):
        try:
            graph = step(graph)
            verify(graph)
        except OctavoError as error:
            history = ", ".join(["import", *(earlier.__name__ for earlier in PASSES[:index])])
            raise OctavoError(f"the pass {step.__name__} failed (after {history}): {error}") from error
    return graph
