"""Rotation: its kernels, where the integer bases choose it, and what becomes of it in files and exports."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import scipy.linalg
import tiny
import torch
from checks import assert_close, assert_same_bits, decibels, padded_tokens, plan_of, run_torch
from graphs import meaning, native, noise, with_inputs
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo import Recipe, Rule
from octavo.graph.hadamard import rotate
from octavo.graph.uncasting import without_casts
from octavo.runtime import Engine

TOKENS = padded_tokens([30, 11])
ALWAYS, NEVER = (Recipe("int8", [Rule(family="linear", rotate=switch)]) for switch in (True, False))


def spiky(rows, seed):
    """Each row has one huge value, in a channel of its own, which no smoothing can foresee."""
    x = noise(seed, rows, 256)
    x[np.arange(rows), np.random.default_rng(seed).integers(0, 256, rows)] *= 100
    return torch.from_numpy(x)


def compiled_layer(rows, recipe="int8", change=lambda weight: None):
    torch.manual_seed(0)
    layer = torch.nn.Linear(rows.shape[1], 64).eval().requires_grad_(False)
    change(layer.weight)
    return layer, octavo.compile(layer, (rows[:4],), recipe=recipe, calibration=[(rows,)])


def is_rotated(model):
    return any(node.casts["input"].rotated for node in model.graph.nodes_of("linear") if node.casts)


@pytest.fixture(scope="module")
def tied():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    built = tiny.model("ForCausalLM", "Llama", tie_word_embeddings=True, **sizes)
    return built, octavo.compile(built, recipe=ALWAYS, tokenizer=tiny.tokenizer())


@given(st.integers(1, 5), st.integers(1, 4))
def test_it_is_the_orthonormal_hadamard_transform_of_each_run(rows, runs):
    x = noise(rows, rows, 64 * runs)
    assert_close(rotate(x), x @ scipy.linalg.block_diag(*[scipy.linalg.hadamard(64) / 8] * runs))


def test_a_lookup_rotates_with_the_bits_of_its_meaning(isa):
    inputs = {"ids": np.array([[2, 0, 1]])}
    b = with_inputs(**inputs)
    rows = b.emit("embedding", "ids", b.constant(noise(0, 3, 192)), b.constant(noise(1, 192)), rotated=True)
    assert_same_bits(native(b, rows, inputs, isa), meaning(b, rows, inputs))


def test_a_rotated_model_has_the_portable_kernels_bits(tied, isa):
    graph = tied[1].graph
    assert_same_bits(*(Engine(graph, isa=name).plan().run(TOKENS)["logits"] for name in (isa, "portable")))


def test_spikes_are_rotated_and_cost_far_less():
    (layer, model), (_, plain) = (compiled_layer(spiky(400, 0), recipe) for recipe in ("int8", NEVER))
    x = spiky(100, 1)
    ours, theirs = (decibels(one.run((x,))["output"], layer(x).numpy()) for one in (model, plain))
    assert is_rotated(model) and not is_rotated(plain) and ours > theirs + 4


def test_it_is_left_out_where_it_gains_nothing_or_would_fill_zeros():
    assert not is_rotated(compiled_layer(torch.from_numpy(noise(0, 400, 256)))[1])
    assert not is_rotated(compiled_layer(spiky(400, 0), change=lambda weight: weight[:, ::2].zero_())[1])


@pytest.mark.parametrize(
    ("base", "width", "message"), [("int8", 200, "not a multiple of 64"), ("int8-static", 256, "each row finds")]
)
def test_a_rule_that_cannot_hold_is_refused(base, width, message):
    with pytest.raises(octavo.OctavoError, match=message):
        compiled_layer(spiky(100, 0)[:, :width], replace(ALWAYS, base=base))


def test_a_tied_table_shares_its_rotated_codes(tied, tmp_path):
    built, model = tied
    (table,) = model.graph.nodes_of("embedding")
    assert table.attrs["rotated"] and table.weight == list(model.graph.nodes_of("linear"))[-1].weight
    assert all(step.native for step in plan_of(model).steps)
    found, real = model.run(TOKENS)["logits"], TOKENS["attention_mask"] == 1
    expected = run_torch(built, TOKENS).logits.numpy()[real]
    assert decibels(found[real], expected) > 25
    assert decibels(Engine(without_casts(model.graph)).plan().run(TOKENS)["logits"][real], expected) > 25
    model.save(tmp_path / "m.octavo")
    assert_same_bits(octavo.load(tmp_path / "m.octavo").run(TOKENS)["logits"], found)


def test_exports_and_compare_see_the_same_model(tied, tmp_path):
    (built, model), real = tied, TOKENS["attention_mask"] == 1
    model.export(tmp_path / "m.onnx", to="onnx", quiet=True)
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["logits"], TOKENS)
    assert decibels(found[real], model.run(TOKENS)["logits"][real]) > 25
    layers = octavo.compare(built, model, tiny.TEXTS, tokenizer=tiny.tokenizer()).layers
    weights = [layer.weight_sqnr for layer in layers if layer.weight_sqnr is not None]
    assert len(weights) > 10 and min(weights) > 35


class Scoring(torch.nn.Module):
    def __init__(self, has_head):
        super().__init__()
        self.table, self.has_head = torch.nn.Embedding(100, 64), has_head
        self.table.weight.data[:, 3] *= 20

    def forward(self, ids):
        return self.table(ids) @ self.table.weight.T if self.has_head else self.table(ids)


@pytest.mark.filterwarnings("ignore::octavo.AccuracyWarning")
@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("target", ["onnx", "executorch"])
@pytest.mark.slow
def test_an_export_rotates_a_table_back(target, has_head, tmp_path):
    ids = (np.arange(24).reshape(2, -1) * 4,)
    model = octavo.compile(Scoring(has_head).eval(), ids, recipe=replace(ALWAYS, base="int4") if has_head else "int4")
    assert next(model.graph.nodes_of("embedding")).attrs["rotated"]
    assert model.export(tmp_path / "m", to=target, data=[ids], quiet=True).sqnr > 35
