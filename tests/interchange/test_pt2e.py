import numpy as np
import onnxruntime
import pytest
import tiny
import torch
from checks import assert_close, decibels, padded_tokens, plan_of, run_torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from graphs import codes, noise
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import octavo

pytestmark = pytest.mark.filterwarnings("ignore")
QD, AO, I8 = torch.ops.quantized_decomposed, torch.ops.torchao, torch.int8


def has_integer_kernel(model):
    return any(step.kind.startswith(("int8 linear", "int4 linear", "sparse")) for step in plan_of(model).steps) and all(
        step.native for step in plan_of(model).steps
    )


@pytest.mark.parametrize(
    "config", [{}, {"is_per_channel": True}, {"is_per_channel": True, "is_dynamic": True}], ids=str
)
@pytest.mark.parametrize("folded", [True, False])
def test_the_xnnpack_quantizers_layer_is_within_one_step_here_and_in_onnx_runtime(tmp_path, config, folded):
    torch.manual_seed(0)
    x, quantizer = (
        torch.randn(6, 5),
        xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(**config)),
    )
    prepared = prepare_pt2e(torch.export.export(torch.nn.Sequential(torch.nn.Linear(5, 10)), (x,)).module(), quantizer)
    prepared(x)
    converted = convert_pt2e(prepared, fold_quantize=folded)
    torch.export.save(torch.export.export(converted, (x,)), tmp_path / "m.pt2")
    model, expected = octavo.compile(tmp_path / "m.pt2"), converted(x)
    assert_close(model.run((x,))["output"], expected, 1.01 / 255)
    assert has_integer_kernel(model) and str(model.recipe) == "source"
    model.export(tmp_path / "m.onnx", to="onnx", quiet=True)
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {model.inputs[0]: x.numpy()})
    assert_close(found, expected, 1.01 / 255)


def by_token(x):
    scale, zero_point = QD.choose_qparams_per_token_asymmetric(x, I8)
    numbers = scale, zero_point, -128, 127, I8
    return QD.dequantize_per_token(QD.quantize_per_token(x, *numbers), *numbers, torch.float32)


def symmetric_by_token(x):
    numbers = *QD.choose_qparams_per_token(x, I8), -128, 127, I8
    return QD.dequantize_per_token(QD.quantize_per_token(x, *numbers), *numbers, torch.float32)


def affine(x):
    block = [1, 1, 64]
    numbers = AO.choose_qparams_affine(x, "ASYMMETRIC", block, I8, -128, 127, 1e-7, torch.float32, torch.int32)
    return AO.dequantize_affine(AO.quantize_affine(x, block, *numbers, I8, -128, 127), block, *numbers, I8, -128, 127)


def narrow(x):
    numbers = 0.03, 3, -31, 31, I8
    return QD.dequantize_per_tensor(QD.quantize_per_tensor(x, *numbers), *numbers)


WEIGHTS = {
    "channel": lambda m: QD.dequantize_per_channel(m.codes, m.scales[:, 0], None, 0, -127, 127, I8),
    "group": lambda m: QD.dequantize_per_channel_group(m.codes // 16, m.scales, m.zeros, -8, 7, I8, 32, torch.float32),
    "affine": lambda m: AO.dequantize_affine(m.codes // 16, [1, 32], m.scales, m.zeros, I8, -8, 7),
}


@pytest.mark.parametrize(
    ("activation", "weight"),
    [(by_token, "group"), (symmetric_by_token, "channel"), (affine, "affine"), (narrow, "channel")],
)
def test_each_operator_keeps_its_numbers(tmp_path, activation, weight):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.from_numpy(codes("w", 16, 64)))
            self.register_buffer("scales", torch.from_numpy(0.01 + np.abs(noise("s", 16, 2)) / 100))
            self.register_buffer("zeros", torch.zeros(16, 2, dtype=torch.int64))

        def forward(self, x):
            return torch.nn.functional.linear(activation(x), WEIGHTS[weight](self))

    x = torch.from_numpy(noise("x", 3, 7, 64))
    model = octavo.compile(torch.export.export(Layer(), (x,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},)))
    assert decibels(model.run((x[:, :1],))["output"], Layer()(x[:, :1])) > 50 and has_integer_kernel(model)
    assert model.export(tmp_path / "m.onnx", to="onnx", quiet=True).sqnr > 38


SCALES, ZEROS = torch.tensor([[0.02, 0.2], [0.5, 0.05]]), torch.zeros(2, 2, dtype=torch.int64)


def in_blocks(block, scales, zeros):
    return lambda x: AO.dequantize_affine(AO.quantize_affine(x, block, scales, zeros, I8), block, scales, zeros, I8)


def in_groups(x):
    numbers = SCALES, ZEROS, -128, 127, I8, 2
    return QD.dequantize_per_channel_group(QD.quantize_per_channel_group(x[:2], *numbers), *numbers, torch.float32)


def shifted(x):
    return QD.dequantize_per_tensor(QD.quantize_per_tensor(x, 0.02, 10, -128, 127, I8), 0.02, 0, -128, 127, I8)


def shifted_by_token(x):
    scale, zero_point = QD.choose_qparams_per_token_asymmetric(x, I8)
    rounded = QD.quantize_per_token(x, scale, zero_point, -128, 127, I8)
    return QD.dequantize_per_token(rounded, scale, ZEROS.reshape(4, 1), -128, 127, I8, torch.float32)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("block", [[4, 1], [1, 4]])
def test_stored_scales_by_channel_follow_their_axis(block):
    module, x = Function(in_blocks(block, SCALES.ravel(), ZEROS.ravel())), torch.from_numpy(noise("x", 4, 4))
    assert_close(octavo.compile(torch.export.export(module, (x,))).run((x,))["output"], module(x))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (in_blocks([2, 2], SCALES, ZEROS), "neither by tensor nor by channel"),
        (in_groups, "neither by tensor nor by channel"),
        (shifted, "another zero point"),
        (shifted_by_token, "another zero point"),
    ],
)
def test_what_is_no_cast_of_ours_is_refused(function, cause):
    with pytest.raises(octavo.OctavoError, match=cause):
        octavo.compile(torch.export.export(Function(function), (torch.from_numpy(noise("x", 4, 4)),)))


def test_a_float_program_takes_any_size_and_a_tokenizer():
    built, sizes = tiny.model("ForSequenceClassification"), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    example = {name: torch.from_numpy(array) for name, array in padded_tokens([7, 5]).items()}
    program = torch.export.export(built, (), example, dynamic_shapes=dict.fromkeys(example, sizes))
    model = octavo.compile(program, recipe="float", tokenizer=tiny.tokenizer(), task="text-classification")
    assert_close(model.run(padded_tokens([9]))["logits"], run_torch(built, padded_tokens([9])).logits)
    assert model.predict(["cat"])[0]["label"].startswith("LABEL")
