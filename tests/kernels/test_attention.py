import numpy as np
import pytest
import torch
from checks import assert_close, assert_same_bits, decibels
from graphs import attention, meaning, native, noise, with_inputs
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo import OctavoError

CASES = st.fixed_dictionaries(
    {
        "queries": st.integers(1, 40),
        "keys": st.integers(1, 70),
        "depth": st.integers(1, 36),
        "value_depth": st.integers(1, 36),
        "key_heads": st.integers(1, 2),
        "group": st.integers(1, 2),
        "bias": st.booleans(),
        "distances": st.booleans(),
        "causal": st.booleans(),
        "window": st.none() | st.integers(0, 20),
    }
)


def build(case, int8):
    queries, keys, key_heads = case["queries"], case["keys"], case["key_heads"]
    heads = key_heads * case["group"]
    inputs = {
        "q": noise("q", 2, queries, heads * case["depth"]),
        "k": noise("k", 2, keys, key_heads * case["depth"]) + 2,
        "v": noise("v", 2, keys, key_heads * case["value_depth"]) + 1,
        "mask": noise("mask", 2, keys) > -0.5,
        "bias": noise("bias", 2, 1, queries, keys) * case["bias"],
    }
    table = noise("table", heads, 141) * case["distances"]
    builder = with_inputs(**inputs)
    optional = ("bias" if case["bias"] else None, builder.constant(table) if case["distances"] else None)
    result = attention(
        builder,
        "q",
        "k",
        "v",
        heads,
        "mask",
        *optional,
        int8,
        key_heads=key_heads,
        causal=case["causal"],
        window=case["window"],
    )
    return builder, result, inputs, table


@given(CASES)
def test_float_attention_matches_pytorch(isa, case):
    builder, result, inputs, table = build(case, int8=False)
    behind = np.arange(case["queries"])[:, None] - np.arange(case["keys"])
    visible = inputs["mask"][:, None, None] & ((behind >= 0) | (not case["causal"]))
    visible &= np.abs(behind) <= (99 if case["window"] is None else case["window"])
    bias = torch.from_numpy(np.where(visible, inputs["bias"] + table[:, 70 + behind], -np.inf).astype(np.float32))
    depths = {"q": case["depth"], "k": case["depth"], "v": case["value_depth"]}
    operands = [
        torch.from_numpy(inputs[name]).unflatten(-1, (-1, depth)).transpose(1, 2) for name, depth in depths.items()
    ]
    expected = torch.nn.functional.scaled_dot_product_attention(*operands, bias, scale=0.25, enable_gqa=True)
    expected = expected.transpose(1, 2).flatten(2)
    assert_close(native(builder, result, inputs, isa), expected, 1e-5)
    assert_close(meaning(builder, result, inputs), expected, 1e-5)


@given(CASES)
def test_int8_attention_is_within_a_code_of_numpy_and_equals_the_portable_kernel(isa, case):
    builder, result, inputs, _ = build(case, int8=True)
    found = native(builder, result, inputs, isa)
    assert_close(found, meaning(builder, result, inputs), 1 / 255)
    assert_same_bits(found, native(builder, result, inputs, "portable", threads=1))


def test_weights_that_round_to_zero_still_count_as_the_mean(isa):
    """One strong key and a long tail, whose share is large although each of its weights is under half a code."""
    inputs = {
        "q": np.ones((1, 1, 4), np.float32),
        "k": np.zeros((1, 500, 4), np.float32),
        "v": noise("v", 1, 500, 4) + 5,
    }
    inputs["k"][0, 0] = 6.5
    builder = with_inputs(**inputs)
    rounded, exact = (
        native(builder, attention(builder, "q", "k", "v", 1, int8=int8), inputs, isa) for int8 in (True, False)
    )
    assert decibels(rounded, exact) > 45


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("operand", ["q", "k", "v"])
def test_nan_shows_at_a_real_token_and_not_at_a_masked_key(isa, int8, operand):
    inputs = {name: noise(name, 2, 5, 8) for name in "qkv"} | {
        "mask": np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 1]], bool)
    }
    inputs[operand][:, 3, 2] = np.nan
    builder = with_inputs(**inputs)
    found = native(builder, attention(builder, "q", "k", "v", 1, "mask", int8=int8), inputs, isa)
    assert np.isnan(found[0, 3]).any()
    assert np.isfinite(found[1, [0, 1, 2, 4]]).all()


