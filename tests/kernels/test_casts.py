"""The kernels for int4 weights, static scales and small floats."""

import numpy as np
import pytest
from checks import assert_close, assert_same_bits
from graphs import codes, int4_weight, int8_linear, meaning, native, noise, static_cast, with_inputs
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.formats import UINT8_TOKEN
from octavo.graph.interpreter import interpret
from octavo.graph.ir import Cast
from octavo.runtime import Engine


def int4_linear(builder, x, weight, scales, group, input_cast):
    name, cast = int4_weight(builder, weight, scales, group)
    return builder.emit("linear", x, name, None, casts={"input": input_cast, "weight": cast})


def step_kinds(builder, value):
    return [step.kind for step in Engine(builder.graph({"y": value})).plan().lowered.steps]


@given(
    st.integers(1, 80), st.integers(1, 200), st.integers(1, 80), st.integers(0, 255), st.booleans(), st.integers(0, 99)
)
def test_int4_sums_are_exact(isa, rows, depth, columns, zero_point, extreme, seed):
    random = np.random.default_rng(seed)
    inputs = {"x": (random.choice([255, 255, 0] if extreme else 256, (rows, depth)) - zero_point).astype(np.float32)}
    weight = (
        random.choice([-8, -8, -8, 7], (columns, 1)).repeat(depth, 1)
        if extreme
        else random.integers(-8, 8, (columns, depth))
    )
    group = random.choice([32, 64, 96])
    scales = random.choice([1, 2, 4], (columns, -(-depth // group))).astype(np.float32)
    builder = with_inputs(**inputs)
    result = int4_linear(builder, "x", weight, scales, group, static_cast(builder, 1, zero_point))
    assert step_kinds(builder, result)[-1].startswith("int4 linear")
    expected = inputs["x"] @ (weight * scales.repeat(group, 1)[:, :depth]).T
    np.testing.assert_array_equal(native(builder, result, inputs, isa), expected)


@given(st.integers(1, 20), st.integers(1, 200), st.integers(1, 80))
def test_an_int4_layer_matches_numpy_and_the_portable_bits(isa, rows, depth, columns):
    inputs = {"x": noise("x", rows, depth) + 1}
    builder, scales = with_inputs(**inputs), 1 + np.abs(noise("s", columns, -(-depth // 32))) / 3
    result = int4_linear(builder, "x", codes("w", columns, depth) // 16, scales, 32, Cast(UINT8_TOKEN))
    found, expected = native(builder, result, inputs, isa), meaning(builder, result, inputs)
    assert_same_bits(found, native(builder, result, inputs, "portable"))
    np.testing.assert_allclose(found, expected, atol=1e-5 * max(np.abs(expected).max(), 30))


@pytest.mark.parametrize(("width", "group"), [(64, 32), (37, 5), (3, 32)])
def test_an_int4_table_is_read_exactly(isa, width, group):
    inputs, weight = {"ids": np.array([[8, 0, 3]])}, codes("t", 9, width) // 16
    builder, scales = with_inputs(**inputs), 1 + np.abs(noise("s", 9, -(-width // group)))
    name, cast = int4_weight(builder, weight, scales, group)
    result = builder.emit("embedding", "ids", name, None, casts={"weight": cast})
    assert step_kinds(builder, result)[-1] == "int4 lookup"
    assert_same_bits(native(builder, result, inputs, isa), (weight * scales.repeat(group, 1)[:, :width])[inputs["ids"]])


@given(st.integers(1, 70), st.integers(1, 50), st.integers(1, 90), st.booleans(), st.booleans())
def test_a_static_cast_in_the_epilogue_gives_the_bits_of_a_separate_step(isa, rows, depth, width, signed, smoothed):
    inputs = {"x": noise("x", rows, depth)}
    inputs["x"][0, 0], inputs["x"][-1, -1] = np.inf, np.nan if rows > 2 else -1e30
    builder = with_inputs(**inputs)
    smoothing = {"offset": noise("o", width), "multiplier": 5 + noise("m", width)} if smoothed else {}
    first = int8_linear(
        builder, "x", codes("w", width, depth), np.full(width, 0.01, np.float32), cast=static_cast(builder, 0.02, 100)
    )
    inner = builder.apply("gelu", first)
    cast = static_cast(builder, 0.03, None if signed else 20)
    second = int8_linear(builder, inner, codes("v", 5, width), np.ones(5, np.float32), cast=cast, **smoothing)
    assert step_kinds(builder, second)[1].endswith("gelu, quantize")

    fused = native(builder, second, inputs, isa)
    apart = Engine(builder.graph({"y": second, "inner": inner}), 2, isa).plan().run(inputs)
    np.testing.assert_array_equal(fused, apart["y"])
    assert np.isnan(fused).any(axis=1).tolist() == [False] * (rows - 1) + [rows > 2]
    assert_close(apart["inner"], meaning(builder, inner, inputs), 1e-5)
    from_inner = builder.graph({"y": second}).extract({"y": second}, [inner])
    assert_close(fused, interpret(from_inner, {inner: apart["inner"]})["y"], 1e-5)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3", "float8_e5m2", "float6_e2m3", "float4_e2m1"])
def test_the_float_cast_equals_the_format(isa, name):
    patterns = np.arange(0, 2**32, 2**12, dtype=np.uint32)[::8] + np.uint32(
        [[0], [1], [2**12], [2**12 + 1], [2**15 - 1]]
    )
    inputs = {"x": patterns.view(np.float32)}
    builder = with_inputs(**inputs)
    result = builder.emit("identity", "x", casts={"input": Cast(octavo.Format.parse(name))})
    assert all(step.native for step in Engine(builder.graph({"y": result})).plan().lowered.steps)
    np.testing.assert_array_equal(native(builder, result, inputs, isa), octavo.cast(inputs["x"], name))
