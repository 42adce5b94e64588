"""Fits a graph to what the format can say: fixed ranges for whole tensors, and no arithmetic before a layer."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from octavo.exporters.neural_engine.layers import TARGET, TRANSPOSED_EPSILON, is_sparse
from octavo.exporters.neural_engine.outliers import plan_split, widen
from octavo.exporters.shared_fits import change_nodes, static_cast, with_casts
from octavo.exporters.target import Fit, Fitted, cannot_hold
from octavo.formats import INT8_CHANNEL, INT8_STATIC, UINT8_STATIC, Codes, Integer
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.casts import byte_scaling
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.graph.ops.attention import INT8_CASTS, VALUE
from octavo.graph.patterns import producer
from octavo.graph.uncasting import unsmoothed

_STATIC = '"int8-static", which needs calibration data, or "float"'


def refuse_other_casts(graph: Graph) -> None:
    for node in graph.nodes:
        if not node.casts or (node.op == "attention" and node.casts == INT8_CASTS):
            continue
        if node.op == "embedding" and node.casts.keys() == {"weight"}:
            continue
        if node.op != "linear" or node.casts.keys() != {"input", "weight"}:
            raise cannot_hold(TARGET, node, f"the format has no cast for its {' and '.join(node.casts)}", _STATIC)
        source, weight = node.casts["input"], node.casts["weight"].format
        if weight.grid != Integer(8) or weight.block or weight.has_zero_point or node.operands[1] not in graph.codes:
            raise cannot_hold(TARGET, node, f"its weight is {weight}, and the engine takes {INT8_CHANNEL}", _STATIC)
        if byte_scaling(source, graph.stored) is None:
            raise cannot_hold(
                TARGET, node, f"its input is {source.format}, and the engine needs a static scale", _STATIC
            )


def count_positions(graph: Graph) -> Fitted | None:
    """RoBERTa counts the ids that are not padding. With padding on the right only, that is the column."""

    def change(builder: Builder, node: Node) -> Node | None:
        ids = node.operands[0] if node.op == "embedding" else ""
        if ids not in graph.producers or not graph.ancestors([ids]) & graph.inputs.keys():
            return None
        shape = graph.types[ids].shape
        first, second = (_on_real_tokens(graph, ids, token) for token in (4, 5))
        step = int(first[1] - first[0]) if len(shape) == 2 else -1
        if step not in (0, 1) or not (first == second).all() or (np.diff(first) != step).any():
            raise cannot_hold(TARGET, node, "its ids are neither an input nor a count of positions")
        counted = builder.reshape(builder.range(shape[1], int(first[0]), step), (1, shape[1]))
        return replace(node, inputs=(builder.broadcast(counted, shape), *node.inputs[1:]))

    return change_nodes(graph, change, "table", "Positions follow the column and not the ids, in {}")


def _on_real_tokens(graph: Graph, ids: str, token: int) -> Array:
    symbols = dict.fromkeys(graph.limits, 1) | {"tokens": 8}
    given = {
        name: np.full((1, 8), token if spec.default is None else spec.default, spec.type.dtype)
        for name, spec in graph.inputs.items()
    }
    return evaluate(graph, [ids], given, symbols)[0].ravel()


def use_tanh_gelu(graph: Graph) -> Fitted | None:
    def change(_: Builder, node: Node) -> Node | None:
        return replace(node, attrs={"function": "gelu_tanh"}) if node.kind == "gelu" else None

    return change_nodes(graph, change, "layer", "GELU takes its tanh form, in {}")


def _uneven_smoothing(builder: Builder, node: Node) -> Cast | None:
    """One offset for all the channels only moves the range, which the format can say."""
    cast = node.casts.get("input") if node.op == "linear" else None
    if cast is None or cast.offset is None or cast.multiplier is None:
        return None
    is_even = np.ptp(builder.constants[cast.offset]) == 0 and (builder.constants[cast.multiplier] == 1).all()
    return None if is_even else cast


def fold_smoothing_into_norms(graph: Graph) -> Fitted | None:
    """The residual still needs the norm's own result, so the layer gets a second norm."""

    def change(builder: Builder, node: Node) -> Node | None:
        cast = _uneven_smoothing(builder, node)
        norm = cast and producer(builder, node.operands[0], "norm")
        if not (cast and norm):
            return None
        x, gain, shift = norm.operands
        offset, multiplier = (builder.constants[name or ""] for name in (cast.offset, cast.multiplier))
        builder.stand_for(f"{norm.name}.smoothed", norm.origin)
        gain = builder.shared_constant(builder.constants[gain] * multiplier, f"{gain}:smoothed")
        shift = builder.shared_constant((builder.constants[shift] - offset) * multiplier, f"{shift}:smoothed")
        smoothed = builder.emit("norm", x, gain, shift, **norm.attrs)
        plain = replace(cast, offset=None, multiplier=None)
        return with_casts(replace(node, inputs=(smoothed, *node.inputs[1:])), input=plain)

    return change_nodes(graph, change, "layer", "Smoothing is folded into a norm, for {}")


