"""Graph-to-graph functions that bring any importer's output to the forms that have fast kernels."""

from __future__ import annotations

from collections.abc import Callable

from octavo.errors import OctavoError
from octavo.graph.ir import Graph
from octavo.graph.verify import verify
from octavo.passes.attention import recognise_attention
from octavo.passes.casts import absorb_casts, lift_casts
from octavo.passes.folding import fold_into_weights
from octavo.passes.layers import recognise_layers
from octavo.passes.layout import keep_channels_last
from octavo.passes.masks import read_masks
from octavo.passes.simplify import drop_inner_dropout, simplify
from octavo.passes.through_casts import recognise_through_casts

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    drop_inner_dropout,
    keep_channels_last,
    lift_casts,
    simplify,
    fold_into_weights,
    recognise_through_casts,
    recognise_layers,
    recognise_attention,
    lift_casts,
    simplify,
    read_masks,
    absorb_casts,
    simplify,
)


def run_passes(graph: Graph, drops_inner_casts: bool = False) -> Graph:
    verify(graph)
    passes = [step for step in PASSES if drops_inner_casts or step is not recognise_through_casts]
    for index, step in enumerate(passes):
        try:
            graph = step(graph)
            verify(graph)
        except OctavoError as error:
            history = ", ".join(["import", *(earlier.__name__ for earlier in passes[:index])])
            raise OctavoError(f"the pass {step.__name__} failed (after {history}): {error}") from error
    return graph
