"""Convolutions, pools and recurrent layers through ONNX, PT2E and the compiler graph."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from checks import assert_close, decibels, plan_of
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from layers.nets import Call, MobileNet, ResNet, images
from onnxruntime import quantization
from torch import nn
from torchao.quantization.pt2e import quantize_pt2e

import octavo

pytestmark = pytest.mark.filterwarnings("ignore")
X, PLACES = images(3), torch.tensor([[2, 0, 1], [1, 2, 0]])


def first_of(layer):
    return Call(lambda x: torch.cat([own.flatten() for own in torch.utils._pytree.tree_leaves(layer(x))]), layer)


torch.manual_seed(0)
MODULES = {
    "strided": (nn.Conv2d(4, 6, (2, 3), (2, 1), (0, 2), (1, 2), groups=2), (2, 4, 9, 8)),
    "uneven": (nn.Sequential(nn.Conv1d(4, 6, 4, padding="same"), nn.Hardswish(), nn.AvgPool1d(3, 2, 1)), (2, 4, 9)),
    "deep": (
        nn.Sequential(nn.Conv3d(2, 3, 2), nn.MaxPool3d(2, ceil_mode=True), nn.AdaptiveAvgPool3d(1)),
        (2, 2, 6, 6, 5),
    ),
    "pools": (
        nn.Sequential(nn.MaxPool2d(2, 2, 1, 3, ceil_mode=False), nn.AvgPool2d(3, 2, 1, True, False)),
        (2, 3, 13, 12),
    ),
    "transposed": (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 5, 6)),
    "lstm": (first_of(nn.LSTM(4, 6, 2, bidirectional=True, batch_first=True)), (2, 5, 4)),
    "gru": (first_of(nn.GRU(4, 6, bidirectional=True)), (5, 2, 4)),
    "rnn": (first_of(nn.RNN(4, 6, nonlinearity="relu", bias=False)), (5, 2, 4)),
    "resized": (
        nn.Sequential(nn.Upsample(scale_factor=2), nn.Upsample(9, mode="bilinear"), nn.PixelShuffle(2)),
        (2, 4, 3, 5),
    ),
    "normed": (
        nn.Sequential(nn.GroupNorm(2, 4), nn.ELU(), nn.InstanceNorm2d(4), nn.PReLU(4), nn.Hardsigmoid()),
        (2, 4, 3, 5),
    ),
    "einsum": (Call(lambda x: nn.functional.softplus(torch.einsum("bij,bkj->bki", x, x[:, :2]))), (2, 4, 3)),
    "scatter": (Call(lambda x: x.scatter(1, PLACES, x * 2).scatter_add(1, PLACES, x)), (2, 3)),
    "sort": (Call(lambda x: x.sort(descending=True)[0] + x.topk(5, largest=False)[0]), (3, 5)),
}


@pytest.mark.parametrize("name", MODULES)
def test_in_float_each_way_gives_what_pytorch_does(tmp_path, name):
    module, x = MODULES[name][0].eval(), torch.randn(MODULES[name][1])
    expected, model = module(x), octavo.compile(module, (x,), recipe="float", dynamic_shapes=({},))
    assert_close(octavo.compiler_graph(model)(x).detach(), expected)
    assert model.export(tmp_path / "ours.onnx", "onnx", quiet=True).sqnr > 100
    onnx.checker.check_model(tmp_path / "ours.onnx", full_check=True)
    torch.onnx.export(module, (x,), tmp_path / "theirs.onnx", dynamo=False)
    for file in ("ours.onnx", "theirs.onnx"):
        assert_close(*octavo.compile(tmp_path / file, recipe="float").run((x,)).values(), expected)


def integer_convolutions(model):
    return sum(step.kind.startswith("int8") and " conv " in step.kind for step in plan_of(model).steps)


@pytest.mark.parametrize("net", [ResNet, MobileNet])
def test_a_calibrated_net_has_integer_convolutions_there_and_back(tmp_path, net):
    model = octavo.compile(net().eval(), (X,), calibration=[images(16, seed=1)])
    count, report = integer_convolutions(model), model.export(tmp_path / "m.onnx", "onnx", quiet=True, data=[X])
    assert f"{count} QLinearConv" in str(report) and report.sqnr > 30
    again = octavo.compile(tmp_path / "m.onnx")
    assert integer_convolutions(again) == count and decibels(again.run((X,))["output"], model.run((X,))["output"]) > 30
    assert decibels(octavo.compiler_graph(model)(X).numpy(), model.run((X,))["output"]) > 38


def test_without_calibration_the_report_says_that_convolutions_are_float(tmp_path):
    report = octavo.compile(ResNet().eval(), (X,)).export(tmp_path / "m.onnx", "onnx", quiet=True)
    assert report.changes[0].name == "drop_dynamic_image_casts" and "for 1 of its 7" in str(report) and report.sqnr > 30


@pytest.mark.parametrize("form", [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator])
def test_onnx_runtimes_own_static_convolutions(tmp_path, form):
    module = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3, 2)).eval()
    torch.onnx.export(module, (X,), tmp_path / "float.onnx", dynamo=False, input_names=["x"])

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": X.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "static.onnx", Reader(), form, **options)
    model = octavo.compile(tmp_path / "static.onnx")
    (expected,) = onnxruntime.InferenceSession(tmp_path / "static.onnx").run(None, {"x": X.numpy()})
    assert integer_convolutions(model) == 2 and decibels(*model.run((X,)).values(), expected) > 50
    report = octavo.compare(module, model, [X])
    assert [25 < layer.own_sqnr < 60 for layer in report.layers if layer.op == "conv"] == [True, True]


def test_a_pt2e_net_keeps_its_casts_on_integer_kernels():
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    prepared = quantize_pt2e.prepare_pt2e(torch.export.export(ResNet().eval(), (X,)).module(), quantizer)
    prepared(X)
    converted = quantize_pt2e.convert_pt2e(prepared)
    model, expected = octavo.compile(torch.export.export(converted, (X,))), converted(X).detach().numpy()
    assert integer_convolutions(model) == 6
    assert np.abs(model.run((X,))["output"] - expected).max() <= 1.01 * np.ptp(expected) / 250


@pytest.mark.parametrize(
    ("shapes", "given"),
    [
        ([["steps", "batch", 4]] * 2, [(5, 2, 4)] * 2),
        ([["a", 4], ["b", 4]], [(3, 4)] * 2),
        ([[None, 4], [None, 4]], [(3, 4), (5, 4)]),
    ],
)
def test_an_onnx_files_sizes_are_joined_only_where_they_must_be(tmp_path, shapes, given):
    helper, floats = onnx.helper, onnx.TensorProto.FLOAT
    node = (
        helper.make_node("Add", ["x", "y"], ["z"])
        if given[0] == given[1]
        else helper.make_node("Concat", ["x", "y"], ["z"], axis=0)
    )
    inputs = [helper.make_tensor_value_info(name, floats, shape) for name, shape in zip("xy", shapes, strict=True)]
    onnx.save(
        helper.make_model(helper.make_graph([node], "g", inputs, [helper.make_tensor_value_info("z", floats, None)])),
        tmp_path / "m.onnx",
    )
    x, y = (np.ones(shape, np.float32) for shape in given)
    assert_close(
        octavo.compile(tmp_path / "m.onnx").run((x, y))["z"], x + y if x.shape == y.shape else np.concatenate([x, y])
    )