def _requantized(builder: Builder, node: Node, source: str, cast: Cast, weight: Array, bias: Array) -> Node:
    stem, scaling = node.operands[1], INT8_CHANNEL.choose_scaling(weight)
    codes = Codes.pack(INT8_CHANNEL.grid.to_bits(INT8_CHANNEL.quantize(weight, scaling)), 8)
    inputs = source, builder.quantized_constant(codes, stem), builder.constant(bias, f"{stem}:bias")
    weight_cast = Cast(INT8_CHANNEL, builder.constant(scaling.scale, f"{stem}:scale"))
    return replace(node, inputs=inputs, casts={"input": cast, "weight": weight_cast})


def split_outliers(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        source = node.operands[0] if _uneven_smoothing(builder, node) else ""
        split = plan_split(graph, source) if source in graph.ranges else None
        if split is None:
            return None
        cast = static_cast(builder, source, UINT8_STATIC, graph.ranges[source][0], split.reach)
        scale, zero_point = byte_scaling(cast, builder.stored) or (0, 0)
        reach = (255 - zero_point) * scale
        copies = split.copies(reach)
        wider, (weight, bias) = widen(builder, source, copies, reach), unsmoothed(builder.stored, node)
        weight = np.concatenate([weight, weight[:, [channel for channel, _ in copies]]], axis=1)
        spare = sizes.evaluate(builder.shape(wider)[-1], {}) - weight.shape[1]
        return _requantized(builder, node, wider, cast, np.pad(weight, ((0, 0), (0, spare))), bias)

    return change_nodes(graph, change, "layer", "Smoothing gives way to copies of the outlying channels, in {}")


def drop_smoothing(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        if _uneven_smoothing(builder, node) is None:
            return None
        source = node.operands[0]
        if source not in graph.ranges:
            raise cannot_hold(TARGET, node, "the file has no range for its input without smoothing", _STATIC)
        cast = static_cast(builder, source, UINT8_STATIC, *graph.ranges[source])
        return _requantized(builder, node, source, cast, *unsmoothed(builder.stored, node))

    return change_nodes(graph, change, "layer", "Smoothing is dropped and the weights are rounded again, in {}")


def fix_attention_ranges(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        if node.op != "attention" or not node.casts:
            return None
        values = node.operands[VALUE]
        if values not in graph.ranges:
            raise cannot_hold(TARGET, node, "the file has no range for its values", _STATIC)
        casts = {
            "value": static_cast(builder, values, INT8_STATIC, *graph.ranges[values]),
            "weights": static_cast(builder, "probabilities", UINT8_STATIC, 0, 1),
        }
        return replace(node, casts=casts)

    description = "Attention has float scores, and static ranges for its probabilities and values, in {}"
    return change_nodes(graph, change, "layer", description)


def use_transposed_epsilon(graph: Graph) -> Fitted | None:
    def change(_: Builder, node: Node) -> Node | None:
        total = producer(graph, node.operands[0], "add") if node.op == "norm" else None
        layers = [layer for name in (total.operands if total else ()) if (layer := producer(graph, name, "linear"))]
        if not any(is_sparse(graph, layer) for layer in layers) or node.attrs["epsilon"] == TRANSPOSED_EPSILON:
            return None
        return replace(node, attrs={**node.attrs, "epsilon": TRANSPOSED_EPSILON})

    return change_nodes(graph, change, "norm", f"Epsilon becomes {TRANSPOSED_EPSILON:g} after a sparse layer, in {{}}")


FITS: tuple[Fit, ...] = (
    refuse_other_casts,
    count_positions,
    use_tanh_gelu,
    fold_smoothing_into_norms,
    split_outliers,
    drop_smoothing,
    fix_attention_ranges,
    use_transposed_epsilon,
)
