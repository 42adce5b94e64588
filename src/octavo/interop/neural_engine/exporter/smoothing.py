"""Folds smoothing away, makes up for it, or drops it, since the format has no arithmetic before a layer."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from octavo.formats import INT8_CHANNEL, UINT8_STATIC, Codes
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.casts import byte_scaling
from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.graph.patterns import Values, producer
from octavo.graph.uncasting import unsmoothed
from octavo.interop.neural_engine.exporter.layers import STATIC_RECIPE, TARGET
from octavo.interop.neural_engine.exporter.outliers import plan_split, widen
from octavo.interop.shared_fits import change_nodes, static_cast, with_casts
from octavo.interop.target import Fitted, cannot_hold


def _uneven_smoothing(values: Values, node: Node) -> Cast | None:
    """A layer's input cast, if its smoothing differs by channel. Otherwise it only moves the range."""
    cast = node.casts.get("input") if node.op == "linear" else None
    if cast is None or cast.offset is None or cast.multiplier is None:
        return None
    is_even = np.ptp(values.constants[cast.offset]) == 0 and (values.constants[cast.multiplier] == 1).all()
    return None if is_even else cast


def centre_values(graph: Graph) -> Fitted | None:
    """Centres attention's values, so that the tokens whose probabilities round to zero count as the mean.

    A smoothed layer's input has a mean of zero, so its bias is the mean of its result. The next layer adds it back.
    """
    means: dict[str, Array] = {}  # by the layer that loses it, and by the attention that then lacks it
    for attention in graph.nodes_of("attention"):
        maker, reader = producer(graph, attention.operand("value"), "linear"), graph.sole_user(attention.name)
        if not (attention.casts and maker and maker.bias and reader and reader.op == "linear" and reader.casts):
            continue
        is_ranged = graph.ranges.keys() >= {maker.name, attention.name}
        is_alike = graph.types[maker.name] == graph.types[attention.name]
        if is_ranged and is_alike and graph.sole_user(maker.name) and _uneven_smoothing(graph, maker):
            means |= dict.fromkeys((maker.name, attention.name), graph.constants[maker.bias])

    def change(builder: Builder, node: Node) -> Node | None:
        if node.op == "linear" and node.name in means:
            return node.with_operands(bias=builder.shared_constant(np.zeros_like(means[node.name]), "no_bias"))
        if node.op != "linear" or (mean := means.get(node.input)) is None:
            return None
        cast = node.casts["input"]
        offset = builder.constant(builder.constants.get(cast.offset or "", 0) - mean, f"{node.name}:offset")
        multiplier = cast.multiplier or builder.shared_constant(np.ones_like(mean), "ones")
        return with_casts(node, input=replace(cast, offset=offset, multiplier=multiplier))

    fitted = change_nodes(graph, change, "layer", "Attention's values are centred, which moves a bias in {}")
    widened = {
        value: (graph.ranges[value][0] - float(mean.max()), graph.ranges[value][1] - float(mean.min()))
        for value, mean in means.items()
    }
    return fitted and fitted._replace(graph=replace(fitted.graph, ranges={**fitted.graph.ranges, **widened}))


def fold_smoothing_into_norms(graph: Graph) -> Fitted | None:
    """Folds a layer's smoothing into a copy of the norm before it. The residual still needs the original."""

    def change(builder: Builder, node: Node) -> Node | None:
        cast = _uneven_smoothing(builder, node)
        norm = cast and producer(builder, node.input, "norm")
        if not (cast and norm):
            return None
        x, gain, shift = norm.operands
        offset, multiplier = (builder.constants[name or ""] for name in (cast.offset, cast.multiplier))
        builder.stand_for(f"{norm.name}.smoothed", norm.origin)
        gain = builder.shared_constant(builder.constants[gain] * multiplier, f"{gain}:smoothed")
        shift = builder.shared_constant((builder.constants[shift] - offset) * multiplier, f"{shift}:smoothed")
        smoothed = builder.emit("norm", x, gain, shift, **norm.attrs)
        plain = replace(cast, offset=None, multiplier=None)
        return with_casts(node.with_operands(input=smoothed), input=plain)

    return change_nodes(graph, change, "layer", "Smoothing is folded into a norm, for {}")


def _requantized(builder: Builder, node: Node, source: str, cast: Cast, weight: Array, bias: Array) -> Node:
    stem, scaling = node.weight, INT8_CHANNEL.choose_scaling(weight)
    codes = Codes.pack(INT8_CHANNEL.grid.to_bits(INT8_CHANNEL.quantize(weight, scaling)), 8)
    inputs = source, builder.quantized_constant(codes, stem), builder.constant(bias, f"{stem}:bias")
    weight_cast = Cast(INT8_CHANNEL, builder.constant(scaling.scale, f"{stem}:scale"))
    return replace(node, inputs=inputs, casts={"input": cast, "weight": weight_cast})


def split_outliers(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        source = node.input if _uneven_smoothing(builder, node) else ""
        split = plan_split(graph, source) if source in graph.ranges else None
        if split is None:
            return None
        cast = static_cast(builder, source, UINT8_STATIC, graph.ranges[source][0], split.limit)
        scale, zero_point = byte_scaling(cast, builder.stored) or (0, 0)
        limit = (255 - zero_point) * scale
        copies = split.copies(limit)
        wider, (weight, bias) = widen(builder, source, copies, limit), unsmoothed(builder.stored, node)
        weight = np.concatenate([weight, weight[:, [channel for channel, _ in copies]]], axis=1)
        spare = sizes.evaluate(builder.shape(wider)[-1], {}) - weight.shape[1]
        return _requantized(builder, node, wider, cast, np.pad(weight, ((0, 0), (0, spare))), bias)

    return change_nodes(graph, change, "layer", "Smoothing gives way to copies of the outlying channels, in {}")


def drop_smoothing(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        if _uneven_smoothing(builder, node) is None:
            return None
        source = node.input
        if source not in graph.ranges:
            raise cannot_hold(TARGET, node, "the file has no range for its input without smoothing", STATIC_RECIPE)
        cast = static_cast(builder, source, UINT8_STATIC, *graph.ranges[source])
        return _requantized(builder, node, source, cast, *unsmoothed(builder.stored, node))

    return change_nodes(graph, change, "layer", "Smoothing is dropped and the weights are rounded again, in {}")