LONG_CASES = st.fixed_dictionaries(
    {
        "tokens": st.integers(1, 90) | st.integers(250, 300),
        "depth": st.integers(1, 36),
        "scale": st.sampled_from([0.02, 0.25, 0.5]),
        "soft_cap": st.sampled_from([0.0, 3.0]),
        "tables": st.tuples(st.booleans(), st.booleans()),
        "masked_below": st.sampled_from([-9, -1, 1]),
        "window": st.none() | st.integers(0, 100),
    }
)


def build_long(case, **options):
    """Self-attention whose queries are packed too, so that the mask leaves gaps between their columns."""
    tokens, width = case["tokens"], 2 * case["depth"]
    inputs = {name: noise(name, 1, tokens, width) + shift for name, shift in zip("qkv", (0, 2, 1), strict=True)}
    inputs["mask"] = noise("mask", 1, tokens) > case["masked_below"]
    inputs["mask"][:, tokens // 2] = True
    tables = [noise(side, 13, width) * is_there for side, is_there in enumerate(case["tables"])]
    rows = np.abs(noise("rows", 2, 601) * 100).astype(np.int64) % 13
    given = [table if is_there else None for table, is_there in zip(tables, case["tables"], strict=True)]
    options |= {name: case[name] for name in ("scale", "soft_cap", "window")}
    builder = with_inputs(**inputs)
    mixed = attention(builder, "q", "k", "v", 2, "mask", positions=(*given, rows) * any(case["tables"]), **options)
    result = builder.apply("where", builder.reshape("mask", (1, tokens, 1)), mixed, 0.0)
    return builder, result, inputs, (*tables, rows)


@settings(max_examples=25)
@given(LONG_CASES)
def test_caps_and_positions_match_their_formula_at_any_length(isa, case):
    builder, result, inputs, (position_keys, position_queries, rows) = build_long(case)
    query, key, value, position_keys, position_queries = (
        torch.from_numpy(x).view(-1, 2, case["depth"]).transpose(0, 1)
        for x in (inputs["q"], inputs["k"], inputs["v"], position_keys, position_queries)
    )
    behind = np.arange(case["tokens"])[:, None] - np.arange(case["tokens"])
    key_rows, query_rows = torch.from_numpy(rows[:, None, 300 + behind]).expand(2, 2, -1, -1)
    scores, cap = query @ key.mT * case["scale"], case["soft_cap"]
    terms = (query @ position_keys.mT).gather(2, key_rows) + (position_queries @ key.mT).gather(1, query_rows)
    scores = (torch.tanh(scores / cap) * cap if cap else scores) + terms * case["scale"]
    visible = inputs["mask"] & (np.abs(behind) <= (300 if case["window"] is None else case["window"]))
    mixed = scores.masked_fill(torch.from_numpy(~visible), -1e30).softmax(-1) @ value
    expected = mixed.transpose(0, 1).flatten(1).numpy() * inputs["mask"][..., None]
    assert_close(native(builder, result, inputs, isa), expected, 1e-5)
    assert_close(meaning(builder, result, inputs), expected, 1e-5)


@settings(max_examples=25)
@given(LONG_CASES, st.booleans())
def test_long_int8_attention_is_near_numpy_and_equals_the_portable_kernel(isa, case, coarse):
    builder, result, inputs, _ = build_long(case, int8=True, coarse=coarse)
    found = native(builder, result, inputs, isa)
    assert decibels(found, meaning(builder, result, inputs)) > (28 if coarse else 45)
    assert_same_bits(found, native(builder, result, inputs, "portable", threads=1))


@pytest.mark.parametrize("depth", [16, 64])
def test_coarse_scores_do_not_overflow_where_queries_equal_keys_at_their_limits(isa, depth):
    """Each query picks out its own key, by the largest sums that the codes allow."""
    signs = np.sign(noise("signs", 1, 12, depth) + 0.001)
    tokens = np.concatenate([signs, -signs], axis=1) * np.float32([1, 1, 1, -1] * (depth // 4))
    inputs = {"x": tokens.astype(np.float32), "v": noise("v", 1, 24, 4)}
    builder = with_inputs(**inputs)
    result = attention(builder, "x", "x", "v", 1, int8=True, coarse=True, scale=4.0)
    assert decibels(native(builder, result, inputs, isa), inputs["v"]) > 35


@pytest.mark.parametrize("row", [-1, 3])
def test_a_position_outside_its_table_is_refused(row):
    inputs = {"x": noise("x", 1, 4, 8)}
    builder = with_inputs(**inputs)
    result = attention(builder, "x", "x", "x", 1, positions=(noise("table", 3, 8), None, np.full((2, 7), row)))
    with pytest.raises(OctavoError, match="outside its table"):
        native(builder, result, inputs, None)
