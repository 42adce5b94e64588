"""Says why a compiled graph still spells out what the passes look for, by offering them its nodes again.

Files store no reasons, so an old one explains itself too, and only inspecting pays.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from octavo.compiler.passes.attention import as_attention
from octavo.compiler.passes.folding import fold_batch_norm
from octavo.compiler.passes.layers import as_activation, as_norm
from octavo.compiler.passes.masks import unread_bias
from octavo.compiler.passes.products import absorb_bias, as_linear
from octavo.graph.builder import Builder, Declined, Missed, Rewrite
from octavo.graph.ir import Graph, Trait
from octavo.graph.uncasting import without_casts


def missed_rewrites(graph: Graph) -> Iterator[Missed]:
    plain = without_casts(graph, but_for=Trait.WEIGHTED)  # as the passes saw it, before a recipe added casts
    rewrites: dict[str, Rewrite] = {
        "Attention is spelled out": as_attention,
        "Attention adds a whole bias": unread_bias,
        "A norm is spelled out": as_norm,
        "An activation is spelled out": as_activation,
        "A product with a constant is not a linear layer": as_linear,
        "An added constant is not a layer's bias": absorb_bias,
        "A batch norm is not folded": functools.partial(fold_batch_norm, plain),
    }
    builder, with_casts = Builder.extending(plain), Builder.extending(graph)
    for node in plain.nodes:
        for what, attempt in rewrites.items():
            if isinstance(result := attempt(builder, node), Declined):
                yield Missed(node, what, result.why)
            elif result and not attempt(with_casts, graph.producers[node.name]):
                yield Missed(node, what, "there are casts inside it")
