"""Graph-to-graph functions that bring any importer's output to the forms that have fast kernels."""

from __future__ import annotations

from collections.abc import Callable

from octavo.compiler.passes.attention import recognise_attention
from octavo.compiler.passes.casts import absorb_casts, lift_casts
from octavo.compiler.passes.folding import fold_into_weights
from octavo.compiler.passes.layers import recognise_layers
from octavo.compiler.passes.layout import keep_channels_last
from octavo.compiler.passes.masks import read_masks
from octavo.compiler.passes.padding import fold_padding
from octavo.compiler.passes.simplify import drop_inner_dropout, simplify
from octavo.compiler.passes.through_casts import recognise_through_casts
from octavo.errors import OctavoError
from octavo.graph.ir import Graph
from octavo.graph.verify import verify

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    drop_inner_dropout,
    keep_channels_last,
    lift_casts,
    simplify,
    fold_padding,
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
