"""Attention as one operator, on [batch, tokens, heads * depth] operands.

- `key_mask` [batch, keys] is true for the keys that count.
- `bias` broadcasts to [batch, heads, queries, keys] and is added to the scaled scores.
- `distance_bias` [heads or 1, 2 * radius + 1] is added too, at `radius + query column - key column`.
- `position_keys` and `position_queries` are [rows, heads * depth]. The query times one of the first, and one of the
  second times the key, are scaled and added too. `position_rows` [2, 2 * radius + 1] picks each one's row by distance.
- A `soft_cap` other than 0 turns the scaled product into `tanh(product / soft_cap) * soft_cap`, before all of those.
- With `causal`, a query sees no later key, and with `window`, none more than that many columns away.
- `key_heads` below `heads` is grouped attention. `query_start` is the first query's column.
- `coarse` lets the int8 kernel use an exponential that is only as exact as its 8-bit weights need, and scales for
  queries and keys that are a little wider than they must be. The meaning here has neither.

A query that sees no key gives zeros. With `masks_queries`, one whose own column the key mask hides gives the mean of
all values, as it does where a model fills its whole row of scores with the lowest float.

Casts see one head at a time, with masked keys as zeros. Besides the operands, they can round the `product` of queries
and keys, the `scores` that softmax takes, the `probabilities` that it gives, and those again as the `weights` of the
values. Hidden scores are not cast. Position keys and queries share the casts of keys and queries, with no centring.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from octavo.formats import FLOAT16, INT8_CHANNEL, INT8_TOKEN, UINT8_TOKEN
from octavo.graph.ir import Array, Cast, Following, Graph, Trait, Type
from octavo.graph.ops.record import broadcast_axis, broadcast_shapes, expect, expect_floats, expect_same, op

QUERY_KEY_VALUE = ("query", "key", "value")
POSITION_TABLES = ("position_keys", "position_queries")

# A score this low leaves a key no weight at all in float32. It is the mildest mask that models use.
HIDDEN = -1e4

INT8_CASTS = {
    "query": Cast(INT8_TOKEN),
    "key": Cast(INT8_TOKEN, centred=True),
    "value": Cast(INT8_CHANNEL, centred=True),
    "weights": Cast(UINT8_TOKEN),
}
# What a KV cache of float16 does to them, which the whole pass must do too.
HALF_CASTS = {"key": Cast(FLOAT16), "value": Cast(FLOAT16)}


def real_tokens(graph: Graph, value: str) -> str | None:
    """The key mask that tells a [batch, tokens, ...] value's real tokens from padding, if there is one."""
    masks = filter(None, (node.optional("key_mask") for node in graph.nodes_of("attention")))
    return next((mask for mask in masks if graph.types[mask].shape == graph.types[value].shape[:2]), None)


