"""What every format must do, whatever its arithmetic."""

import numpy as np
import pytest
from format_names import ALL, BY_POWERS_OF_TWO, FITTED, GRIDS, ROWS, each, quickly
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.formats import Codes, Grid, NvFloat4, Scaled
from octavo.formats.dmx_names import ALIASES
from octavo.graph.builder import Builder
from octavo.graph.casts import apply_cast
from octavo.quantization.encoding import encode


@each([*ALL, *ALIASES])
def test_a_format_prints_as_it_parses(format):
    assert octavo.Format.parse(str(format)) == format and eval(repr(format)) == format


@each([*GRIDS, *BY_POWERS_OF_TWO, *FITTED])
@quickly
@given(ROWS)
def test_a_second_cast_changes_nothing(format, rows):
    once, is_fitted = format.cast(rows), isinstance(format, Scaled)
    again = format.round_trip(once, format.choose_scaling(rows)) if is_fitted else format.cast(once)
    np.testing.assert_array_equal(again, once)
    # A scale that is fitted afresh may move by its last bit, or with a zero point, by a code.
    if is_fitted and format.symmetric:
        np.testing.assert_allclose(format.cast(once), once, rtol=4e-7, atol=0)


@each([name for name in ALL if not octavo.Format.parse(name).grid.is_stochastic])
@quickly
@given(ROWS)
def test_values_that_share_a_scale_keep_their_order(format, rows):
    rows = np.sort(rows[:, : format.block], axis=1)
    found = format.cast(rows)
    assert (found[:, 1:] >= found[:, :-1]).all()


@each(ALL)
@quickly
@given(ROWS)
def test_results_are_on_the_grid_and_survive_being_stored_at_its_width(format, rows):
    if format.is_static:
        format = octavo.Format.parse(str(format).replace(":static", ""))
    builder = Builder()
    name, cast = encode(builder, "w", rows, format)
    np.testing.assert_array_equal(apply_cast(builder.stored[name], cast, builder.stored), format.cast(rows))
    if str(format) not in ("XP[4,0](__N)", "FP[1|4|3,12](FN)"):  # these reach values that their bits cannot hold
        assert builder.codes[name].nbytes == 2 * -(-37 * format.grid.bits // 8)


@each(ALL)
def test_zeros_stay_zero(format):
    assert not format.cast(np.zeros((2, 40))).any()
    among_others = format.cast(np.tile([0, 3.3, -0.7, 0], (2, 10)))
    assert "SU)" in str(format) or not among_others[:, ::4].any()


@each(ALL)
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_infinity_and_nan_saturate_or_show_and_stay_under_their_own_scale(format, bad):
    rows = np.ones((2, 64), np.float32)
    clean, rows[0, 1] = format.cast(rows), bad
    found = format.cast(rows)
    if isinstance(format, Grid):
        small_dmx_float = getattr(format, "exponent", 8) < 8
        saturates = small_dmx_float or getattr(format, "saturates", format.is_uniform and getattr(format, "clamps", 1))
        limit = format.lowest if bad < 0 else format.highest
        expected = limit if small_dmx_float or (saturates and not np.isnan(bad)) else bad
        np.testing.assert_array_equal(found[0, 1], np.float32(expected))
    spoiled = np.zeros(rows.shape, bool)
    if isinstance(format, Grid) or format.block == 1:
        spoiled[: 1 + format.is_static, 1] = True
    elif isinstance(format, NvFloat4):  # its second scale is the whole tensor's
        spoiled[:] = True
    else:
        spoiled[: max(1 + format.whole_tensor, format.tile_rows), : format.block] = True
    assert isinstance(format, Grid) or np.isnan(found[spoiled]).all()
    np.testing.assert_array_equal(found[~spoiled], clean[~spoiled])


@each([*BY_POWERS_OF_TWO, *FITTED])
def test_blocks_run_along_the_axis(format):
    values = np.random.default_rng(0).standard_normal((3, 70, 2))
    np.testing.assert_array_equal(format.cast(values, axis=1), format.cast(values.swapaxes(1, 2)).swapaxes(1, 2))


@pytest.mark.parametrize("name", ["XP[8,0](CSS)", "FP[1|4|1,7](_S)", "BFP[3|8]{16}(SS)"])
def test_stochastic_rounding_is_unbiased_and_seeded(name):
    values = np.full(40_000, 1.2)
    found = octavo.cast(values, name)
    assert len(np.unique(found)) == 2 and abs(found.mean() - 1.2) < 0.01
    assert (found == octavo.cast(values, name)).all() and (found != octavo.cast(values, name, seed=1)).any()


@given(st.integers(1, 32), st.integers(1, 40), st.integers(0, 99))
def test_codes_are_packed_little_endian(bits, length, seed):
    values = np.random.default_rng(seed).integers(0, 2**bits, (3, length), np.uint32)
    codes = Codes.pack(values, bits)
    assert int.from_bytes(codes.data[1].tobytes(), "little") == sum(int(v) << bits * i for i, v in enumerate(values[1]))
    np.testing.assert_array_equal(codes.unpack(), values)
