"""ONNX Runtime's attention operators and its rotary positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ops.record import expect
from octavo.graph.patterns import call, match, producer
from octavo.graph.sizes import Size
from octavo.interop.onnx.importer.arithmetic import matmul
from octavo.interop.onnx.importer.attention import (
    after_cache,
    angles_at,
    attend,
    band,
    hiding,
    join_heads,
    rotated,
    split_heads,
)
from octavo.interop.onnx.importer.call import Call, Translator
from octavo.interop.onnx.importer.quantization import Scales, dequantized
from octavo.interop.onnx.importer.values import Values

_MASK_BIAS = -10000.0


def _plain(b: Builder, x: str) -> str:
    """A vector of counts without the reshapes and conversions that it went through."""
    while (node := producer(b, x, "reshape", "convert")) and b.dtype(x) != "bool":
        x = node.input
    return x


def _first_keys(b: Builder, lengths: str, keys: Size, more: int = 0) -> str:
    """[batch, keys]: true for as many keys as `lengths + more`.

    Counting the attention mask is how these operators take right padding. The mask itself then says the same, and
    lets the runtime skip that padding.
    """
    batch, counts = sizes.product(b.shape(lengths)), _plain(b, lengths)
    found = match(b, counts, call("sub", "counts", more)) or match(b, counts, call("add", "counts", -more))
    total = producer(b, _plain(b, found["counts"]) if found else counts, "reduce") if found or not more else None
    if total and (total.attrs["reduction"], total.attrs["axis"]) == ("sum", 1):
        mask = _plain(b, total.input)
        if mask in b.inputs and b.inputs[mask].is_mask and b.shape(mask) == b.shape(total.input) == (batch, keys):
            return b.convert(mask, "bool")
    return b.apply("less", b.range(keys), b.apply("add", b.reshape(lengths, (batch, 1)), more))


def _visible(b: Builder, mask: str, batch: Size, keys: Size) -> str:
    """A mask in any of its forms as [batch, 1, queries or 1, keys]."""
    shape = b.shape(mask)
    if shape == (batch,):
        seen = _first_keys(b, mask, keys)
    elif shape == (2 * batch,):  # each row's end, and then each one's start
        starts = b.reshape(b.slice(mask, 0, batch, batch), (batch, 1))
        seen = b.apply(
            "and", _first_keys(b, b.slice(mask, 0, 0, batch), keys), b.apply("less_equal", starts, b.range(keys))
        )
    else:
        expect(len(shape) in (2, 3), f"Octavo does not support a mask of shape {list(shape)}")
        seen = b.convert(mask, "bool") if mask in b.inputs and b.inputs[mask].is_mask else b.apply("less", 0, mask)
    first, *middle, last = b.shape(seen)
    return b.reshape(seen, (first, 1, *(middle or [1]), last))


def _masked_attention(v: Values, c: Call, operands: Sequence[str], mask: Any, bias: Any, start: Size = 0) -> str:
    """What Attention, QAttention and MultiHeadAttention do with their heads, of which `start` keys were cached."""
    b = v.builder
    (batch, _, queries, _), keys = b.shape(operands[0]), b.shape(operands[1])[2]
    hidden, is_causal = c.attrs.get("mask_filter_value", _MASK_BIAS), c.flag("unidirectional")
    biases = [] if bias is None else [v.tensor(bias)]
    if mask is not None:
        biases.append(hiding(b, _visible(b, v.tensor(mask), batch, keys), hidden))
    if is_causal and start != 0:
        biases += band(b, queries, keys, start, None, 0)
    expect(not is_causal or queries + start == keys, "it is unidirectional, with more or fewer keys than queries")
    return join_heads(b, attend(b, operands, biases, c.attrs.get("scale") or None, is_causal and start == 0))


def _projected_attention(v: Values, c: Call, x: Any, weights: Sequence[Any], bias: Any, *others: Any) -> list[str]:
    """Attention with the three layers before it. `others` are its mask, its cache and a bias of its scores."""
    b, (mask, past, score_bias), start = v.builder, others, 0
    for name in ("do_rotary", "past_present_share_buffer", "rotary_embedding_dim"):
        c.choice(name, 0)
    operands = []
    for weight in weights:
        width = sizes.evaluate(v.shape(weight)[1], {})
        part = None if bias is None else v.tensor(v.constant(bias, "bias")[start : start + width])
        operands.append(split_heads(b, b.total(matmul(v, x, weight), part), c.attrs["num_heads"]))
        start += width
    if past is not None:  # keys and values, stacked
        for place in (0, 1):
            earlier = b.reshape(b.slice(v.tensor(past), 0, place, 1), v.shape(past)[1:])
            operands[place + 1] = after_cache(v, earlier, operands[place + 1])
    result = _masked_attention(v, c, operands, mask, score_bias, 0 if past is None else v.shape(past)[3])
    if not any(c.wanted[1:]):
        return [result]
    return [result, b.emit("concat", *(b.with_rank(part, 5) for part in operands[1:]), axis=0)]


def _attention(v: Values, c: Call) -> list[str]:
    x, weight, bias, mask, past, score_bias = map(c.optional, range(6))
    weight = v.constant(weight, "weight")
    widths = c.attrs.get("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
    expect(len(widths) == 3 and sum(widths) == weight.shape[1], "its weight does not fit its qkv_hidden_sizes")
    return _projected_attention(v, c, x, np.split(weight, np.cumsum(widths)[:-1], 1), bias, mask, past, score_bias)


def _quantized_attention(v: Values, c: Call) -> list[str]:
    codes, weight, bias, scale, weight_scale, mask, zero_point, weight_zero_point, past = map(c.optional, range(9))

    def thirds(value: Any) -> list[Any]:
        array = None if value is None else v.constant(value, "weight")
        return [array] * 3 if array is None or array.size == 1 else np.split(array, 3, -1)

    parts = zip(thirds(weight), thirds(weight_scale), thirds(weight_zero_point), strict=True)
    weights = [dequantized(v, elements, Scales(*scaling)) for elements, *scaling in parts]
    return _projected_attention(v, c, dequantized(v, codes, Scales(scale, zero_point)), weights, bias, mask, past, None)


def _multi_head_attention(v: Values, c: Call) -> list[str]:
    b, (query, key, value, bias, mask, score_bias, past_key, past_value) = v.builder, v.tensors(c.inputs, 8)
    expect(key and value and v.rank(query) == 3, "Octavo does not support packed queries, keys and values")
    operands, start = [], 0
    for x in (query, key, value):
        if v.rank(x) == 3:  # keys and values that come by head have had their bias
            width = sizes.evaluate(b.shape(x)[2], {})
            x = split_heads(b, b.total(x, bias and b.slice(bias, 0, start, width)), c.attrs["num_heads"])
            start += width
        operands.append(x)
    operands[1:] = after_cache(v, past_key, operands[1]), after_cache(v, past_value, operands[2])
    result = _masked_attention(v, c, operands, mask, score_bias, b.shape(past_key)[2] if past_key else 0)
    return [result, *operands[1:]]


def _positions(b: Builder, first: str | None, tokens: Size) -> str:
    """[1, tokens]: the positions that count on from one value, or from 0."""
    counted = b.reshape(b.range(tokens), (1, tokens))
    return counted if first is None else b.apply("add", counted, b.reshape(first, ()))


def _group_query_attention(v: Values, c: Call) -> list[str]:
    """GroupQueryAttention on a whole prompt, with nothing in its cache."""
    b, heads, key_heads = v.builder, c.attrs["num_heads"], c.attrs["kv_num_heads"]
    query, key, value, past_key, past_value, last_keys, _, cosines, sines, positions, bias = v.tensors(c.inputs, 11)
    batch, tokens, width = b.shape(query)
    total = v.known(c.inputs[6])
    is_prompt = total is None or total.item() == tokens
    expect(is_prompt and all(not x or b.shape(x)[2] == 0 for x in (past_key, past_value)), "its cache is not empty")
    for name, default in (
        ("softcap", 0),
        ("qk_output", 0),
        ("sliding_window_cache", 0),
        ("k_quant_type", "NONE"),
        ("v_quant_type", "NONE"),
    ):
        c.choice(name, default)
    c.choice("smooth_softmax", -1, 0)
    if key is None:
        depth = sizes.divide_exactly(width, heads + 2 * key_heads)
        spans = (0, heads), (heads, key_heads), (heads + key_heads, key_heads)
        query, key, value = (b.slice(query, 2, start * depth, count * depth) for start, count in spans)
    query, key, value = split_heads(b, query, heads), split_heads(b, key, key_heads), split_heads(b, value, key_heads)
    is_interleaved = c.flag("rotary_interleaved")
    if c.flag("do_rotary"):
        # On a prompt, the runtime counts on from the very first position.
        positions = _positions(b, positions and b.slice(b.slice(positions, 0, 0, 1), 1, 0, 1), tokens)
        cosines, sines = (angles_at(b, table, positions, 2 * b.shape(table)[1]) for table in (cosines, sines))
        query, key = (rotated(b, x, cosines, sines, is_interleaved) for x in (query, key))
    window = c.attrs.get("local_window_size", -1)
    expect(window == -1 or window > 0, f"Octavo does not support its attribute local_window_size={window}")
    biases = [hiding(b, b.reshape(_first_keys(b, last_keys, tokens, 1), (batch, 1, 1, tokens)), -math.inf)]
    biases += [*band(b, tokens, tokens, 0, window - 1 if window > 0 else None, None), *filter(None, [bias])]
    mixed = attend(b, (query, key, value), biases, c.attrs.get("scale") or None, c.flag("causal", True))
    return [join_heads(b, mixed), key, value]


def _rotary_embedding(v: Values, c: Call) -> str:
    b, (x, positions, cosines, sines) = v.builder, v.tensors(c.inputs, 4)
    c.choice("scale", 1.0)
    c.choice("is_packed_batching", 0)
    width, heads = c.attrs.get("rotary_embedding_dim") or 2 * b.shape(cosines)[1], c.attrs.get("num_heads")
    is_flat = v.rank(x) == 3
    x = split_heads(b, x, heads or sizes.divide_exactly(b.shape(x)[2], width)) if is_flat else x  # type: ignore[arg-type]
    if v.rank(positions) < 2:
        positions = _positions(b, positions, b.shape(x)[2])
    x = rotated(
        b, x, angles_at(b, cosines, positions, width), angles_at(b, sines, positions, width), c.flag("interleaved")
    )
    return join_heads(b, x) if is_flat else x


ATTENTION: dict[str, Translator] = {
    "Attention": _attention,
    "GroupQueryAttention": _group_query_attention,
    "MultiHeadAttention": _multi_head_attention,
    "QAttention": _quantized_attention,
    "RotaryEmbedding": _rotary_embedding,
}
