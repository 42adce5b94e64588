import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import assert_close
from graphs import meaning, native, noise, with_inputs
from hypothesis import given
from hypothesis import strategies as st

FUNCTIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "exp": torch.exp,
    "log": torch.log,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_their_stated_error(isa, name):
    x = np.concatenate([np.linspace(-20, 20, 20001), [-1e30, -200, -87, 1e-30, 0, 88, 89, 1e30, np.nan]]).astype(
        np.float32
    )
    with np.errstate(over="ignore"):
        expected = FUNCTIONS[name](torch.from_numpy(x).double()).numpy().astype(np.float32)
    builder = with_inputs(x=x)
    result = builder.apply(name, "x")
    for found in (native(builder, result, {"x": x}, isa), meaning(builder, result, {"x": x})):
        np.testing.assert_allclose(found, expected, rtol=5e-7, atol=1e-37 if name in ("exp", "log", "tanh") else 6e-7)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu"])
def test_coarse_functions_are_within_their_stated_error_and_exact_at_the_tails(isa, name):
    x = np.linspace(-20, 20, 20001, dtype=np.float32)
    tails = np.float32([-np.inf, -1e30, -15, -14, 0, 14, 15, 1e30, np.inf, np.nan, -np.nan])
    exact, given = FUNCTIONS[name](torch.from_numpy(x).double()).numpy(), {"x": np.concatenate([x, tails])}
    builder = with_inputs(**given)
    result = builder.apply(f"coarse_{name}", "x")
    found, meant = native(builder, result, given, isa), meaning(builder, result, given)
    np.testing.assert_allclose(found, meant, rtol=2e-6, atol=5e-7)
    for values in (found, meant):
        assert (np.abs(values[: len(x)] - exact) <= 4e-4 * np.minimum(1, 2 * np.abs(x))).all()
        np.testing.assert_array_equal(values[len(x) :], np.maximum(tails, 0))


@given(st.integers(1, 20), st.integers(2, 200), st.booleans())
def test_norms_match_pytorch(isa, rows, width, centre):
    x, gain, shift = noise("x", rows, width) * 3 + 1, noise("gain", width), noise("shift", width)
    builder = with_inputs(x=x)
    result = builder.emit("norm", "x", builder.constant(gain), builder.constant(shift), epsilon=1e-3, centre=centre)
    standard = (F.layer_norm if centre else F.rms_norm)(torch.from_numpy(x), [width], eps=1e-3).numpy()
    assert_close(native(builder, result, {"x": x}, isa), standard * gain + shift, 1e-5)
    assert_close(meaning(builder, result, {"x": x}), standard * gain + shift, 1e-5)


@given(st.integers(1, 9), st.integers(1, 100), st.sampled_from([1, 50]))
def test_softmax_matches_pytorch_and_gives_masked_scores_nothing(isa, rows, width, scale):
    x = noise("x", rows, width) * scale
    x[:, 1::3] = -np.inf
    builder = with_inputs(x=x)
    found = native(builder, builder.emit("softmax", "x"), {"x": x}, isa)
    assert_close(found, torch.from_numpy(x).softmax(-1), 1e-6)
    assert not found[:, 1::3].any()
