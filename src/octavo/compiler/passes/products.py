"""Makes a product with a constant a linear layer, which is what gets quantized, and keeps its rows apart."""

from __future__ import annotations

import math

from octavo.graph.builder import Builder, Declined
from octavo.graph.casts import OUTPUT
from octavo.graph.ir import Node
from octavo.graph.meanings import without_ones
from octavo.graph.ops.record import broadcast_shapes
from octavo.graph.patterns import call, match, producer
from octavo.graph.verify import infer_type

_MOST_MATRICES = 32  # in a stack of weights, each of which becomes a layer


def as_linear(builder: Builder, node: Node) -> str | Declined | None:
    found = match(builder, node, call("matmul", "left", "right"))
    if found is None:
        return None
    left, right = found["left"], found["right"]
    rank = infer_type(node, builder.types, builder.stored).rank
    if _is_weight(builder, right):
        return _linear_layers(builder, builder.with_rank(left, rank), right)
    if builder.shape(left)[-1] == 1 and not producer(builder, left, "softmax"):
        return builder.apply("mul", left, right)  # an outer product, such as the angles of rotary positions
    if _is_weight(builder, left) and builder.types[left].rank == 2:
        turned = builder.emit("linear", builder.swap_axes(right, -1, -2), left, None)
        return builder.swap_axes(turned, -1, -2)
    is_stack = any(name in builder.constants and builder.constants[name].size for name in (left, right))
    return Declined(f"that is a stack of matrices, on the left or more than {_MOST_MATRICES}") if is_stack else None


def _is_weight(builder: Builder, value: str) -> bool:
    weight = builder.constants.get(value)
    return weight is not None and weight.size > 0 and math.prod(weight.shape[:-2]) <= _MOST_MATRICES


def _linear_layers(builder: Builder, x: str, weight: str) -> str:
    shape = builder.shape(weight)
    stacked = next((axis for axis, size in enumerate(shape[:-2]) if size != 1), None)
    if stacked is None:
        return builder.emit("linear", x, builder.swap_axes(builder.reshape(weight, shape[-2:]), 0, 1), None)
    axis, count = stacked + builder.types[x].rank - len(shape), shape[stacked]
    assert isinstance(count, int)
    parts = [
        _linear_layers(
            builder,
            builder.slice(x, axis, index * (builder.shape(x)[axis] != 1), 1),
            builder.slice(weight, stacked, index, 1),
        )
        for index in range(count)
    ]
    return builder.emit("concat", *parts, axis=axis)


def absorb_bias(builder: Builder, node: Node) -> str | Declined | None:
    for product, other in (node.operands, node.operands[::-1]) if node.kind == "add" and not node.casts else ():
        layer, bias = producer(builder, product, "linear"), builder.constants.get(other)
        if layer is None or bias is None:
            continue
        shape = builder.shape(product)
        if not (bias.shape[-1:] == (bias.size,) == shape[-1:] and broadcast_shapes(shape, bias.shape) == shape):
            return Declined("it is not one value for each of the layer's outputs")
        if layer.bias or OUTPUT in layer.casts:
            return Declined("the layer has a bias already" if layer.bias else "the layer's output is cast first")
        return builder.emit_like(layer.with_operands(bias=builder.reshape(other, shape[-1:])))
    return None


def _keep_rows_unflattened(builder: Builder, node: Node) -> str | None:
    """Work on the rows of `x.view(-1, features)` is work on x, where batch and tokens can still be told apart."""
    reduces_rows = node.op == "reduce" and node.attrs["axis"] == builder.types[node.input].rank - 1
    if node.op == "elementwise":
        rows = [name for name in node.operands if builder.types[name].rank > 1]
    elif node.op in ("linear", "norm") or reduces_rows:
        rows = [node.input]
    else:
        return None
    sources = {name: view.input for name in rows if (view := producer(builder, name, "reshape"))}
    shapes = [(builder.shape(source), builder.shape(name)) for name, source in sources.items()]
    layouts = {(before[:-1], after[:-1]) for before, after in shapes}
    if sources.keys() != set(rows) or len(layouts) != 1 or any(before[-1:] != after[-1:] for before, after in shapes):
        return None
    ((before, after),) = layouts
    if len(without_ones(before)) <= len(without_ones(after)) or (node.casts and node.op != "linear"):
        return None
    attrs = {**node.attrs, "axis": len(before)} if reduces_rows else node.attrs
    inputs = (name and sources.get(name, name) for name in node.inputs)
    result = builder.emit(node.op, *inputs, casts=node.casts, **attrs)
    return builder.reshape(result, infer_type(node, builder.types, builder.stored).shape)


PRODUCT_REWRITES = (as_linear, absorb_bias, _keep_rows_unflattened)