def _infer(
    query: Type,
    key: Type,
    value: Type,
    key_mask: Type | None,
    bias: Type | None,
    distance_bias: Type | None,
    position_keys: Type | None,
    position_queries: Type | None,
    position_rows: Type | None,
    *,
    heads: int,
    key_heads: int,
    window: int | None,
    query_start: int,
    soft_cap: float,
    masks_queries: bool,
    **_: object,
) -> Type:
    expect_floats(query, key, value, bias, distance_bias, position_keys, position_queries)
    operands = f"{query}, {key} and {value}"
    expect(query.rank == key.rank == value.rank == 3, f"{operands} are not all [batch, tokens, features]")
    expect(heads >= key_heads >= 1 and heads % key_heads == 0, f"{heads} heads cannot share {key_heads} key heads")
    expect(query_start >= 0 and (window or 0) >= 0, "the window and the first query's column cannot be negative")
    (batch, queries, width), (_batch, keys, value_width) = query.shape, value.shape
    expect(isinstance(width, int) and isinstance(value_width, int), f"{operands} have no fixed number of features")
    assert isinstance(width, int) and isinstance(value_width, int)
    unfit = f"{operands} do not fit {heads} heads"
    expect(min(width, value_width) > 0 and width % heads == value_width % key_heads == 0, unfit)
    expect_same((*key.shape, value.shape[0]), (batch, keys, width // heads * key_heads, batch), unfit)
    expect(key_mask in (None, Type("bool", (batch, keys))), f"the mask {key_mask} does not fit the keys {key}")
    scores = (batch, heads, queries, keys)
    expect(bias is None or (bias.rank == 4 and broadcast_shapes(bias.shape, scores) == scores), f"{bias} is no bias")
    if distance_bias is not None:
        fits = distance_bias.rank == 2 and distance_bias.shape[0] in (1, heads)
        span = distance_bias.shape[-1] if fits else None
        expect(isinstance(span, int) and span % 2 == 1, f"{distance_bias} is not [heads, 2 * radius + 1]")
    expect(0 <= soft_cap < math.inf, f"{soft_cap} is no cap")
    expect(key_mask or not masks_queries, "masking queries needs a key mask")
    tables = [table for table in (position_keys, position_queries) if table]
    expect(bool(tables) == bool(position_rows), "tables of positions and their rows come together")
    for table in tables:
        expect(table.shape[1:] == (width,) and heads == key_heads, f"{table} has no position for each head's keys")
    if position_rows is not None:
        span = position_rows.shape[1] if position_rows.rank == 2 else None
        fits = isinstance(span, int) and span % 2 == 1 and position_rows == Type("int64", (2, span))
        expect(fits, f"{position_rows} is not int64[2, 2 * radius + 1]")
    return Type("float32", (batch, queries, value_width // key_heads * heads))


def _follow(axis: int, result: Type, *operands: Any, **_: object) -> Following:
    """Sequences are independent. So are queries, but each needs its column, so callers treat them apart."""
    _query, _key, _value, _key_mask, bias, *tables = operands
    if axis != 0:
        return None
    return [0, 0, 0, 0, broadcast_axis(0, Type("float32", (*result.shape, 1)), bias), *[None] * len(tables)]


@op(
    "attention",
    "query key value key_mask? bias? distance_bias? position_keys? position_queries? position_rows?",
    _infer,
    _follow,
    {
        "heads": "int",
        "key_heads": "int",
        "scale": "float",
        "causal": "bool",
        "window": "int or None",
        "query_start": "int",
        "coarse": "bool",
        "soft_cap": "float",
        "masks_queries": "bool",
    },
    slots="query key product scores probabilities weights value output",
    inner_casts=True,
    related="scaled_dot_product_attention",
    traits=Trait.LAYER | Trait.WORTH_PACKING,
    defaults={
        "causal": False,
        "window": None,
        "query_start": 0,
        "coarse": False,
        "soft_cap": 0.0,
        "masks_queries": False,
    },
    later_operands=3,
)
def attention(
    query: Array,
    key: Array,
    value: Array,
    key_mask: Array | None,
    bias: Array | None,
    distance_bias: Array | None,
    position_keys: Array | None,
    position_queries: Array | None,
    position_rows: Array | None,
    *,
    heads: int,
    key_heads: int,
    scale: float,
    causal: bool,
    window: int | None,
    query_start: int,
    coarse: bool,
    soft_cap: float,
    masks_queries: bool,
    casts: Mapping[str, Cast],
    cast: Callable[[str, Array], Array],
) -> Array:
    (batch, queries, _), length = query.shape, key.shape[1]
    real = (np.ones((batch, length), bool) if key_mask is None else key_mask)[:, None, :, None]
    count = np.maximum(real.sum(axis=2, keepdims=True), 1).astype(np.float32)

    def by_head(x: Array, distinct: int) -> Array:
        return np.repeat(
            x.reshape(*x.shape[:2], distinct, x.shape[-1] // distinct).swapaxes(1, 2), heads // distinct, axis=1
        )

    def about_mean(slot: str, x: Array) -> tuple[Array, Array]:
        x = np.where(real, by_head(x, key_heads), 0)
        mean = x.sum(axis=2, keepdims=True) / count
        mean = mean if slot in casts and casts[slot].centred else np.zeros_like(mean)
        return np.where(real, x - mean, 0), mean

    behind = query_start + np.arange(queries)[:, None] - np.arange(length)

    def by_distance(table: Array) -> Array:
        radius = table.shape[1] // 2
        expect(np.abs(behind).max(initial=0) <= radius, "the input is longer than the table of relative positions")
        return table[:, radius + behind]

    (keys, mean_key), (values, mean_value) = about_mean("key", key), about_mean("value", value)
    cast_queries, cast_keys = cast("query", by_head(query, heads)), cast("key", keys)
    product = cast("product", cast_queries @ cast_keys.swapaxes(2, 3))
    if soft_cap:  # softmax ignores what centring takes off a whole row, but a cap does not
        product = product + by_head(query, heads) @ mean_key.swapaxes(2, 3)
    scores = product * np.float32(scale)
    if soft_cap:
        scores = np.tanh(scores / np.float32(soft_cap)) * np.float32(soft_cap)

    if position_rows is not None:
        key_rows, query_rows = by_distance(position_rows)
        expect(min(key_rows.min(initial=0), query_rows.min(initial=0)) >= 0, "a relative position is outside its table")
        if position_keys is not None:
            terms = cast_queries @ cast("key", by_head(position_keys[None], heads)).swapaxes(2, 3)
            scores = scores + terms[:, :, np.arange(queries)[:, None], key_rows] * np.float32(scale)
        if position_queries is not None:
            table = by_head(position_queries[None], heads)
            terms = cast_keys @ cast("query", table).swapaxes(2, 3) + mean_key @ table.swapaxes(2, 3)
            scores = scores + terms[:, :, np.arange(length), query_rows] * np.float32(scale)
    if distance_bias is not None:
        scores = scores + by_distance(distance_bias)
    if bias is not None:
        scores = scores + bias
    hidden = ~real.swapaxes(2, 3) | (causal & (behind < 0)) | (window is not None and np.abs(behind) > window)
    scores = np.where(hidden, np.float32(-np.inf), scores)
    if "scores" in casts:
        scores = np.where(scores <= HIDDEN, scores, cast("scores", np.where(scores <= HIDDEN, 0, scores)))

    weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=np.finfo(np.float32).min))
    total = weights.sum(axis=-1, keepdims=True)
    weights = cast("weights", cast("probabilities", np.where(total == 0, 0, weights / total)))
    mixed = np.where(total == 0, 0, weights @ cast("value", values.swapaxes(2, 3)).swapaxes(2, 3) + mean_value)
    if masks_queries:
        expect(query_start + queries <= length, "the mask does not fit the queries")
        mean_of_all = by_head(value, key_heads).sum(axis=2, keepdims=True) / np.float32(length)
        mixed = np.where(real[:, :, query_start : query_start + queries], mixed, mean_of_all)
    return mixed.swapaxes(1, 2).reshape(batch, queries, heads * mixed.shape[-1])
