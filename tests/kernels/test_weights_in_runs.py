"""The product of weights that have groups or zero points, and of rows that it rounds itself."""

from dataclasses import replace

import numpy as np
import pytest
from checks import assert_close, assert_same_bits
from graphs import meaning, native, noise, with_inputs
from hypothesis import given
from hypothesis import strategies as st

from octavo.formats import INT8_GROUPS, UINT7_TENSOR, UINT8_TOKEN, parse_format
from octavo.graph.ir import Cast
from octavo.quantization.encoding import encode
from octavo.runtime import Engine
from octavo.runtime.lowering.emulation import emulated_slots

WEIGHTS = [
    *("uint4:group32", "uint4:group128:float16", "int4:group64:asymmetric", "uint4:channel", "uint4:group32:symmetric"),
    *("int3:group32:bfloat16", "uint2:group32", "uint6:group32", "int8:group32", "int8:group64:bfloat16"),
    *("uint8:channel", "uint8:tensor", "int8:channel:asymmetric", "uint8:group128", "int8:block4x32"),
]
INPUTS = [UINT8_TOKEN, INT8_GROUPS, UINT7_TENSOR]


def layer(x, weight, weight_format, input_format):
    builder = with_inputs(x=x)
    codes, cast = encode(builder, "w", weight, parse_format(weight_format))
    bias = builder.constant(noise("b", len(weight)))
    return builder, builder.emit("linear", "x", codes, bias, casts={"input": Cast(input_format), "weight": cast})


@given(st.sampled_from(WEIGHTS), st.sampled_from(INPUTS), st.integers(1, 70), st.integers(1, 300), st.integers(1, 90))
def test_it_is_native_and_gives_the_meaning_and_the_portable_bits(isa, weights, inputs, rows, depth, columns):
    x = noise("x", rows, depth) * np.where(noise("spikes", depth) > 2, np.float32(20), np.float32(1))
    builder, value = layer(x, noise("w", columns, depth) + 0.5, weights, inputs)
    assert not emulated_slots(builder.graph({"y": value}), builder.producers[value])
    found = native(builder, value, {"x": x}, isa)
    assert_close(found, meaning(builder, value, {"x": x}), 2e-5)
    assert_same_bits(found, native(builder, value, {"x": x}, "portable", threads=1))


@pytest.mark.parametrize("inputs", [UINT8_TOKEN, INT8_GROUPS], ids=str)
def test_sums_of_bytes_are_exact_for_every_weight_beside_the_largest_codes(isa, inputs):
    weight = np.arange(-128, 128, dtype=np.float32)[:, None].repeat(64, 1)
    weight[:, ::32] = 127  # which makes every scale 1, but for that of -128
    x = np.stack([np.full(64, 127), np.full(64, -127)]).astype(np.float32) * (1 if inputs == INT8_GROUPS else 255 / 127)
    builder, value = layer(x, weight, "int8:group32", inputs)
    assert_close(native(builder, value, {"x": x}, isa), meaning(builder, value, {"x": x}), 1e-6)


def test_a_row_that_is_not_finite_spoils_only_itself(isa):
    x = noise("x", 4, 70)
    x[1, 69], x[2, 3], x[3] = np.inf, np.nan, 0
    builder, value = layer(x, noise("w", 20, 70), "uint4:group32", INT8_GROUPS)
    found = native(builder, value, {"x": x}, isa)
    assert np.isnan(found).all(axis=1).tolist() == np.isnan(found).any(axis=1).tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("weights", "inputs"),
    [
        ("uint4:group32", UINT8_TOKEN),
        ("int3:group32", UINT8_TOKEN),
        ("int4:group32", INT8_GROUPS),
        ("int8:channel", UINT7_TENSOR),
    ],
    ids=str,
)
def test_a_graph_of_version_1_stays_on_float_kernels(weights, inputs):
    x = noise("x", 5, 64)
    builder, value = layer(x, noise("w", 20, 64), weights, inputs)
    graph = replace(builder.graph({"y": value}), keeps_first_kernels=True)
    assert any(step.kind.startswith("float linear") for step in Engine(graph).plan().lowered.steps)
