"""Rules that make a product with a constant a linear layer, which is what gets quantized."""

from __future__ import annotations

import math

from octavo.graph.builder import Builder
from octavo.graph.casts import OUTPUT
from octavo.graph.ir import Node
from octavo.graph.meanings import without_ones
from octavo.graph.ops.record import broadcast_shapes
from octavo.graph.patterns import call, match, producer
from octavo.graph.verify import infer_type

_MOST_MATRICES = 32  # in a stack of weights, each of which becomes a layer


def _make_linear(builder: Builder, node: Node) -> str | None:
    found = match(builder, node, call("matmul", "left", "right"))
    if found is None:
        return None
    left, right = found["left"], found["right"]
    rank = infer_type(node, builder.types, builder.stored).rank
    if _is_weight(builder, right):
        return _linear_layers(builder, builder.with_rank(left, rank), right)
    if builder.shape(left)[-1] == 1:  # an outer product, such as the angles of rotary positions
        return builder.apply("mul", left, right)
    if _is_weight(builder, left) and builder.types[left].rank == 2:
        turned = builder.emit("linear", builder.swap_axes(right, -1, -2), left, None)
        return builder.swap_axes(turned, -1, -2)
    return None


def _is_weight(builder: Builder, value: str) -> bool:
    weight = builder.constants.get(value)
    return weight is not None and weight.size > 0 and math.prod(weight.shape[:-2]) <= _MOST_MATRICES


def _linear_layers(builder: Builder, x: str, weight: str) -> str:
    shape = builder.shape(weight)
    own = next((axis for axis, size in enumerate(shape[:-2]) if size != 1), None)
    if own is None:
        return builder.emit("linear", x, builder.swap_axes(builder.reshape(weight, shape[-2:]), 0, 1), None)
    axis, count = own + builder.types[x].rank - len(shape), shape[own]
    assert isinstance(count, int)
    parts = [
        _linear_layers(
            builder,
            builder.slice(x, axis, index * (builder.shape(x)[axis] != 1), 1),
            builder.slice(weight, own, index, 1),
        )
        for index in range(count)
    ]
    return builder.emit("concat", *parts, axis=axis)


def _absorb_bias(builder: Builder, node: Node) -> str | None:
    for product, other in (node.operands, node.operands[::-1]) if node.kind == "add" and not node.casts else ():
        layer, bias = producer(builder, product, "linear"), builder.constants.get(other)
        if layer is None or bias is None or layer.inputs[2] or OUTPUT in layer.casts:
            continue
        shape = builder.shape(product)
        if bias.shape[-1:] == (bias.size,) == shape[-1:] and broadcast_shapes(shape, bias.shape) == shape:
            return builder.emit("linear", *layer.inputs[:2], builder.reshape(other, shape[-1:]), casts=layer.casts)
    return None


def _keep_rows_unflattened(builder: Builder, node: Node) -> str | None:
    """A linear layer on `x.view(-1, features)` is one on x, where batch and tokens can still be told apart."""
    inner = producer(builder, node.operands[0], "reshape") if node.op == "linear" else None
    if inner is None:
        return None
    before, after = builder.shape(inner.operands[0]), inner.attrs["shape"]
    if before[-1:] != after[-1:] or len(without_ones(before)) <= len(without_ones(after)):
        return None
    result = builder.emit("linear", inner.operands[0], *node.inputs[1:], casts=node.casts)
    return builder.reshape(result, infer_type(node, builder.types, builder.stored).shape)


def _keep_bias_unflattened(builder: Builder, node: Node) -> str | None:
    """A bias that is added to a layer's flattened rows is added before they are flattened."""
    found = match(builder, node, call("add", call("reshape", "product"), "bias"))
    if found is None or not producer(builder, found["product"], "linear") or found["bias"] not in builder.constants:
        return None
    shape = infer_type(node, builder.types, builder.stored).shape
    if not builder.shape(found["bias"]) == builder.shape(found["product"])[-1:] == shape[-1:] != (1,):
        return None
    return builder.reshape(builder.apply("add", found["product"], found["bias"]), shape)


PRODUCT_RULES = (_make_linear, _absorb_bias, _keep_rows_unflattened, _keep_bias_unflattened)
