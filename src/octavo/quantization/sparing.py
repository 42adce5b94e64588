"""Gives some of a quantized graph's layers more bits, without quantizing the others again."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import replace

from octavo.formats import INT8_CHANNEL
from octavo.graph.builder import Builder
from octavo.graph.casts import OUTPUT
from octavo.graph.coarse import exact_form
from octavo.graph.ir import Cast, Graph, Node
from octavo.quantization.encoding import encode
from octavo.quantization.quantize import Quantized
from octavo.quantization.smoothing import Smoothing
from octavo.support.lazy_array import loaded


def spared(exact: Graph, quantized: Quantized, names: Collection[str]) -> Quantized:
    """The graph with more bits for these nodes: weights of under 8 bits become int8, and other nodes float."""
    graph, builder = quantized.graph, Builder.beside(quantized.graph)
    floats = set(names)

    @functools.cache
    def in_int8(name: str, given: Cast | None) -> tuple[str, Cast]:
        values, smoothing = exact.constants[name], Smoothing.of(given, graph.constants)
        return encode(builder, name, smoothing.weight(values) if smoothing else values, INT8_CHANNEL)

    @functools.cache
    def restored(name: str | None) -> str | None:
        if name is None or name not in exact.constants or builder.constants.get(name) is exact.constants[name]:
            return name
        return builder.constant(loaded(exact.constants[name]), name)

    def with_more_bits(node: Node) -> Node:
        plain, weight, given = exact.producers[node.name], node.casts.get("weight"), node.casts.get("input")
        if weight is None or weight.format.grid.bits >= 8:
            kept = {slot: cast for slot, cast in node.casts.items() if slot == OUTPUT}
            return replace(exact_form(node) or node, inputs=tuple(map(restored, plain.inputs)), casts=kept)
        floats.remove(node.name)
        codes, cast = in_int8(plain.weight, given)
        return replace(node.with_operands(weight=codes), casts={**node.casts, "weight": cast})

    for node in graph.nodes:
        builder.add(with_more_bits(node) if node.name in names else node, merge=False)
    return Quantized(
        builder.successor_to(graph),
        {name: noise for name, noise in quantized.noise.items() if name not in names},
        {name: share for name, share in quantized.clipped.items() if name not in floats},
        quantized.tentative - floats,
    )
