"""Formats against independent truth: PyTorch, the standards' tables, and dmx-compressor's known results."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import octavo

ROWS = arrays(np.float32, (3, 9), elements=st.floats(-1024, 1024, width=32, allow_subnormal=False))


@pytest.mark.parametrize("name", ["int8:channel", "uint8:token", "int4:channel:asymmetric"])
@given(ROWS)
def test_a_fitted_integer_cast_stays_within_a_step_and_matches_pytorch(name, rows):
    format = octavo.Format.parse(name)
    scale, zero_point = format.choose_scaling(rows)
    found = format.cast(rows)
    assert (np.abs(found - rows) <= scale).all()
    zero_point = torch.tensor(0 * scale if zero_point is None else zero_point)[:, 0].int()
    limits = format.grid.lowest, format.grid.highest
    expected = torch.fake_quantize_per_channel_affine(
        torch.tensor(rows), torch.tensor(scale[:, 0]), zero_point, 0, *limits
    )
    np.testing.assert_array_equal(found, expected)


@given(ROWS)
def test_a_given_scale_and_zero_point_match_pytorch(rows):
    expected = torch.fake_quantize_per_tensor_affine(torch.tensor(rows), 3.7, 5, -128, 127)
    np.testing.assert_array_equal(octavo.cast(torch.tensor(rows), "int8", scale=3.7, zero_point=5), expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("float16", torch.float16),
        ("bfloat16", torch.bfloat16),
        ("float8_e4m3", torch.float8_e4m3fn),
        ("float8_e5m2", torch.float8_e5m2),
    ],
)
def test_standard_floats_match_pytorch(name, dtype):
    values = torch.tensor(np.arange(0, 2**32, 2**15 - 1, dtype=np.uint32).view(np.float32))
    values = torch.cat([values, values.bfloat16().float()])  # with ties
    limit = torch.finfo(dtype).max if dtype.itemsize == 1 else np.inf
    np.testing.assert_array_equal(octavo.cast(values, name), values.clamp(-limit, limit).to(dtype).float())


def test_mxfp4_follows_the_standard():
    """The block's scale is 2^(floor(log2 28) - 2), and its elements are 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    block = np.array([28, -1, 1.01, 3, 5, 7, 10, 14, -20, *[0] * 23, 0.1])
    assert octavo.cast(block, "mxfp4").tolist() == [24, 0, 2, 4, 4, 8, 8, 16, -16, *[0] * 23, 0.09375]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("INT8", [0.5, 0.50000006, 1.5, -128, 300], [0, 0, 2, -127, 127]),
        ("XP[8,+4](C_N)", [0.09375, -9, 9], [0.125, -8, 7.9375]),
        ("XP[2,0](__U)", [0.1, -0.9, 300], [1, 0, 300]),
        ("AFLOAT8", [1e6, 470, np.nan], [480, 480, 480]),
        ("float8_e4m3", [1e6, 470], [448, 448]),
        ("BFLOAT8", [1e6], [114688]),
        ("float8_e5m2", [1e6], [57344]),
        ("FLOAT16", [1e6, 6.1e-5], [131008, 0]),
        ("FP[1|4|0,7](_N)", [1.5, 3, 6], [2, 2, 8]),
        ("FP[0|4|4,7](FN)", [-1.5], [1.5]),
        ("BFP16_16", [1.999], [1.984375]),
        ("BFP[4|8]{4}(SU)", [1, 0, -0.5], [1.25, 0.25, -0.25]),
        ("BFP[4|8]{4}(_N)", [-1.9, -1.8, 1.9], [-2, -1.75, 1.75]),
        ("SBFP12_16", [0.109, -0.05], [0, 0]),
        ("MXFP8[E4M3]{32}", [1.99], [1.875]),
        ("mxfp8_e4m3", [1.99], [1.75]),
        ("MXFP4[E2M1]{32}", [255.99998], [256]),
        # dmx itself gets these wrong.
        ("FP[1|8|23,127](FN)", [1.1, -3], [1.1, -3]),
        ("BFP[25|8]{16}(SN)", [1.1, -0.75], [1.1, -0.75]),
    ],
)
def test_known_results(name, values, expected):
    np.testing.assert_array_equal(octavo.cast(values, name), np.float32(expected))


@pytest.mark.skipif("DMX_VECTORS" not in os.environ, reason="DMX_VECTORS names a file of dmx-compressor's own results")
def test_every_result_of_dmx_compressor():
    vectors = json.loads(Path(os.environ["DMX_VECTORS"]).read_text())
    assert vectors["cases"]
    for case in vectors["cases"]:
        options = {"scale": case.get("scale", 1), "zero_point": case.get("zero_point", 0), "axis": case["block_dim"]}
        found = octavo.cast(vectors["inputs"][case["input"]], case["format"], **options)
        np.testing.assert_array_equal(found, np.float32(case["output"]), case["format"])


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("mxfp4", 4.25),
        ("BFP16_64", 8.125),
        ("SBFP12_16", 4.5),
        ("int4:group32:bfloat16", 4.5),
        ("uint4:group64", 4.5625),
    ],
)
def test_bits_per_value(name, bits):
    assert octavo.Format.parse(name).bits_per_value() == bits


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("SAMEfoo", "Did you mean 'SAME'"),
        ("mxpf4", "Did you mean 'mxfp4'"),
        ("fp16", "Did you mean 'float16'"),
        ("BFP16_65", "Did you mean 'BFP16_6"),
        ("int8:chanel", "Did you mean 'channel'"),
        ("int99", "from 2 to 24"),
        ("int8:token:static", "Did you mean 'int8:tensor:static'"),
        ("int8:asymmetric", "what shares a scale"),
        ("int8:token:tensor", "goes against"),
        ("float8_e4m3:token:asymmetric", "only integers"),
        ("BFP16_64:token", "takes no such options"),
        ("XP[8,0](CXN)", r"malformed. Did you mean .*XP\[8,0\]"),
        ("BFP[8|8]{64,-1}(SN)", "malformed"),
        ("FP[1|4|3,7](_U)", "not by U"),
        ("FP[1|8|3,7](_N)", "bias must be 127"),
        ("MXFP8[E2M1]{32}", "must be 4"),
        ("SBFP<XP[4,1](CSN)><FP[0|4|4,7](FN)>{16}", "whole numbers"),
        (8, "is a name"),
    ],
)
def test_a_malformed_format_is_explained(name, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.cast([1.0], name)


@pytest.mark.parametrize(
    ("array", "name", "options", "message"),
    [
        (["a"], "int8", {}, "real numbers"),
        ([1j], "int8", {}, "real numbers"),
        ([1.0], "int8", {"axis": 1}, "axis 1"),
        ([1.0], "int8", {"scale": 0}, "positive"),
        ([1.0], "int8", {"scale": [1, 2]}, "does not broadcast"),
        ([1.0], "mxfp4", {"scale": 2}, "finds its own scales"),
        ([1.0], "float16", {"zero_point": 1}, "only integers"),
    ],
)
def test_bad_arguments_are_named(array, name, options, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.cast(array, name, **options)


@pytest.mark.parametrize("shape", [(), (0,), (0, 40), (3, 0)])
@pytest.mark.parametrize("name", ["FLOAT16", "mxfp4", "int8:tensor"])
def test_numbers_and_empty_arrays_keep_their_shape(name, shape):
    found = octavo.cast(np.ones(shape), name)
    assert (found.shape, found.dtype) == (shape, np.float32) and (found == 1).all()
