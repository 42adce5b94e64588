"""Keeps padding out of the dynamic scales that span a sequence, so that it cannot move a real token's bits.

Nothing here changes a bit of an input that has no padding.
"""

from __future__ import annotations

from dataclasses import replace

from octavo.formats import UINT8_SAMPLE
from octavo.graph.builder import Builder
from octavo.graph.ir import Cast, Graph, Node
from octavo.graph.ops.attention import HIDDEN, INT8_CASTS
from octavo.graph.padding import mask_of_pointwise_conv, masks_in_bias
from octavo.graph.sizes import Shape
from octavo.runtime.lowering.packing import Packing, plan_packing


def scale_by_real_tokens(graph: Graph) -> Graph:
    bias_masks = {
        node.name: terms
        for node in graph.nodes_of("attention")
        if node.casts == INT8_CASTS and _reaches_every_key(node) and (terms := masks_in_bias(graph, node))
    }
    conv_masks = {
        node.name: mask
        for node in graph.nodes_of("conv")
        if node.casts.get("input") == Cast(UINT8_SAMPLE) and (mask := mask_of_pointwise_conv(graph, node))
    }
    if not (bias_masks or conv_masks):
        return graph
    packing, builder = plan_packing(graph, assumed_by_token=conv_masks.keys()), Builder.beside(graph)
    for node in graph.nodes:
        builder.stand_for(node.name, node.origin)
        if node.name in bias_masks:
            builder.add(_attend_to_shown_keys(builder, node, bias_masks[node.name]), merge=False)
        elif node.name in conv_masks and node.name in packing and not packing.pins_sequences:
            builder.add(_convolve_real_tokens(builder, node, packing), merge=False)
        elif node.name in conv_masks:
            builder.add(_convolve_apart(builder, node, conv_masks[node.name]), merge=False)
        else:
            builder.add(node, merge=False)
    return builder.successor_to(graph)


def _reaches_every_key(attention: Node) -> bool:
    return not attention.attrs["causal"] and attention.attrs["window"] is None


def _attend_to_shown_keys(builder: Builder, attention: Node, mask_terms: list[str]) -> Node:
    """Int8 attention whose means and scales leave out the keys that its bias hides from every query.

    The compiler now leaves such attention in float, but files from before it did have it in int8. A query that is
    shown no key weighs them all, in the source. So a second attention serves those, in the sequences that have any.
    """
    batch, keys, _ = builder.shape(attention.operand("key"))
    mask = builder.with_rank(builder.total(*mask_terms), 4)
    rows, _, queries, columns = builder.shape(mask)

    def is_shown(highest: str, shape: Shape) -> str:
        return builder.apply("less", HIDDEN, builder.reshape(highest, shape))

    by_key = builder.reduce("max", builder.reduce("max", mask, 2), 1)
    by_query = builder.reduce("min", builder.reduce("max", mask, 3), 1)
    shown_keys = builder.broadcast(is_shown(by_key, (rows, columns)), (batch, keys))
    all_see_keys = is_shown(builder.reduce("min", by_query, 2), (rows, 1))
    needs_every_key = builder.broadcast(builder.apply("not", all_see_keys), (batch, keys))
    choices = (builder.emit_like(attention.with_operands(key_mask=kept)) for kept in (shown_keys, needs_every_key))
    return _choice(attention, is_shown(by_query, (rows, queries, 1)), *choices)


def _convolve_real_tokens(builder: Builder, conv: Node, packing: Packing) -> Node:
    """A pointwise convolution whose result nothing needs at padding, with zeros there, which widen no range."""
    assert packing.mask is not None
    needed = packing.mask
    for start, count in packing.pinned:
        places = builder.range(builder.shape(needed)[1], -start)
        bounds = builder.apply("less", -1, places), builder.apply("less", places, builder.size_value(count))
        needed = builder.apply("or", needed, builder.apply("and", *bounds))
    return conv.with_operands(input=builder.apply("where", _for_each_channel(builder, needed), conv.input, 0.0))


def _convolve_apart(builder: Builder, conv: Node, mask: str) -> Node:
    """A pointwise convolution that runs once for the tokens on each side of a mask, each side with its own scale."""
    side = _for_each_channel(builder, mask)
    inputs = builder.apply("where", side, conv.input, 0.0), builder.apply("where", side, 0.0, conv.input)
    return _choice(conv, side, *(builder.emit_like(conv.with_operands(input=x)) for x in inputs))


def _for_each_channel(builder: Builder, mask: str) -> str:
    return builder.reshape(builder.convert(mask, "bool"), (*builder.shape(mask), 1))


def _choice(node: Node, condition: str, *choices: str) -> Node:
    """A `where` that takes a node's name and origin."""
    return replace(node, op="elementwise", inputs=(condition, *choices), attrs={"function": "where"}, casts={})
