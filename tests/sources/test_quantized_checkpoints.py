"""Quantized checkpoints: files that compressed-tensors wrote, and GPTQ's and AWQ's by their published layouts."""

import copy
import json
import sys

import numpy as np
import onnxruntime
import pytest
import tiny_generators
import torch
import transformers
from checks import decibels, padded_tokens, plan_of, run_torch
from safetensors.torch import load_file, save_file

import octavo

pytestmark = pytest.mark.filterwarnings("ignore")
INPUTS = padded_tokens([12, 12])


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(tiny_generators.tokenizer()), initializer_range=0.1, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def layers_of(model):
    return {name: part for name, part in model.named_modules() if name.endswith("_proj")}


def assert_kept(folder, truth, is_native=True, margin=8):
    """`truth` computes what the checkpoint stands for."""
    tiny_generators.tokenizer().save_pretrained(folder)
    model, theirs = octavo.compile(folder), run_torch(truth, INPUTS).logits.numpy()
    noise = decibels(theirs, run_torch(llama(), INPUTS).logits)
    assert decibels(model.run(INPUTS)["logits"], theirs) > noise + margin
    assert model.recipe.base == "source" and sum("weight" in node.casts for node in model.graph.nodes) == 7
    assert not is_native or all(step.native for step in plan_of(model).steps)
    assert model.generate(["Once upon"], max_new_tokens=3)
    return model


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A8", "FP8_BLOCK", "NVFP4A16"])
def test_compressed_tensors(scheme, tmp_path, monkeypatch):
    theirs = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = llama()
    theirs.apply_quantization_config(
        model, theirs.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    )
    for layer in layers_of(model).values():
        arguments, weight, second = layer.quantization_scheme.weights, layer.weight.data, None
        rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        if hasattr(layer, "weight_global_scale"):
            second = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, second)
        layer.weight_scale.data = scale
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero_point
    truth, compressor = copy.deepcopy(model), ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    # Their symmetric activations have steps of absmax / 127.5, and ours of absmax / 127, so only the weights agree.
    assert_kept(tmp_path, truth, scheme.startswith("W"), margin=-1 if scheme == "W8A8" else 8)


def packed(codes, bits):
    """Along the last axis, in 32-bit words that fill from their lowest bit."""
    stream = ((codes[..., None] >> np.arange(bits)) & 1).reshape(len(codes), -1).astype(np.uint8)
    return torch.tensor(np.packbits(stream, axis=1, bitorder="little").copy().view(np.int32))


def write(folder, settings, shuffles=False):
    """Writes the model in a layout, and gives one whose float weights are what that stands for."""
    truth, bits, group = llama(), settings["bits"], settings["group_size"]
    truth.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, layer in layers_of(truth).items():
        weight = tensors.pop(f"{name}.weight").numpy().T
        groups = np.arange(len(weight)) // group
        groups = np.random.default_rng(len(name)).permutation(groups) if shuffles else groups
        members = np.stack([weight[groups == one] for one in range(groups.max() + 1)])
        scales = (np.ptp(members, axis=1) / (2**bits - 1)).astype(np.float16)
        zeros = np.rint(-members.min(axis=1) / scales).astype(np.int64)
        codes = np.clip(np.rint(weight / scales[groups]) + zeros[groups], 0, 2**bits - 1).astype(np.int64)
        layer.weight.data = torch.tensor((codes - zeros[groups]) * scales[groups].astype(np.float32)).T.float()
        if settings["quant_method"] == "awq":
            order = (np.arange(0, codes.shape[1], 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
            parts = {"qweight": packed(codes[:, order], 4), "qzeros": packed(zeros[:, order], 4)}
        else:
            stored = zeros - (settings.get("checkpoint_format") != "gptq_v2")
            parts = {
                "qweight": packed(codes.T, bits).T,
                "qzeros": packed(stored, bits),
                "g_idx": torch.tensor(groups).int(),
            }
        tensors |= {f"{name}.{part}": x.contiguous() for part, x in {**parts, "scales": torch.tensor(scales)}.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    return truth


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
        {"quant_method": "gptq", "bits": 3, "group_size": 128, "checkpoint_format": "gptq_v2"},
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
    ],
    ids=["gptq in activation order", "gptq in 3 bits", "awq"],
)
def test_published_layouts(settings, tmp_path):
    truth = write(tmp_path, settings, settings.get("desc_act"))
    assert_kept(tmp_path, truth)
    exact = octavo.compile(tmp_path, recipe="float").run(INPUTS)["logits"]
    assert decibels(exact, run_torch(truth, INPUTS).logits) > 100


def test_a_layout_for_gpus_is_refused_by_name(tmp_path):
    write(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "marlin"})
    with pytest.raises(octavo.OctavoError, match="marlin"):
        octavo.compile(tmp_path)


def test_an_unknown_method_is_refused_unless_the_weights_are_plain(tmp_path):
    llama().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "quantization_config": {"quant_method": "ours"}}))
    octavo.compile(tmp_path, recipe="float")
    tensors = load_file(tmp_path / "model.safetensors") | {"model.layers.0.mlp.up_proj.scales": torch.ones(1)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(octavo.OctavoError, match=r"quantized by 'ours'.*up_proj\.scales"):
        octavo.compile(tmp_path)


def test_a_checkpoint_exports_and_compares(tmp_path):
    write(tmp_path / "awq", {"quant_method": "awq", "bits": 4, "group_size": 64})
    tiny_generators.tokenizer().save_pretrained(tmp_path / "awq")
    model = octavo.compile(tmp_path / "awq")
    model.export(tmp_path / "model.onnx", "onnx", quiet=True)
    theirs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], INPUTS)[0]
    assert decibels(theirs, model.run(INPUTS)["logits"]) > 25
    report = octavo.compare(llama(), tmp_path / "awq", tiny_generators.TEXTS, advice=False)
    assert report.kl > 0 and report.culprits[0].weight_sqnr < 25 and not report.unmatched
