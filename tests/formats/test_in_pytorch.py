"""The formats in PyTorch's operators against their NumPy meanings, and the newer formats against torchao."""

import numpy as np
import pytest
import torch
from checks import decibels
from format_names import ALL, ROWS, each, quickly
from hypothesis import given

import octavo
from octavo.interop.pytorch.fx.rounding import round_trip


@each(ALL)
@quickly
@given(ROWS)
def test_pytorch_rounds_as_numpy_does(format, rows):
    np.testing.assert_array_equal(round_trip(format, torch.tensor(rows)), format.round_trip(rows))


@each(ALL)
def test_rounding_reads_no_value_so_it_runs_on_any_device(format):
    assert round_trip(format, torch.empty(3, 5, 40, device="meta")).shape == (3, 5, 40)


@each(["uint8:sample", "float8_e4m3:block2x8", "nvfp4", "int8:channel:static", "mxfp4", "SBFP12_16", "nf4"])
def test_both_agree_on_a_batch_with_zeros_and_an_infinity(format):
    x = np.random.default_rng(0).normal(size=(3, 5, 40)).astype(np.float32)
    x[0] = 0
    for spoiled in (x, np.where(x == x[1, 2, 3], np.inf, x)):
        np.testing.assert_array_equal(round_trip(format, torch.tensor(spoiled)), format.round_trip(spoiled))


@pytest.fixture(params=[1e-3, 1.0, 3e4])
def weight(request):
    random = torch.Generator().manual_seed(0)
    return torch.randn(256, 384, generator=random) * torch.randn(256, 1, generator=random).exp() * request.param


def test_nvfp4_is_torchao_s_with_its_second_scale(weight):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    theirs = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=per_tensor_amax_to_scale(weight.abs().max()))
    np.testing.assert_allclose(octavo.cast(weight, "nvfp4"), theirs.dequantize(torch.float32), rtol=3e-7)


def test_nf4_has_torchao_s_codes_and_its_scales_before_they_are_rounded(weight):
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    theirs, ours = to_nf4(weight), octavo.cast(weight, "nf4")
    codes = torch.stack([theirs.quantized_data >> 4, theirs.quantized_data & 15], -1).reshape(-1, 64).long()
    absmax = weight.reshape(-1, 64).abs().amax(1, keepdim=True)
    np.testing.assert_array_equal(ours, (theirs.nf4[codes] * absmax).reshape(weight.shape))
    assert decibels(ours, theirs.get_original_weight()) > 35


def test_fp8_in_tiles_is_torchao_s(weight):
    from torchao.quantization import Float8Tensor, PerBlock

    theirs = Float8Tensor.from_hp(weight, granularity=PerBlock([128, 128])).dequantize()
    np.testing.assert_array_equal(octavo.cast(weight, "float8_e4m3:block128x128"), theirs)


@pytest.mark.parametrize(
    ("name", "bits"), [("nvfp4", 4.5), ("nf4", 4.5), ("float8_e4m3:block128x128", 8 + 32 / 128**2)]
)
def test_a_weight_is_stored_at_its_true_width_and_read_back(name, bits, tmp_path):
    layer, x = torch.nn.Linear(1024, 200, bias=False), torch.randn(3, 1024)
    octavo.compile(layer, (x,), recipe=octavo.Recipe("float", [octavo.Rule(weight=name)])).save(tmp_path / "m.octavo")
    model = octavo.load(tmp_path / "m.octavo")
    assert octavo.Format.parse(name).bits_per_value() == bits
    assert sum(part.nbytes for part in model.graph.stored.values()) * 8 / layer.weight.numel() == pytest.approx(
        bits, 1e-3
    )
    assert decibels(model.run(x)["output"], x.numpy() @ octavo.cast(layer.weight, name).T) > 100
