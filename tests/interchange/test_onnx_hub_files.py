"""Whole models as the hub has them: fused, in 16 or 4 bits, and with inputs that no tokenizer gives."""

import numpy as np
import onnx
import pytest
import tiny
import torch
import transformers
from checks import assert_close, decibels, kinds, padded_tokens, plan_of
from graphs import noise
from onnx_files import exported
from onnx_text import assert_agrees, in_runtime, model_of
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import float16, optimizer

import octavo

pytestmark = pytest.mark.filterwarnings("ignore")
INPUTS = padded_tokens([19, 4, 11])
REAL = INPUTS["attention_mask"] == 1


@pytest.fixture(scope="module")
def float_file(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("onnx"), opset=14)


def fused(source, path):
    optimizer.optimize_model(str(source), "bert", num_heads=3, hidden_size=48, opt_level=0).save_model_to_file(
        str(path)
    )


def fused_and_quantized(source, path):
    fused(source, path)
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(path, path, reduce_range=True, extra_options=options)


def in_16_bits(source, path):
    onnx.save(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def in_4_bits(source, path):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


@pytest.mark.parametrize(
    ("convert", "operator", "step"),
    [
        (fused, "SkipLayerNormalization", "int8 linear"),
        (fused_and_quantized, "MatMulInteger", "int8 linear"),
        (in_16_bits, "Cast", "int8 linear"),
        (in_4_bits, "MatMulNBits", "int4 linear"),
    ],
)
def test_a_converted_encoder_runs_on_integer_kernels(float_file, tmp_path, convert, operator, step):
    convert(float_file, path := tmp_path / "converted.onnx")
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    model = octavo.compile(path)
    assert decibels(model.run(INPUTS)["hidden"][REAL], in_runtime(path, INPUTS)[0][REAL]) > 28
    assert [kinds(model).count(kind) for kind in ("attention", "gelu", "norm")] == [2, 2, 5]
    steps = plan_of(model).steps
    assert sum(found.kind.count("|") + 1 for found in steps if found.kind.startswith(step)) == 12
    assert all(found.native for found in steps)
    assert plan_of(model).packing.skips_padding or convert is fused_and_quantized  # whose scales count the padding


def test_fused_embeddings():
    tables = {name: noise(name, rows, 8) for name, rows in (("words", 90), ("places", 20), ("kinds", 2))}
    body = (
        "i = Cast<to = 6>(input_ids) m = Cast<to = 6>(attention_mask) "
        "y, n, s = com.microsoft.EmbedLayerNormalization(i, m, words, places, kinds, g, b, m)"
    )
    axes = dict.fromkeys(INPUTS, ("batch", "tokens"))
    constants = tables | {"g": noise("g", 8), "b": noise("b", 8)}
    assert assert_agrees(body, INPUTS, constants, axes=axes, outputs="y n s").limits["tokens"].most == 20


def test_a_dynamically_quantized_convolution(tmp_path):
    torch.manual_seed(0)
    layers, x = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.ReLU()), {"x": noise("x", 2, 3, 9, 9)}
    torch.onnx.export(layers, (torch.from_numpy(x["x"]),), path := tmp_path / "m.onnx", input_names=["x"], dynamo=False)
    quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8, reduce_range=True)
    assert_close(next(iter(octavo.compile(path).run(x).values())), in_runtime(path, x)[0], 1e-3)


def test_a_decoder_built_of_the_runtimes_operators_embeds_text(tmp_path):
    body = """
        total = ReduceSum(attention_mask, one) less = Sub(total, one) last = Cast<to = 6>(less)
        shape = Shape<start = 1>(attention_mask) length = Cast<to = 6>(shape)
        x = Gather(words, input_ids) n = SimplifiedLayerNormalization(x, gain) packed = MatMul(n, w)
        mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<
            num_heads = 2, kv_num_heads = 1, do_rotary = 1
        >(packed, , , "past_key_values.0.key", "past_key_values.0.value", last, length, cos, sin)
        y = com.microsoft.SkipSimplifiedLayerNormalization(mixed, x, gain)"""
    cache = {f"past_key_values.0.{part}": np.zeros((3, 1, 0, 16), np.float32) for part in ("key", "value")}
    axes = {"input_ids": ("batch_size", "sequence_length"), "attention_mask": ("batch_size", "total_sequence_length")}
    axes |= dict.fromkeys(cache, ("batch_size", 1, "past_sequence_length", 16))
    angles = noise("angles", tiny.POSITIONS, 8)
    constants = {"words": noise("words", len(tiny.VOCABULARY), 32), "w": noise("w", 32, 64) / 4, "one": [1]}
    constants |= {"gain": noise("gain", 32), "cos": np.cos(angles), "sin": np.sin(angles)}
    source = model_of(body, INPUTS | cache, constants, axes=axes, outputs="y present.0.key present.0.value")
    onnx.save(source, tmp_path / "model.onnx")

    model = octavo.compile(tmp_path / "model.onnx", recipe="float", tokenizer=tiny.tokenizer(), task="embedding")
    assert_close(model.run(INPUTS)["y"][REAL], in_runtime(source, INPUTS | cache)[0][REAL])
    assert list(model.outputs) == ["y"] and plan_of(model).packing.skips_padding


class WithCache(torch.nn.Module):
    """A decoder of one layer, with the inputs and outputs that Optimum gives it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask, position_ids, key, value):
        cache = transformers.DynamicCache()
        cache.update(key, value, 0)
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "past_key_values": cache}
        return self.inner(input_ids, **given)[0], cache.layers[0].keys, cache.layers[0].values


class WithPositions(WithCache):
    def forward(self, input_ids, attention_mask, position_ids):
        return self.inner(input_ids, attention_mask=attention_mask, position_ids=position_ids)[0]


@pytest.mark.parametrize(("family", "wrapper"), [("Llama", WithCache), ("Roberta", WithPositions)])
def test_positions_and_an_empty_cache_are_supplied_for_text(tmp_path, family, wrapper):
    source = tiny.model("Model", family, attn_implementation="eager", num_hidden_layers=1, pad_token_id=0)
    tiny.save(source, tmp_path)
    ids, past = torch.ones(2, 5, dtype=torch.int64), torch.zeros(2, 3, 4, 16)
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in ("input_ids", "attention_mask", "position_ids")}
    example, outputs = (ids, ids.clone(), ids.cumsum(1)), ["last_hidden_state"]
    if wrapper is WithCache:
        axes["attention_mask"] = {0: "batch_size", 1: "past_sequence_length + sequence_length"}
        axes |= {f"past_key_values.0.{part}": {0: "batch_size", 2: "past_sequence_length"} for part in ("key", "value")}
        example = ids, torch.ones(2, 9, dtype=torch.int64), ids.cumsum(1), past, past.clone()
        outputs += ["present.0.key", "present.0.value"]
    names = {"input_names": list(axes), "output_names": outputs, "dynamic_axes": axes}
    torch.onnx.export(wrapper(source).eval(), example, tmp_path / "model.onnx", dynamo=False, **names)

    model = octavo.compile(tmp_path / "model.onnx", recipe="float", task="embedding")
    assert (list(model.graph.inputs), list(model.outputs)) == (list(INPUTS), ["last_hidden_state"])
    with torch.no_grad():
        expected = source(**{name: torch.from_numpy(array) for name, array in INPUTS.items()})[0].numpy()
    assert_close(model.run(INPUTS)["last_hidden_state"][REAL], expected[REAL])
    assert plan_of(model).packing.skips_padding
    assert np.shape(model.predict(tiny.TEXTS[:2])) == (2, 48)
