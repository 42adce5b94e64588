"""Attention and rotary positions. Masks are written as biases, which a pass reads into key masks and windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ops.record import expect
from octavo.graph.sizes import Size
from octavo.interop.onnx.importer.call import Call, Translator
from octavo.interop.onnx.importer.shapes import concatenated
from octavo.interop.onnx.importer.values import Values


def split_heads(b: Builder, x: str, heads: int) -> str:
    """[batch, tokens, heads * depth] as [batch, heads, tokens, depth]."""
    batch, tokens, width = b.shape(x)
    return b.swap_axes(b.reshape(x, (batch, tokens, heads, sizes.divide_exactly(width, heads))), 1, 2)


def join_heads(b: Builder, x: str) -> str:
    batch, heads, tokens, depth = b.shape(x)
    return b.reshape(b.swap_axes(x, 1, 2), (batch, tokens, heads * depth))


def hiding(b: Builder, visible: str, bias: float = -math.inf) -> str:
    return b.apply("where", visible, 0.0, bias)


def band(b: Builder, queries: Size, keys: Size, start: Size, behind: int | None, ahead: int | None) -> list[str]:
    """The biases that hide keys too far behind or ahead of each query. The first query is at column `start`."""
    rows, columns = b.reshape(b.range(queries, start), (queries, 1)), b.reshape(b.range(keys), (1, keys))
    sides = ((behind, b.apply("sub", rows, columns)), (ahead, b.apply("sub", columns, rows)))
    return [hiding(b, b.apply("less_equal", distance, reach)) for reach, distance in sides if reach is not None]


def attend(b: Builder, operands: Sequence[str], biases: Sequence[str], scale: float | None, is_causal: bool) -> str:
    """Attention on [batch, heads, tokens, depth]. If causal, the first query sees only the first key."""
    query, key, value = operands
    depth = b.shape(query)[-1]
    expect(isinstance(depth, int), "the depth of its heads depends on the input's size")
    bias = b.total(*biases) if biases else None
    return b.attend(query, key, value, bias, sizes.evaluate(depth, {}) ** -0.5 if scale is None else scale, is_causal)


def after_cache(v: Values, past: Any, fresh: str) -> str:
    """Keys or values by head, after those of earlier tokens."""
    return fresh if past is None else v.tensor(concatenated(v, [past, fresh], 2))


def _attention(v: Values, c: Call) -> list[str] | None:
    b, (query, key, value, mask, past_key, past_value, lengths) = v.builder, v.tensors(c.inputs, 7)
    if lengths or c.attrs.get("softcap") or any(c.wanted[3:]):
        return None
    is_flat = v.rank(query) == 3
    if is_flat:
        query = split_heads(b, query, c.attrs["q_num_heads"])
        key, value = (split_heads(b, x, c.attrs["kv_num_heads"]) for x in (key, value))
    else:
        c.choice("q_num_heads", b.shape(query)[1])
        c.choice("kv_num_heads", b.shape(key)[1])
    start = b.shape(past_key)[2] if past_key else 0
    key, value = after_cache(v, past_key, key), after_cache(v, past_value, value)
    queries, keys = b.shape(query)[2], b.shape(key)[2]
    missing = keys - b.shape(mask)[-1] if mask else 0
    if isinstance(missing, int) and missing and c.opset >= 24:
        return None  # a short mask hides the keys past its end
    masks = [hiding(b, mask) if b.dtype(mask) == "bool" else b.convert(mask, "float32")] if mask else []
    behind, ahead = (c.attrs.get(f"{side}_window_size", -1) for side in ("left", "right"))
    expect(min(behind, ahead) >= -1, "the size of its window is negative")
    is_causal = c.flag("is_causal")
    if is_causal:
        ahead = -1 if start == 0 else 0
    masks += band(b, queries, keys, start, *(None if reach < 0 else reach for reach in (behind, ahead)))
    mixed = attend(b, (query, key, value), masks, c.attrs.get("scale"), is_causal and start == 0)
    return [join_heads(b, mixed) if is_flat else mixed, key, value]


def rotated(b: Builder, x: str, cosines: str, sines: str, is_interleaved: bool) -> str:
    """Rotary positions on [batch, heads, tokens, depth]. The angles are [batch or 1, tokens, pairs], and any
    features after those pairs stay as they are."""
    (*outer, depth), (batch, tokens, pairs) = b.shape(x), b.shape(cosines)
    cosines, sines = (b.reshape(part, (batch, 1, tokens, pairs)) for part in (cosines, sines))
    places = ((0, 2), (1, 2)) if is_interleaved else ((0, 1), (pairs, 1))
    real, imaginary = (b.slice(x, 3, start, pairs, step) for start, step in places)
    parts = [
        b.apply("sub", b.apply("mul", real, cosines), b.apply("mul", imaginary, sines)),
        b.apply("add", b.apply("mul", real, sines), b.apply("mul", imaginary, cosines)),
    ]
    if is_interleaved:
        columns = [b.reshape(part, (*outer, pairs, 1)) for part in parts]
        parts = [b.reshape(b.emit("concat", *columns, axis=4), (*outer, 2 * pairs))]
    if depth != 2 * pairs:
        parts.append(b.slice(x, 3, 2 * pairs, depth - 2 * pairs))
    return b.emit("concat", *parts, axis=3) if parts[1:] else parts[0]


def angles_at(b: Builder, table: str, positions: str | None, width: Size) -> str:
    """The cosines or the sines that turn `width` features at each position."""
    rows = table if positions is None else b.emit("gather", table, positions, axis=0)
    return b.slice(rows, 2, 0, sizes.divide_exactly(width, 2))


def _rotary_embedding(v: Values, c: Call) -> str:
    b, (x, cosines, sines, positions) = v.builder, v.tensors(c.inputs, 4)
    heads, is_flat = c.attrs.get("num_heads"), v.rank(x) == 3
    expect(heads or not is_flat, "its input has three axes, and it has no num_heads")
    x = split_heads(b, x, c.attrs["num_heads"]) if is_flat else x
    width = c.attrs.get("rotary_embedding_dim") or b.shape(x)[-1]
    x = rotated(
        b, x, angles_at(b, cosines, positions, width), angles_at(b, sines, positions, width), c.flag("interleaved")
    )
    return join_heads(b, x) if is_flat else x


ATTENTION: dict[str, Translator] = {"Attention": _attention, "RotaryEmbedding": _rotary_embedding}
