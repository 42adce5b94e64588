import numpy as np
import pytest
import torch
from checks import assert_close, assert_same_bits, decibels
from graphs import attention, meaning, native, noise, with_inputs
from hypothesis import given
from hypothesis import strategies as st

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
