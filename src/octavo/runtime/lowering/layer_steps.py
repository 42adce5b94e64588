"""Steps for the layers where the time goes: products, norms and lookups."""

from __future__ import annotations

import numpy as np

from octavo import _core
from octavo.graph import sizes
from octavo.graph.casts import byte_scaling
from octavo.graph.ir import Cast, Node
from octavo.graph.uncasting import bias_of
from octavo.runtime.lowering.assembler import Deferred, Tensor
from octavo.runtime.lowering.context import Context, emitter
from octavo.runtime.lowering.fusion import Product
from octavo.runtime.lowering.support import has_kernel


def _quantization(context: Context, value: str, packed: bool, shape: sizes.Shape, cast: Cast) -> Deferred:
    row_bytes = _core.quantized_row_bytes(sizes.evaluate(shape[-1], {}))
    codes = context.quantized[value, packed, cast] = context.assembler.tensor("bytes", (*shape[:-1], row_bytes))
    fixed = byte_scaling(cast, context.graph.stored)
    smoothing = context.optional(cast.offset), context.optional(cast.multiplier)
    return Deferred(
        _core.Quantization, *smoothing, fixed and _core.RowScale(*fixed), codes, not cast.format.has_zero_point
    )


def _product_input(context: Context, layer: Node) -> Tensor:
    if "input" not in layer.casts:
        return context.operand(layer)
    key = (layer.input, layer.name in context.packing, layer.casts["input"])
    if key not in context.quantized:
        rows = context.operand(layer)
        quantization = _quantization(context, key[0], key[1], rows.shape, key[2])
        if key[2].mixes_vectors:
            context.step(layer, _core.quantize_together_step, rows, context.quantized[key], kind="quantize together")
        else:
            context.step(layer, _core.row_step, rows, None, quantization, kind="quantize")
    return context.quantized[key]


def product(context: Context, group: Product) -> None:
    graph, first, epilogue = context.graph, group.layers[0], group.epilogue
    rows, packed = _product_input(context, first), first.name in context.packing
    widths = [graph.stored[layer.weight].shape[0] for layer in group.layers]
    depth, shape = graph.stored[first.weight].shape[1], (*rows.shape[:-1], sum(widths))
    biases = [bias_of(graph.stored, layer) for layer in group.layers]
    residual = epilogue.residual and context.tensor(epilogue.residual, packed)

    result: Tensor | Deferred
    if group.cast:
        result = _quantization(context, epilogue.last.name, packed, shape, group.cast)
    elif len(group.layers) == 1:
        result = context.define(epilogue.last.name, context.assembler.tensor("float32", shape))
    else:
        result = context.assembler.tensor("float32", shape)
        context.side_by_side.update({layer.name: (result, sum(widths[:i])) for i, layer in enumerate(group.layers)})
    activation = epilogue.activation.kind if epilogue.activation else "none"
    after = {activation: epilogue.activation, "residual": residual, "quantize": group.cast}
    weights = context.weights.packed(group.layers)
    kind = f"{weights.format} linear {depth} -> {' | '.join(map(str, widths))}"
    context.step(
        first,
        _core.linear_step,
        rows,
        weights,
        np.concatenate(list(map(context.weights.column_scales, group.layers))),
        np.concatenate(biases),
        _core.Activation[activation],
        residual,
        result,
        kind=", ".join([kind, *(word for word, present in after.items() if present)]),
        multiply_adds=sizes.product(shape[:-1]) * weights.multiply_adds,
        nodes=tuple(layer.name for layer in group.layers),
    )


@emitter
def norm(context: Context, node: Node) -> None:
    """A norm, which quantizes in the same pass for the int8 layers that read the result."""
    graph, packed = context.graph, node.name in context.packing
    rows, gain, shift = context.operands(node)
    users = graph.users[node.name]
    casts = [
        user.casts.get("input")
        if user.op == "linear" and has_kernel(graph, user) and (user.name in context.packing) == packed
        else None
        for user in users
    ]
    cast = next((cast for cast in casts if cast and not cast.mixes_vectors), None)
    only_codes = cast is not None and set(casts) == {cast} and node.name not in graph.results
    fields = Deferred(
        _core.Norm,
        gain,
        shift,
        node.attrs["epsilon"],
        node.attrs["centre"],
        None if only_codes else context.result(node),
    )
    quantization = cast and _quantization(context, node.name, packed, rows.shape, cast)
    context.step(node, _core.row_step, rows, fields, quantization, kind="norm, quantize" if cast else "norm")


@emitter
def embedding(context: Context, node: Node) -> None:
    table, gain = context.tensor(node.weight), context.optional(node.optional("gain"))
    codes, kind = None, "float"
    if node.casts:
        format, scales = node.casts["weight"].format, context.assembler.constant(context.weights.table_scales(node))
        block = format.block or context.graph.codes[node.weight].length
        codes, kind = Deferred(_core.TableCodes, format.grid.bits, block, scales), str(format.grid)
    ids = context.operand(node, "ids")
    context.step(node, _core.lookup_step, table, codes, gain, ids, context.result(node), kind=f"{kind} lookup")


@emitter
def recurrent(context: Context, node: Node) -> None:
    weights, cell = context.weights.packed((node,)), node.attrs["cell"]
    context.step(
        node,
        _core.recurrent_step,
        _core.Cell[cell],
        node.attrs["reverse"],
        context.operand(node, "gates"),
        weights,
        context.graph.constants[node.operand("bias")].tolist(),
        context.operand(node, "start"),
        context.result(node),
        kind=f"float {cell} steps",
        multiply_adds=sizes.product(context.shape(node.name)[:2]) * weights.multiply_adds,
    )
