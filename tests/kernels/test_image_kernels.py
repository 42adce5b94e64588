"""The int8 convolution kernels against integer sums in NumPy, with codes and weights that strain their bounds."""

import numpy as np
import pytest
from checks import assert_same_bits
from graphs import int8_weight, native, static_cast, with_inputs
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from octavo.runtime import Engine


def convolution(builder, x, weight, zero_point, scale=1.0, stride=(1, 1), dilation=(1, 1), padding=((1, 1), (1, 1))):
    """`weight` is [outputs, down, across, channels of a group]. The input's scale is 1."""
    matrix = weight.reshape(len(weight), -1).astype(np.int8)
    name, cast = int8_weight(builder, matrix, np.full(len(weight), scale, np.float32))
    before, after = zip(*padding, strict=True)
    window = {"kernel": weight.shape[1:3], "stride": stride, "dilation": dilation, "before": before, "after": after}
    casts = {"input": static_cast(builder, 1, zero_point), "weight": cast}
    return builder.emit("conv", x, name, None, groups=builder.shape(x)[-1] // weight.shape[-1], casts=casts, **window)


def assert_exact(isa, codes, zero_point, weight, stride=(1, 1), dilation=(1, 1), padding=((1, 1), (1, 1)), threads=2):
    values = codes - zero_point
    inputs = {"x": values.astype(np.float32)}
    builder = with_inputs(**inputs)
    layer = convolution(builder, "x", weight, zero_point, 1, stride, dilation, padding)
    reach = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[1:3], dilation, strict=True)]
    windows = sliding_window_view(np.pad(values, ((0, 0), *padding, (0, 0))), reach, (1, 2))
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]].astype(np.float64)
    if weight.shape[-1] == codes.shape[-1]:
        expected = np.tensordot(windows, weight, ((4, 5, 3), (1, 2, 3)))
    else:
        expected = np.einsum("nyxcij,cij->nyxc", windows, weight[..., 0])
    np.testing.assert_array_equal(native(builder, layer, inputs, isa, threads), expected.astype(np.float32))


@st.composite
def numbers(draw):
    """A zero point, and makers of codes and of weights. How far the codes spread decides how AVX2 multiplies them."""
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    zero_point = draw(st.sampled_from([0, 0, 128, 7, 255]))
    code_spread, weight_spread = draw(st.sampled_from([8, 25, 45, 70, 9999])), draw(st.sampled_from([30, 60, 9999]))

    def codes(*shape):
        usual = np.clip(np.rint(random.normal(zero_point, code_spread, shape)), 0, 255)
        return np.where(random.random(shape) < 0.004, random.choice([0, 255], shape), usual).astype(np.int64)

    def weights(*shape):
        return np.clip(np.rint(random.normal(0, weight_spread, shape)), -128, 127).astype(np.int64)

    return zero_point, codes, weights


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


PADDING = st.tuples(pairs(0, 2), pairs(0, 2))
NO_PADDING = (0, 0), (0, 0)


@settings(max_examples=40)
@given(numbers(), pairs(1, 12), st.integers(2, 300), st.integers(1, 150), st.integers(1, 2))
def test_pointwise_sums_are_exact(isa, drawn, size, channels, outputs, stride):
    zero_point, codes, weights = drawn
    image, weight = codes(2, *size, channels), weights(outputs, 1, 1, channels)
    assert_exact(isa, image, zero_point, weight, (stride, stride), padding=NO_PADDING)


@settings(max_examples=30)
@given(
    numbers(),
    pairs(1, 11),
    st.integers(128, 700),
    st.integers(128, 200),
    st.sampled_from([0.0, 0.02, 0.1, 0.25]),
    st.sampled_from([12, 60, 256]),
    st.integers(0, 2**16),
)
def test_sums_are_exact_where_most_codes_are_zero(isa, drawn, size, channels, outputs, density, most, seed):
    """AVX2 skips them, and judges by a few rows, so one row is full of the largest code."""
    random, shape = np.random.default_rng(seed), (1, *size, channels)
    image = random.integers(0, most, shape) * (random.random(shape) < density)
    image[0, -1, -1] = 255
    weight = drawn[2](outputs, 1, 1, channels)
    weight[0], weight[1] = -128, 127
    assert_exact(isa, image, 0, weight, padding=NO_PADDING)


@pytest.mark.parametrize("usual", [1, 40])
def test_runs_of_codes_on_both_sides_of_what_16_bits_hold(isa, usual):
    image = np.zeros((1, 8, 8, 256), np.int64)
    image[..., 100:140:2] = usual
    image[..., 0], image[..., 1] = 128, np.arange(96, 160).reshape(8, 8)
    assert_exact(isa, image, 0, np.resize([-128, 127], (128, 1, 1, 1)).repeat(256, 3), padding=NO_PADDING)


def test_sums_are_exact_if_only_the_rows_that_are_judged_are_empty(isa):
    image = np.full((1, 1, 22, 256), 255)
    image[:, :, 2::4] = 0
    assert_exact(isa, image, 0, np.full((128, 1, 1, 256), -128), padding=NO_PADDING, threads=1)


@pytest.mark.parametrize("zero_point", [0, 128, 60])
@pytest.mark.parametrize("largest", [16, 17, 33, 64, 127, 128])
def test_sums_are_exact_for_constant_blocks_among_quiet_ones(isa, zero_point, largest):
    """Parallel vectors are where the 16-bit bounds are tight. They are few, or AVX2 would widen them all."""
    image = np.full((1, 16, 16, 320), zero_point)
    image[..., 48:64] = np.arange(256).reshape(16, 16, 1)
    weight = np.linspace(-largest, min(largest, 127), 70).astype(np.int64).reshape(-1, 1, 1, 1).repeat(320, 3)
    assert_exact(isa, image, zero_point, weight, padding=NO_PADDING)


