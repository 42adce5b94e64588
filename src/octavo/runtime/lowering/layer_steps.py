"""Steps for the layers where the time goes: products, norms and lookups."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from octavo import _core
from octavo.graph import sizes
from octavo.graph.casts import byte_scaling
from octavo.graph.ir import Cast, Node
from octavo.graph.uncasting import bias_of
from octavo.runtime.lowering.assembler import Deferred, Tensor
from octavo.runtime.lowering.context import Context, emitter
from octavo.runtime.lowering.fusion import Gate, Product
from octavo.runtime.lowering.head_fusion import Heads
from octavo.runtime.lowering.pooled_products import PooledProduct
from octavo.runtime.lowering.support import has_kernel
from octavo.runtime.lowering.weight_formats import cast_before_product


def _quantization(context: Context, value: str, packed: bool, shape: sizes.Shape, cast: Cast) -> Deferred:
    row_bytes = _core.quantized_row_bytes(sizes.evaluate(shape[-1], {}))
    codes = context.quantized[value, packed, cast] = context.assembler.tensor("bytes", (*shape[:-1], row_bytes))
    fixed = byte_scaling(cast, context.graph.stored)
    smoothing = context.optional(cast.offset), context.optional(cast.multiplier)
    symmetric = not cast.format.has_zero_point
    return Deferred(_core.Quantization, *smoothing, fixed and _core.RowScale(*fixed), codes, symmetric, cast.rotated)


def _product_input(context: Context, layer: Node) -> Tensor:
    if cast_before_product(context.graph, layer) is None:
        return context.operand(layer)
    key = (layer.input, layer.name in context.packing, layer.casts["input"])
    if key not in context.quantized:
        rows = context.operand(layer)
        quantization = _quantization(context, key[0], key[1], rows.shape, key[2])
        if key[2].mixes_vectors:
            highest = int(key[2].format.grid.highest)
            context.step(
                layer, _core.quantize_together_step, rows, context.quantized[key], highest, kind="quantize together"
            )
        else:
            context.step(layer, _core.row_step, rows, None, quantization, kind="quantize", by_row=True)
    return context.quantized[key]


def _pooled_product(context: Context, pooled: PooledProduct) -> None:
    layer, weights = pooled.layer, context.weights.packed((pooled.layer,))
    rows, reduction = _product_input(context, layer), "sum" if pooled.summed_logarithms else "max"
    context.step(
        layer,
        _core.pooled_linear_step,
        rows,
        weights,
        np.ascontiguousarray(context.weights.column_scales(layer)),
        np.ascontiguousarray(bias_of(context.graph.stored, layer)),
        context.tensor(pooled.mask),
        layer.name in context.packing,
        pooled.summed_logarithms,
        context.result(pooled.nodes[-1]),
        kind=f"{weights.format} linear {weights.depth} -> {weights.columns}, {reduction} over tokens",
        multiply_adds=sizes.product(rows.shape[:-1]) * weights.multiply_adds,
    )


def product(context: Context, group: Product) -> None:
    if group.pooled:
        return _pooled_product(context, group.pooled)
    graph, first, epilogue = context.graph, group.layers[0], group.epilogue
    rows, packed = _product_input(context, first), first.name in context.packing
    widths = [graph.stored[layer.weight].shape[0] for layer in group.layers]
    depth, shape = graph.stored[first.weight].shape[1], (*rows.shape[:-1], sum(widths))
    biases = [bias_of(graph.stored, layer) for layer in group.layers]
    residual = epilogue.residual and context.tensor(epilogue.residual, packed)

    starts = {layer.name: sum(widths[:index]) for index, layer in enumerate(group.layers)}
    heads = {starts[each.features.layer.name] + each.first: each for each in group.heads}
    head_work = [
        _head_work(context, each, start, packed) for start, each in heads.items() if each.rotation or each.features.norm
    ]

    result: Tensor | Deferred
    if group.cast:
        result = _quantization(context, epilogue.last.name, packed, shape, group.cast)
    else:
        result = context.assembler.tensor("float32", shape)
        context.side_by_side.update({each.value: (result, start) for start, each in heads.items()})
        if not heads and not group.gate:
            context.define(epilogue.last.name, result)
    activation = epilogue.activation.kind if epilogue.activation else "none"
    after = {
        activation: epilogue.activation,
        "residual": residual,
        "quantize": group.cast,
        "norm": any(each.features.norm for each in group.heads),
        "rotate": any(each.rotation for each in group.heads),
    }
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
        head_work,
        kind=", ".join([kind, *(word for word, present in after.items() if present)]),
        multiply_adds=sizes.product(shape[:-1]) * weights.multiply_adds,
        weight_bytes=weights.data.nbytes,
        nodes=tuple(layer.name for layer in group.layers),
        by_row=True,
    )
    if group.gate:
        _gate(context, group.gate, result, starts)


def _head_work(context: Context, heads: Heads, start: int, packed: bool) -> Deferred:
    norm, turn = heads.features.norm, heads.rotation
    rows = context.graph.types[heads.value].shape[:2]
    tables = (
        [context.by_token(each.value, each.shape, rows, packed) for each in (turn.cosines, turn.sines)] if turn else []
    )
    return Deferred(
        _core.HeadWork,
        start,
        heads.count,
        heads.depth,
        norm and _norm(context, norm, None),
        turn and Deferred(_core.Rotary, turn.pairs, turn.interleaved, *tables),
    )


def _gate(context: Context, gate: Gate, wide: Tensor | Deferred, starts: Mapping[str, int]) -> None:
    output, quantization = _row_results(context, gate.result)
    halves = [starts[half.layer.name] + (half.first_column or 0) for half in (gate.gate, gate.up)]
    fields = Deferred(_core.Gate, _core.Activation[gate.activation.kind], *halves, len(gate.up.terms), output)
    kind = f"{gate.activation.kind} gate" + (", quantize" if quantization else "")
    nodes = gate.activation.name, gate.result.name
    context.step(gate.result, _core.gate_step, wide, fields, quantization, kind=kind, nodes=nodes, by_row=True)


def _row_results(context: Context, node: Node) -> tuple[Tensor | None, Deferred | None]:
    """What a row step writes: codes for the int8 layers that read its result, and floats for any other reader."""
    graph, packed = context.graph, node.name in context.packing
    casts = [
        cast_before_product(graph, user)
        if user.op == "linear" and has_kernel(graph, user) and (user.name in context.packing) == packed
        else None
        for user in graph.users[node.name]
    ]
    cast = next((cast for cast in casts if cast and not cast.mixes_vectors), None)
    only_codes = cast is not None and set(casts) == {cast} and node.name not in graph.results
    return (
        None if only_codes else context.result(node),
        _quantization(context, node.name, packed, context.shape(node.name), cast) if cast else None,
    )


def _norm(context: Context, node: Node, output: Tensor | None) -> Deferred:
    gain, shift = (context.operand(node, operand) for operand in ("weight", "bias"))
    return Deferred(_core.Norm, gain, shift, node.attrs["epsilon"], node.attrs["centre"], output)


@emitter
def norm(context: Context, node: Node) -> None:
    rows, (output, quantization) = context.operand(node), _row_results(context, node)
    kind = "norm, quantize" if quantization else "norm"
    context.step(node, _core.row_step, rows, _norm(context, node, output), quantization, kind=kind, by_row=True)


@emitter
def embedding(context: Context, node: Node) -> None:
    table, gain = context.tensor(node.weight), context.optional(node.optional("gain"))
    codes, kind = None, "float"
    if node.casts:
        format, scales = node.casts["weight"].format, context.assembler.constant(context.weights.table_scales(node))
        block = format.block or context.graph.codes[node.weight].length
        codes, kind = Deferred(_core.TableCodes, format.grid.bits, block, scales), str(format.grid)
    ids, result = context.operand(node, "ids"), context.result(node)
    context.step(node, _core.lookup_step, table, codes, gain, ids, result, node.attrs["rotated"], kind=f"{kind} lookup")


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
