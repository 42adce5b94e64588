"""Sizes that follow from a dynamic one: multiples, as a U-Net needs, and lengths scaled by a float."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from checks import assert_close
from layers.nets import Call
from torch import nn
from torch.export import Dim

import octavo

pytestmark = pytest.mark.filterwarnings("ignore")


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up, self.mix = nn.Conv2d(2, 2, 3, 2, 1), nn.ConvTranspose2d(2, 2, 2, 2), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        half = F.max_pool2d(x, 2)
        return self.mix(torch.cat([x, F.interpolate(half + self.up(self.down(half)), scale_factor=2)], 1))


def every_form(model, folder):
    """Functions that run the model as saved, as a compiler graph and in ONNX Runtime."""
    model.save(folder / "model.octavo")
    model.export(folder / "model.onnx", "onnx", quiet=True)
    loaded, session = octavo.load(folder / "model.octavo"), onnxruntime.InferenceSession(folder / "model.onnx")
    return [
        lambda x: loaded.run((x,))["output"],
        octavo.compiler_graph(model),
        lambda x: session.run(None, {model.inputs[0]: x.numpy()})[0],
    ]


@pytest.mark.parametrize("axes", [{2: 4 * Dim("h"), 3: 4 * Dim("w")}, {0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.DYNAMIC}])
def test_a_u_net_takes_every_size_at_which_its_halves_fit(axes, tmp_path):
    net = UNet().eval()
    model = octavo.compile(net, (torch.randn(2, 2, 16, 12),), recipe="float", dynamic_shapes=(axes,))
    for run in every_form(model, tmp_path):
        for x in (torch.randn(2, 2, 4, 4), torch.randn(2, 2, 28, 8)):
            assert_close(run(x), net(x))
    with pytest.raises(octavo.OctavoError, match=r"axis 2 goes in steps of 4\. Make it 20"):
        model.run((torch.randn(2, 2, 18, 8),))


def test_a_derived_size_keeps_its_offset_and_its_limits():
    pool, length = nn.AvgPool1d(3, 2), 2 * Dim("n", min=2, max=9) + 1
    model = octavo.compile(pool, (torch.randn(2, 3, 9),), recipe="float", dynamic_shapes=({2: length},))
    for x in (torch.randn(2, 3, 5), torch.randn(2, 3, 19)):
        assert_close(model.run((x,))["output"], pool(x))
    for wrong, cause in ((3, "at least 2"), (21, "at most 9"), (8, "steps of 2")):
        with pytest.raises(octavo.OctavoError, match=cause):
            model.run((torch.randn(2, 3, wrong),))


def test_a_limit_of_millions_is_not_tried_out():
    median = Call(lambda x: x.quantile(0.5, 0))  # PyTorch takes at most 2**24 rows
    model, x = octavo.compile(median, (torch.randn(3, 2),), recipe="float"), torch.randn(6, 2)
    assert_close(model.run((x,))["output"], median(x))


def test_a_length_scaled_by_a_float_rounds_as_in_pytorch(tmp_path):
    resize = nn.Upsample(scale_factor=0.7, mode="linear")
    model = octavo.compile(resize, (torch.randn(2, 2, 12),), recipe="float", dynamic_shapes=({2: Dim.AUTO},))
    for run in every_form(model, tmp_path):
        for length, scaled in ((10, 7), (90, 62), (100, 70), (13, 9)):
            x = torch.randn(2, 2, length)
            assert resize(x).shape[2] == scaled
            assert_close(run(x), resize(x))
