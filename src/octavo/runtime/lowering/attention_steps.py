"""The step for attention."""

from __future__ import annotations

import numpy as np

from octavo import _core
from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.ir import Node
from octavo.graph.ops.attention import HALF_CASTS, INT8_CASTS, POSITION_TABLES, QUERY_KEY_VALUE
from octavo.runtime.lowering.assembler import Deferred
from octavo.runtime.lowering.cache_layout import PAGES, SOURCE_SPANS, SPANS
from octavo.runtime.lowering.context import Context, emitter


def _head_input(context: Context, value: str, packed: bool) -> Deferred:
    width = sizes.evaluate(context.graph.types[value].shape[-1], {})
    if value not in context.side_by_side:
        return Deferred(_core.HeadInput, context.tensor(value, packed), 0, width, packed)
    tensor, first = context.side_by_side[value]
    if packed and value not in context.packing:
        tensor = context.pack(tensor)
    return Deferred(_core.HeadInput, tensor, first, width, packed)


@emitter
def attention(context: Context, node: Node) -> None:
    attrs, window = node.attrs, node.attrs["window"]
    query, key, value = map(node.operand, QUERY_KEY_VALUE)
    keys_packed = key in context.packing or value in context.packing
    distances = None
    if table := node.optional("distance_bias"):
        if table not in context.graph.constants:
            raise OctavoError(f"{node}: the table of relative positions must be a constant")
        distances = context.assembler.constant(np.pad(context.graph.constants[table], ((0, 0), (0, _core.LANES))))
    options = _core.AttentionOptions(
        heads=attrs["heads"],
        key_heads=attrs["key_heads"],
        scale=attrs["scale"],
        reach_back=window,
        reach_ahead=0 if attrs["causal"] else window,
        query_start=attrs["query_start"],
        quantized=node.casts == INT8_CASTS,
        coarse=attrs["coarse"],
        soft_cap=attrs["soft_cap"],
        masks_queries=attrs["masks_queries"],
        halves=node.casts == HALF_CASTS,
    )
    heads = [
        _head_input(context, query, node.name in context.packing),
        _head_input(context, key, keys_packed),
        _head_input(context, value, keys_packed),
    ]
    tables, rows = [node.optional(name) for name in POSITION_TABLES], node.optional("position_rows")
    positions = rows and Deferred(_core.RelativePositions, *map(context.optional, (*tables, rows)))
    types = context.graph.types
    depths = types[query].shape[-1] * (1 + sum(map(bool, tables))) + types[node.name].shape[-1]
    mask, bias, result = context.optional(node.optional("key_mask")), context.optional(node.bias), context.result(node)
    if context.cache:
        lists = context.tensor(SPANS if attrs["causal"] else SOURCE_SPANS), context.tensor(PAGES)
        place = Deferred(_core.CachePlace, context.cache_memory, *lists, context.cache.offsets[node.name])
        step = Deferred(_core.cached_attention_step, *heads, bias, distances, options, place, result)
    else:
        step = Deferred(_core.attention_step, *heads, mask, bias, distances, options, result, positions)
    context.step(
        node,
        step.make,
        *step.arguments,
        kind=f"{'int8' if node.casts == INT8_CASTS else 'float'} attention, {attrs['heads']} heads",
        multiply_adds=sizes.product(context.shape(node.name)[:2]) * types[key].shape[1] * depths,
    )
