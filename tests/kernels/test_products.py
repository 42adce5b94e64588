import numpy as np
import pytest
from checks import assert_close, assert_same_bits
from graphs import int8_linear, meaning, native, noise, with_inputs
from hypothesis import given
from hypothesis import strategies as st


def exact_sums(codes, zero_points, weight, isa):
    """Runs rows whose scale is 1 and whose codes are the given ones, so the output is the integer sum."""
    rows = (
        np.concatenate([codes, np.full((len(codes), 1), 255), np.zeros((len(codes), 1))], axis=1) - zero_points[:, None]
    )
    inputs = {"x": rows.astype(np.float32)}
    builder = with_inputs(**inputs)
    padded = np.pad(weight, ((0, 0), (0, 2))).astype(np.int8)
    return native(builder, int8_linear(builder, "x", padded, np.ones(len(weight), np.float32)), inputs, isa)


@pytest.mark.parametrize("weight", [127, -127])
def test_sums_do_not_saturate(isa, weight):
    found = exact_sums(np.full((3, 64), 255), np.zeros(3), np.full((17, 64), weight), isa)
    assert (found == 2_072_640 * np.sign(weight)).all()


def draw_values(random, style, shape, lowest, highest):
    middle = (lowest + highest + 1) // 2
    values = {
        "normal": lambda: middle + random.normal(0, 42, shape),
        "uniform": lambda: random.integers(lowest, highest + 1, shape),
        "extremes": lambda: random.choice([lowest, highest], shape),
        "aligned": lambda: middle + np.ones(shape) * random.integers(-128, 128, (shape[0], 1)),
        "spiky": lambda: np.where(random.random(shape) < 0.05, highest, lowest + random.integers(0, 30, shape)),
    }[style]()
    return np.clip(np.rint(values), lowest, highest).astype(np.int64)


STYLES = st.sampled_from(["normal", "uniform", "extremes", "aligned", "spiky"])


@given(st.integers(1, 150), st.integers(1, 400), st.integers(1, 140), STYLES, STYLES, st.integers(0, 2**16))
def test_int8_sums_are_exact(isa, rows, depth, columns, code_style, weight_style, seed):
    random = np.random.default_rng(seed)
    codes = draw_values(random, code_style, (rows, depth), 0, 255)
    weight = draw_values(random, weight_style, (columns, depth), -128, 127)
    zero_points = random.integers(0, 256, rows)
    expected = (codes - zero_points[:, None]) @ weight.T
    np.testing.assert_array_equal(exact_sums(codes, zero_points, weight, isa), expected.astype(np.float32))


def test_sums_are_exact_for_every_pair_of_constant_rows(isa):
    """Parallel vectors are where the AVX2 kernel's 16-bit bound is tight."""
    codes, weight = np.arange(256)[:, None].repeat(32, 1), np.arange(-128, 128)[:, None].repeat(32, 1)
    np.testing.assert_array_equal(exact_sums(codes, np.full(256, 128), weight, isa), (codes - 128) @ weight.T)


def test_the_deepest_product_is_exact(isa):
    found = exact_sums(np.full((1, 65534), 255), np.zeros(1), np.full((2, 65534), -128), isa)
    assert (found == np.float32(-255 * 128 * 65534)).all()


@given(
    st.integers(1, 40),
    st.integers(1, 70),
    st.integers(1, 90),
    st.sampled_from(["relu", "gelu", "tanh", "silu"]),
    st.booleans(),
)
def test_a_fused_layer_matches_numpy_and_its_separate_steps(isa, rows, depth, columns, activation, int8):
    inputs = {"x": noise("x", rows, depth), "skip": noise("skip", rows, columns)}
    builder = with_inputs(**inputs)
    if int8:
        weight, scale = (noise("w", columns, depth) * 30).astype(np.int8), np.full(columns, 0.01, np.float32)
        layer = int8_linear(
            builder, "x", weight, scale, noise("b", columns), offset=noise("o", depth), multiplier=5 + noise("m", depth)
        )
    else:
        layer = builder.emit(
            "linear", "x", builder.constant(noise("w", columns, depth)), builder.constant(noise("b", columns))
        )
    result = builder.apply("add", builder.apply(activation, layer), "skip")
    fused = native(builder, result, inputs, isa)

    plain = native(builder, layer, inputs, isa)
    assert_close(plain, meaning(builder, layer, inputs), 1e-5)
    apart = with_inputs(plain=plain)
    assert_same_bits(fused, native(apart, apart.apply(activation, "plain"), {"plain": plain}, isa) + inputs["skip"])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_int8_cannot_hold_spoils_its_row_and_no_other(isa, bad):
    inputs = {"x": noise("x", 3, 40)}
    inputs["x"][1, 37] = bad
    builder = with_inputs(**inputs)
    found = native(builder, int8_linear(builder, "x", np.ones((5, 40), np.int8), np.ones(5, np.float32)), inputs, isa)
    assert np.isnan(found).all(axis=1).tolist() == [False, True, False]


@given(st.sampled_from([(), (2,), (3, 2)]), st.integers(1, 120), st.integers(1, 30), st.integers(1, 80), st.booleans())
def test_matmul_matches_numpy(isa, batch, rows, depth, columns, shared):
    inputs = {"a": noise("a", *batch, rows, depth), "b": noise("b", *batch[shared:], depth, columns)}
    builder = with_inputs(**inputs)
    assert_close(native(builder, builder.emit("matmul", "a", "b"), inputs, isa), inputs["a"] @ inputs["b"], 1e-5)
