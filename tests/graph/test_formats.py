import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from octavo.formats import INT8_CHANNEL, UINT8_TOKEN, parse_format

ROWS = arrays(np.float32, (3, 9), elements=st.floats(-1024, 1024, width=32, allow_subnormal=False))


@pytest.mark.parametrize("number_format", [INT8_CHANNEL, UINT8_TOKEN], ids=str)
@given(ROWS)
def test_a_cast_stays_within_a_step_keeps_zero_and_matches_pytorch(number_format, rows):
    rows[:, 0] = 0
    scale, zero_point = number_format.choose_scale(rows)
    found = number_format.round_trip(rows)
    assert (np.abs(found - rows) <= scale).all()
    assert not found[:, 0].any()
    arguments = (
        torch.from_numpy(scale[:, 0]),
        torch.from_numpy(zero_point[:, 0]).int(),
        0,
        number_format.lowest,
        number_format.highest,
    )
    np.testing.assert_array_equal(found, torch.fake_quantize_per_channel_affine(torch.from_numpy(rows), *arguments))
    assert parse_format(str(number_format)) == number_format