@settings(max_examples=30)
@given(numbers(), st.integers(1, 3), pairs(3, 22), st.sampled_from([32, 64, 96]), st.integers(1, 40), PADDING)
def test_3x3_sums_are_exact(isa, drawn, samples, size, channels, outputs, padding):
    zero_point, codes, weights = drawn
    image, weight = codes(samples, *size, channels), weights(outputs, 3, 3, channels)
    assert_exact(isa, image, zero_point, weight, padding=padding, threads=samples)


@pytest.mark.parametrize("zero_point", [0, 255])
@pytest.mark.parametrize("weight", [-128, -114, 114, 115, 127])
def test_3x3_sums_are_exact_on_both_sides_of_what_winograd_recovers(isa, zero_point, weight):
    """With 128 channels, weights of 114 give sums just below 2^25. Stripes make the transformed codes largest."""
    signs = np.array([1, 1, -1, -1] * 3)
    striped = 255 * (np.outer(signs, signs) > 0)
    image = np.stack([np.full((12, 12), 255 - zero_point), striped, 255 - striped])[..., None].repeat(128, 3)
    assert_exact(isa, image, zero_point, np.full((2, 3, 3, 128), weight))


@settings(max_examples=40)
@given(
    numbers(),
    st.one_of(pairs(1, 30), st.tuples(st.integers(1, 3), st.integers(120, 300))),
    st.sampled_from([2, 16, 21, 72, 130]),
    pairs(1, 7),
    pairs(1, 3),
    st.sampled_from([(1, 1), (1, 1), (2, 1), (2, 2)]),
    st.tuples(pairs(0, 8), pairs(0, 8)),
)
def test_depthwise_sums_are_exact(isa, drawn, spare, channels, kernel, stride, dilation, padding):
    zero_point, codes, weights = drawn
    size = (
        max(1, (taps - 1) * gap + more - sum(margins))
        for taps, gap, more, margins in zip(kernel, dilation, spare, padding, strict=True)
    )
    assert_exact(isa, codes(2, *size, channels), zero_point, weights(channels, *kernel, 1), stride, dilation, padding)


@settings(max_examples=60)
@given(
    numbers(),
    st.one_of(pairs(1, 4), pairs(1, 40)),
    st.sampled_from([2, 16, 21, 40, 64, 72, 130]),
    st.tuples(st.integers(1, 3), st.integers(1, 2)),
    st.integers(1, 2),
    st.tuples(pairs(0, 4), pairs(0, 4)),
    st.integers(1, 5),
)
def test_3x3_depthwise_sums_are_exact(isa, drawn, size, channels, stride, down_gap, padding, threads):
    zero_point, codes, weights = drawn
    spans = zip(size, (2 * down_gap + 1, 3), padding, strict=True)
    image = codes(2, *(max(length, reach - sum(margins)) for length, reach, margins in spans), channels)
    assert_exact(isa, image, zero_point, weights(channels, 3, 3, 1), stride, (down_gap, 1), padding, threads)


def test_an_image_of_no_width_gives_its_padding(isa):
    image, weight = np.zeros((2, 3, 0, 130), np.int64), np.ones((130, 3, 3, 1), np.int64)
    assert_exact(isa, image, 7, weight, padding=((1, 1), (2, 2)))


@settings(max_examples=80)
@given(
    numbers(),
    st.sampled_from(["3x3", "pointwise", "depthwise"]),
    pairs(1, 9),
    st.sampled_from([6, 16, 24, 44, 64, 70]),
    st.sampled_from([1e-3, 1e-2, 1.0, 1e5]),
    st.sampled_from([0, 0, 100]),
    st.booleans(),
    st.sampled_from([(), (0,), (0, 254), (0, 254.6), (0, 255), (0.6, 300), (-99.4, 154.4)]),
)
def test_codes_from_the_epilogue_are_those_of_its_floats(
    isa, drawn, kind, size, channels, scale, result_zero, shortcut, bounds
):
    zero_point, codes, weights = drawn
    inputs = {"x": (codes(2, *size, channels) - zero_point).astype(np.float32)}
    builder = with_inputs(**inputs)
    side, padding = (1, NO_PADDING) if kind == "pointwise" else (3, ((1, 1), (1, 1)))
    weight = weights(channels, side, side, 1 if kind == "depthwise" else channels)
    value = convolution(builder, "x", weight, zero_point, scale, padding=padding)
    if shortcut:
        carrier = builder.emit("identity", "x", casts={"input": static_cast(builder, 1, zero_point)})
        value = builder.apply("add", value, carrier)
    for function, bound in zip(("maximum", "minimum"), bounds, strict=False):
        value = builder.apply(function, value, bound)
    copy = np.eye(channels).reshape(channels, 1, 1, channels)
    result = convolution(builder, value, copy, result_zero, padding=NO_PADDING)
    fused = Engine(builder.graph({"y": result}), 2, isa).plan()
    assert sum(step.kind.endswith(", quantize") for step in fused.lowered.steps) == 1
    floats = native(builder, value, inputs, isa)
    assert_same_bits(fused.run(inputs)["y"], np.clip(np.rint(floats), -result_zero, 255 - result_zero) + 0)
