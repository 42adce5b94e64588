"""Lets the recognisers look through the casts that a quantizer left inside attention, norms and activations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from octavo.compiler.passes.attention import as_attention
from octavo.compiler.passes.layers import LAYER_REWRITES
from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Graph, Node
from octavo.graph.patterns import producer


def recognise_through_casts(graph: Graph) -> Graph:
    """Offers the recognisers a twin of each node without casts. What they find reads the cast inputs of the pattern,
    and the casts inside it are gone."""
    twins: dict[str, str] = {}
    latest: dict[str, str] = {}  # for a twin, the last value with casts that it stands for

    def rule(builder: Builder, node: Node) -> str:
        real = builder.add(node, merge=False)
        if node.op == "identity":
            twins[real] = twins.get(node.input, node.input)
            latest[twins[real]] = real
            return real
        inputs = tuple(name and twins.get(name, name) for name in node.inputs)
        twin = node
        if inputs != node.inputs:
            twin = replace(node, name=builder.fresh_name(f"{node.name}.uncast"), inputs=inputs)
        twins[real] = real if twin is node else builder.add(twin, merge=False)
        latest[twins[real]] = real

        def with_casts(value: str) -> str:
            return latest.get(value, value)

        found = as_attention(builder, twin, with_casts) or _as_layer(builder, twin, with_casts)
        if found is not None:
            twins[found], latest[twins[real]] = (found, found)
        return found or real

    return rewrite(graph, rule) if any(graph.nodes_of("identity")) else graph


def _as_layer(builder: Builder, twin: Node, with_casts: Callable[[str], str]) -> str | None:
    found = next((value for rule in LAYER_REWRITES if (value := rule(builder, twin))), None)
    if found is None:
        return None
    layer = builder.producers[found]
    is_refined_norm = layer.op == "norm" and any(producer(builder, name, "norm") for name in twin.operands)
    source = layer.input if is_refined_norm else with_casts(layer.input)
    return builder.emit(layer.op, source, *layer.inputs[1:], **layer.attrs)
