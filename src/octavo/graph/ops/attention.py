"""Attention as one operator, on [batch, tokens, heads * depth] operands.

- `key_mask` [batch, keys] is true for the keys that count.
- `bias` broadcasts to [batch, heads, queries, keys] and is added to the scaled scores.
- `distance_bias` [heads or 1, 2 * radius + 1] is added too, at `radius + query column - key column`.
- With `causal`, a query sees no later key, and with `window`, none more than that many columns away.
- `key_heads` below `heads` is grouped attention. `query_start` is the first query's column.

A query that sees no key gives zeros.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from octavo.formats import INT8_CHANNEL, INT8_TOKEN, UINT8_TOKEN
from octavo.graph.ir import Array, Cast, Graph, Type
from octavo.graph.ops.record import (
    Following,
    broadcast_axis,
    broadcast_shapes,
    expect,
    expect_floats,
    op,
)

QUERY, KEY, VALUE, KEY_MASK, BIAS, DISTANCE_BIAS = range(6)

INT8_CASTS = {
    "query": Cast(INT8_TOKEN),
    "key": Cast(INT8_TOKEN, centred=True),
    "value": Cast(INT8_CHANNEL, centred=True),
    "weights": Cast(UINT8_TOKEN),
}


def real_tokens(graph: Graph, value: str) -> str | None:
    """The key mask that tells a [batch, tokens, ...] value's real tokens from padding, if there is one."""
    masks = filter(None, (node.inputs[KEY_MASK] for node in graph.nodes_of("attention")))
    return next((mask for mask in masks if graph.types[mask].shape == graph.types[value].shape[:2]), None)


def _infer(
    query: Type,
    key: Type,
    value: Type,
    key_mask: Type | None,
    bias: Type | None,
    distance_bias: Type | None,
    *,
    heads: int,
    key_heads: int,
    window: int | None,
    query_start: int,
    **_: object,
) -> Type:
    expect_floats(query, key, value, bias, distance_bias)
    operands = f"{query}, {key} and {value}"
    expect(query.rank == key.rank == value.rank == 3, f"{operands} are not all [batch, tokens, features]")
    expect(heads >= key_heads >= 1 and heads % key_heads == 0, f"{heads} heads cannot share {key_heads} key heads")
    expect(query_start >= 0 and (window or 0) >= 0, "the window and the first query's column cannot be negative")
    (batch, queries, width), (_batch, keys, value_width) = query.shape, value.shape
    expect(isinstance(width, int) and isinstance(value_width, int), f"{operands} have no fixed number of features")
    assert isinstance(width, int) and isinstance(value_width, int)
    expect(
        min(width, value_width) > 0
        and width % heads == value_width % key_heads == 0
        and key.shape == (batch, keys, width // heads * key_heads)
        and value.shape[0] == batch,
        f"{operands} do not fit {heads} heads",
    )
    expect(key_mask in (None, Type("bool", (batch, keys))), f"the mask {key_mask} does not fit the keys {key}")
    scores = (batch, heads, queries, keys)
    expect(bias is None or (bias.rank == 4 and broadcast_shapes(bias.shape, scores) == scores), f"{bias} is no bias")
    if distance_bias is not None:
        fits = distance_bias.rank == 2 and distance_bias.shape[0] in (1, heads)
        span = distance_bias.shape[-1] if fits else None
        expect(isinstance(span, int) and span % 2 == 1, f"{distance_bias} is not [heads, 2 * radius + 1]")
    return Type("float32", (batch, queries, value_width // key_heads * heads))


def _follow(axis: int, result: Type, *operands: Any, **_: object) -> Following:
    """Only sequences. Queries are independent too, but each needs its column, so callers treat them apart."""
    if axis != 0:
        return None
    return [0, 0, 0, 0, broadcast_axis(0, Type("float32", (*result.shape, 1)), operands[BIAS]), None]


def _round(x: Array, cast: Cast | None) -> Array:
    return x if cast is None else cast.format.round_trip(x)


def _mean_over_keys(x: Array, cast: Cast | None) -> Array | float:
    return x.mean(axis=1, keepdims=True) if cast is not None and cast.centred else 0.0


@op(
    "attention",
    "query key value key_mask? bias? distance_bias?",
    _infer,
    _follow,
    {
        "heads": "int",
        "key_heads": "int",
        "scale": "float",
        "causal": "bool",
        "window": "int or None",
        "query_start": "int",
    },
    slots="query key value weights",
    inner_casts=True,
)
def attention(
    query: Array,
    key: Array,
    value: Array,
    key_mask: Array | None,
    bias: Array | None,
    distance_bias: Array | None,
    *,
    heads: int,
    key_heads: int,
    scale: float,
    causal: bool,
    window: int | None,
    query_start: int,
    casts: Mapping[str, Cast],
) -> Array:
    """The `weights` slot rounds the exponentials before they are divided by their unrounded sum."""

    def by_head(x: Array, count: int) -> Array:
        return np.repeat(x.reshape(len(x), count, x.shape[-1] // count).transpose(1, 0, 2), heads // count, axis=0)

    batch, queries, _ = query.shape
    result = np.zeros((batch, queries, heads, value.shape[-1] // key_heads), np.float32)
    for row in range(batch):
        columns = np.arange(key.shape[1]) if key_mask is None else np.flatnonzero(key_mask[row])
        if not len(columns):
            continue
        keys, values = by_head(key[row, columns], key_heads), by_head(value[row, columns], key_heads)
        keys = _round(keys - _mean_over_keys(keys, casts.get("key")), casts.get("key"))
        scores = _round(by_head(query[row], heads), casts.get("query")) @ keys.transpose(0, 2, 1) * np.float32(scale)

        behind = query_start + np.arange(queries)[:, None] - columns
        if distance_bias is not None:
            radius = distance_bias.shape[1] // 2
            expect(np.abs(behind).max(initial=0) <= radius, "the input is longer than the table of relative positions")
            scores = scores + distance_bias[:, radius + behind]
        if bias is not None:
            scores = scores + np.broadcast_to(bias, (batch, heads, queries, key.shape[1]))[row][..., columns]
        hidden = (causal & (behind < 0)) | (window is not None and np.abs(behind) > window)
        scores = np.where(hidden, np.float32(-np.inf), scores)

        weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=np.finfo(np.float32).min))
        total = weights.sum(axis=-1, keepdims=True)
        mean = _mean_over_keys(values, casts.get("value"))
        values = _round((values - mean).transpose(0, 2, 1), casts.get("value")).transpose(0, 2, 1)
        mixed = np.where(total == 0, 0, _round(weights, casts.get("weights")) @ values / total + mean)
        result[row] = mixed.transpose(1, 0, 2)
    return result.reshape(batch, queries, heads * result.shape[-1])
