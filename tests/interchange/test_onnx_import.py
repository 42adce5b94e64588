"""Files from PyTorch's two exporters and ONNX Runtime's quantizers, against that runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
import torch
from checks import assert_close, decibels, kinds, padded_tokens, plan_of
from graphs import noise
from onnx_files import exported
from onnxruntime import quantization

import octavo

pytestmark = pytest.mark.filterwarnings("ignore")
INPUTS = padded_tokens([19, 4, 11])
REAL = INPUTS["attention_mask"] == 1


def in_runtime(path, inputs=INPUTS):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, inputs)[0]


def assert_recognised(model):
    assert [kinds(model).count(kind) for kind in ("attention", "gelu", "norm")] == [2, 2, 5]
    assert all(step.native for step in plan_of(model).steps)


@pytest.mark.parametrize(
    "options",
    [
        {"opset": 14},
        {"family": "Roberta"},
        {"family": "DistilBert", "attention": "sdpa"},
        {"attention": "sdpa", "opset": 20, "dynamo": True},
    ],
    ids=str,
)
def test_a_float_encoder_reaches_the_fast_path(tmp_path, options):
    path = exported(tmp_path, **options)
    model = octavo.compile(path, recipe="float")
    assert_close(model.run(INPUTS)["hidden"][REAL], in_runtime(path)[REAL])
    assert_recognised(model)
    assert plan_of(model).packing.skips_padding
    assert any("48 | 48 | 48" in step.kind for step in plan_of(model).steps)
    assert any("layer.1" in node.origin.module for node in model.graph.nodes_of("linear"))


@pytest.fixture(scope="module")
def float_file(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("onnx"), opset=14)


def integer_layers(model):
    return sum(step.kind.count("|") + 1 for step in plan_of(model).steps if step.kind.startswith("int8 linear"))


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantized_encoder_keeps_its_batch_wide_scales(float_file, tmp_path, per_channel):
    quantization.quantize_dynamic(float_file, tmp_path / "q.onnx", per_channel=per_channel, reduce_range=True)
    model = octavo.compile(tmp_path / "q.onnx", tokenizer=tiny.tokenizer(), task="embedding")
    assert decibels(model.run(INPUTS)["hidden"], in_runtime(tmp_path / "q.onnx")) > 40
    assert_recognised(model)
    assert integer_layers(model) == 12
    np.testing.assert_array_equal(model.predict(tiny.TEXTS)[3], model.predict(tiny.TEXTS[3:4])[0])


def quantized_statically(source, path, batches, **options):
    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    quantization.quantize_static(source, path, Reader(), reduce_range=True, **options)
    return path


@pytest.mark.parametrize("operators", [["MatMul"], None])
def test_a_qdq_encoder_is_no_further_from_float_than_in_its_own_runtime(float_file, tmp_path, operators):
    batches = (padded_tokens([30, 30], seed=seed) for seed in range(6))
    path = quantized_statically(
        float_file, tmp_path / "q.onnx", batches, op_types_to_quantize=operators, per_channel=True
    )
    model, exact = octavo.compile(path), in_runtime(float_file)[REAL]
    assert decibels(model.run(INPUTS)["hidden"][REAL], exact) > decibels(in_runtime(path)[REAL], exact) - 1
    assert_recognised(model)
    assert integer_layers(model) == 12


@pytest.mark.parametrize("activation_type", [quantization.QuantType.QInt8, quantization.QuantType.QUInt8])
@pytest.mark.parametrize("shape", [(40, 24), (4, 10, 24)])
def test_a_qdq_stack_is_within_one_step(tmp_path, activation_type, shape):
    torch.manual_seed(0)
    layers, x = (
        torch.nn.Sequential(torch.nn.Linear(24, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8)),
        noise("x", *shape),
    )
    torch.onnx.export(
        layers, (torch.from_numpy(x),), tmp_path / "f.onnx", input_names=["x"], output_names=["y"], dynamo=False
    )
    path = quantized_statically(
        tmp_path / "f.onnx", tmp_path / "q.onnx", iter([{"x": x}]), activation_type=activation_type
    )
    model = octavo.compile(path)
    assert_close(model.run({"x": x})["y"], in_runtime(path, {"x": x}), 1.01 / 127)
    assert integer_layers(model) == 2


def parsed(folder, body, opset=18):
    onnx.save(
        onnx.parser.parse_model(
            f'<ir_version: 9, opset_import: ["": {opset}]> g (float[N, 6] x) => (float[A, B] y) {{ {body} }}'
        ),
        folder / "m.onnx",
    )
    return folder / "m.onnx"


def constant(name, *numbers):
    return f"{name} = Constant<value_ints = {list(numbers)}>() "


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        (constant("a", -4, 1) + constant("b", 99, -1) + constant("c", 1, 0) + "y = Slice(x, a, b, c)", 18),
        (constant("a", 0, 2, -1) + "r = Reshape(x, a) s = Softmax(r) y = Flatten(s)", 12),
        ("a, b = Split<axis = 1, num_outputs = 2>(x) y = Gemm<transA = 1, alpha = 0.5>(a, b)", 18),
        (constant("a", 1, 2, 0, 1) + "p = Pad(x, a) y = Trilu<upper = 0>(p)", 18),
        ("m = ReduceMean<axes = [0]>(x) l = ReduceL2<axes = [1]>(x) r = Round(x) y = Sum(m, l, r)", 13),
        ("s = Shape(x) f = Cast<to = 1>(s) n = ReduceSum(f) y = Div(x, n)", 18),
        (constant("a", 2, 1) + "t = Tile(x, a) i = ArgMax<axis = 1>(t) y = GatherElements<axis = 1>(t, i)", 18),
    ],
)
def test_operators(tmp_path, body, opset):
    path, x = parsed(tmp_path, body, opset), {"x": noise("x", 5, 6)}
    assert_close(octavo.compile(path, recipe="float").run(x)["y"], in_runtime(path, x))


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Det(x)", 18, "does not support the operator Det"),
        ("y = Relu(x)", 5, "opset 5"),
        ("y = Add(x, z)", 18, "reads 'z'"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, body, opset, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.compile(parsed(tmp_path, body, opset))


def test_a_damaged_file_is_an_error(float_file, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(float_file.read_bytes()[:5000])
    for name in ("cut.onnx", "missing.onnx"):
        with pytest.raises(octavo.OctavoError, match=name):
            octavo.compile(tmp_path / name)
