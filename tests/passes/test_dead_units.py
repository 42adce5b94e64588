"""Zeroed neurons, heads and channels leave the graph, and the answers stay PyTorch's."""

import numpy as np
import onnxruntime
import pytest
import tiny
import torch
from checks import assert_close, decibels, padded_tokens, run_torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import octavo


def weight_shapes(model, op="linear"):
    return [model.graph.stored[node.weight].shape for node in model.graph.nodes_of(op)]


def checked(module, x):
    model = octavo.compile(module.eval(), (x,), recipe="float")
    assert_close(model.run((x,))["output"], module(x))
    return model


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, nn.Sigmoid])
def test_a_neuron_with_a_fixed_value_goes_into_the_next_bias(activation):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 24), activation(), nn.Linear(24, 6, bias=False))
    module[0].weight.data[3:7], module[2].weight.data[:, 10:18] = 0, 0
    assert weight_shapes(checked(module, torch.randn(5, 8))) == [(12, 8), (6, 12)]


@settings(max_examples=15)
@given(*[st.lists(st.booleans(), min_size=12, max_size=12)] * 3)
def test_any_zeros_in_a_gated_layer_keep_its_answers(gates, ups, downs):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.both, self.down = nn.Linear(8, 24), nn.Linear(12, 8)

        def forward(self, x):
            gate, up = self.both(x).chunk(2, -1)
            return x + self.down(nn.functional.silu(gate) * up)

    torch.manual_seed(0)
    module = Gated()
    module.both.weight.data[gates + ups], module.down.weight.data[:, downs] = 0, 0
    assert weight_shapes(checked(module, torch.randn(5, 8)))[-1][1] <= max(4, 12 - sum(downs) // 4 * 4)


def test_units_that_a_norm_mixes_stay():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 24), nn.LayerNorm(24), nn.Linear(24, 6))
    module[2].weight.data[:, :12] = 0
    assert weight_shapes(checked(module, torch.randn(5, 8))) == [(24, 8), (6, 24)]


@pytest.mark.parametrize(("padding", "channels"), [(0, 8), (1, 12)])
def test_a_fixed_channel_goes_only_where_it_meets_no_padding(padding, channels):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Sigmoid(), nn.MaxPool2d(2), nn.Conv2d(16, 4, 3, padding=padding))
    module[0].weight.data[:4], module[3].weight.data[:, 8:12] = 0, 0
    assert weight_shapes(checked(module, torch.randn(2, 3, 12, 12)), "conv") == [(channels, 27), (4, 9 * channels)]


def test_heads_go_and_padding_is_still_masked():
    built, inputs = tiny.without_heads_and_neurons(), padded_tokens([9, 4])
    model = octavo.compile(built, recipe="float", tokenizer=tiny.tokenizer())
    assert [node.attrs["heads"] for node in model.graph.nodes_of("attention")] == [2, 1]
    assert weight_shapes(model).count((40, 48)) == 2
    assert_close(model.run(inputs)["logits"], run_torch(built, inputs).logits)


def test_heads_that_share_their_keys_go_together():
    built, inputs = tiny.model(family="Llama", num_attention_heads=6, num_key_value_heads=3), padded_tokens([9])
    for layer, columns in zip(built.layers, (16, 8), strict=True):
        layer.self_attn.o_proj.weight.data[:, :columns] = 0
    model = octavo.compile(built, recipe="float", tokenizer=tiny.tokenizer())
    assert [(node.attrs["heads"], node.attrs["key_heads"]) for node in model.graph.nodes_of("attention")] == [
        (4, 2),
        (6, 3),
    ]
    assert_close(model.run(inputs)["last_hidden_state"], run_torch(built, inputs).last_hidden_state)


@pytest.mark.parametrize("recipe", ["int8", "int4"])
@pytest.mark.filterwarnings("ignore::octavo.AccuracyWarning")
@pytest.mark.slow
def test_the_file_and_its_export_are_smaller(recipe, tmp_path):
    sizes, inputs, found = {"hidden_size": 96, "intermediate_size": 256}, padded_tokens([9, 4]), []
    for built in (tiny.model("ForSequenceClassification", **sizes), tiny.without_heads_and_neurons(**sizes)):
        model = octavo.compile(built, recipe=recipe, tokenizer=tiny.tokenizer())
        model.save(file := tmp_path / f"{len(found)}.octavo")
        model.export(exported := file.with_suffix(".onnx"), to="onnx", quiet=True)
        found.append(np.array([file.stat().st_size, exported.stat().st_size]))
    assert (found[1] < found[0] - 30_000).all()
    session, inputs = onnxruntime.InferenceSession(exported), {**inputs, "token_type_ids": 0 * inputs["input_ids"]}
    assert decibels(session.run(["logits"], inputs)[0], model.run(inputs)["logits"]) > 20


def test_compare_finds_no_error_where_units_only_went():
    built = tiny.without_heads_and_neurons()
    shrunk = octavo.compile(built, recipe="float", tokenizer=tiny.tokenizer())
    report = octavo.compare(built, shrunk, tiny.TEXTS, tokenizer=tiny.tokenizer())
    assert report.sqnr > 90 and report.layers and all(layer.sqnr > 90 for layer in report.layers)
