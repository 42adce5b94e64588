"""Fits a graph to what the format can say."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from octavo.formats import INT8_CHANNEL, INT8_STATIC, UINT8_STATIC, Integer
from octavo.graph.builder import Builder
from octavo.graph.casts import byte_scaling
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Array, Graph, Node
from octavo.graph.ops.attention import INT8_CASTS
from octavo.graph.patterns import producer
from octavo.interop.neural_engine.dialect import TRANSPOSED_EPSILON
from octavo.interop.neural_engine.exporter import smoothing
from octavo.interop.neural_engine.exporter.layers import STATIC_RECIPE, TARGET, is_sparse
from octavo.interop.shared_fits import change_nodes, static_cast
from octavo.interop.target import Fit, Fitted, cannot_hold


def refuse_other_casts(graph: Graph) -> None:
    for node in graph.nodes:
        if not node.casts or (node.op == "attention" and node.casts == INT8_CASTS):
            continue
        if node.op == "embedding" and node.casts.keys() == {"weight"}:
            continue
        if node.op != "linear" or node.casts.keys() != {"input", "weight"}:
            raise cannot_hold(TARGET, node, f"the format has no cast for its {' and '.join(node.casts)}", STATIC_RECIPE)
        source, weight = node.casts["input"], node.casts["weight"].format
        if weight.grid != Integer(8) or weight.block or weight.has_zero_point or node.weight not in graph.codes:
            reason = f"its weight is {weight}, and the engine takes {INT8_CHANNEL}"
            raise cannot_hold(TARGET, node, reason, STATIC_RECIPE)
        if byte_scaling(source, graph.stored) is None:
            reason = f"its input is {source.format}, and the engine needs a static scale"
            raise cannot_hold(TARGET, node, reason, STATIC_RECIPE)


def count_positions(graph: Graph) -> Fitted | None:
    """Makes position ids a plain range. RoBERTa counts the real tokens, which is the same if padded on the right."""

    def change(builder: Builder, node: Node) -> Node | None:
        ids = node.operand("ids") if node.op == "embedding" else ""
        if ids not in graph.producers or not graph.ancestors([ids]) & graph.inputs.keys():
            return None
        shape = graph.types[ids].shape
        first, second = (_on_real_tokens(graph, ids, token) for token in (4, 5))
        step = int(first[1] - first[0]) if len(shape) == 2 else -1
        if step not in (0, 1) or not (first == second).all() or (np.diff(first) != step).any():
            raise cannot_hold(TARGET, node, "its ids are neither an input nor a count of positions")
        counted = builder.reshape(builder.range(shape[1], int(first[0]), step), (1, shape[1]))
        return node.with_operands(ids=builder.broadcast(counted, shape))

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


def fix_attention_ranges(graph: Graph) -> Fitted | None:
    def change(builder: Builder, node: Node) -> Node | None:
        if node.op != "attention" or not node.casts:
            return None
        values = node.operand("value")
        if values not in graph.ranges:
            raise cannot_hold(TARGET, node, "the file has no range for its values", STATIC_RECIPE)
        casts = {
            "value": static_cast(builder, values, INT8_STATIC, *graph.ranges[values]),
            "weights": static_cast(builder, "probabilities", UINT8_STATIC, 0, 1),
        }
        return replace(node, casts=casts)

    description = "Attention has float scores, and static ranges for its probabilities and values, in {}"
    return change_nodes(graph, change, "layer", description)


def use_transposed_epsilon(graph: Graph) -> Fitted | None:
    def change(_: Builder, node: Node) -> Node | None:
        total = producer(graph, node.input, "add") if node.op == "norm" else None
        layers = [layer for name in (total.operands if total else ()) if (layer := producer(graph, name, "linear"))]
        if not any(is_sparse(graph, layer) for layer in layers) or node.attrs["epsilon"] == TRANSPOSED_EPSILON:
            return None
        return replace(node, attrs={**node.attrs, "epsilon": TRANSPOSED_EPSILON})

    return change_nodes(graph, change, "norm", f"Epsilon becomes {TRANSPOSED_EPSILON:g} after a sparse layer, in {{}}")


FITS: tuple[Fit, ...] = (
    refuse_other_casts,
    count_positions,
    use_tanh_gelu,
    smoothing.centre_values,
    smoothing.fold_smoothing_into_norms,
    smoothing.split_outliers,
    smoothing.drop_smoothing,
    fix_attention_ranges,
    use_transposed_epsilon,
)
