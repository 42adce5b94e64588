"""GPTQ's parts against plain linear algebra, and what it gains on a whole model."""

import numpy as np
import pytest
import tiny
import torch
from checks import assert_close, assert_same_bits, decibels, padded_tokens, plan_of
from graphs import meaning, native, noise, requantized, with_inputs
from hypothesis import given, settings
from hypothesis import strategies as st

import octavo
from octavo import Format, Recipe, Rule
from octavo.graph.uncasting import stored_values
from octavo.quantization import rounding
from octavo.quantization.correlations import Correlations
from octavo.quantization.encoding import encode
from octavo.quantization.rounding import Curvature


def correlated(seed, rows, depth):
    return noise(seed, rows, depth) @ (np.eye(depth, dtype="f") + noise("mix", depth, depth) / 4) * noise(1, depth) + 1


def damped(hessian, tokens):
    power = np.diag(hessian).astype(np.float64)
    return hessian + np.diag(power * max(min(1, len(power) / tokens) / 4, 1e-3) + 0.01 * power.mean())


@settings(max_examples=8)
@given(st.integers(1, 600))
def test_the_blocked_factor_inverts_the_hessian(depth):
    x, rows = correlated(0, 700, depth), noise(2, 5, depth)
    assert_close(Curvature(x.T @ x, 700).divide(rows), np.linalg.solve(damped(x.T @ x, 700), rows.T).T, 1e-3)


def test_it_rounds_as_the_papers_loop_does():
    x, weight, format = correlated(0, 400, 96), noise(2, 24, 96), Format.parse("int4:group32")
    scaling, order = format.choose_scaling(weight), np.argsort(-np.diag(x.T @ x))
    inverse, left, expected = np.linalg.inv(damped(x.T @ x, 400)), weight.astype(np.float64), np.zeros_like(weight)
    for column in order:
        scale = scaling.scale[:, column // 32]
        expected[:, column] = np.clip(np.rint(left[:, column] / scale), -8, 7)
        left -= np.outer(left[:, column] - expected[:, column] * scale, inverse[column] / inverse[column, column])
        inverse = inverse - np.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    assert np.mean(Curvature(x.T @ x, 400).round(format, weight, scaling, None) == expected) > 0.99


@given(st.integers(1, 7))
def test_the_sums_are_those_of_the_drifted_rows_about_any_centre(parts):
    exact, sums = correlated(0, 2100, 8), Correlations()
    drifted, centre = exact + noise(3, 2100, 8) / 10 + 0.05, noise(4, 8)
    for pair in zip(np.array_split(exact, parts), np.array_split(drifted, parts), strict=True):
        sums.add(*pair)
    assert_close(sums.hessian_about(centre), (drifted - centre).T @ (drifted - centre), 1e-3)
    assert_close(sums.drift_about(centre), (exact - drifted).T @ (drifted - centre), 1e-3)


def test_a_few_outsized_tokens_do_not_cost_the_others():
    torch.manual_seed(0)
    layer, usual = torch.nn.Linear(128, 64).eval().requires_grad_(False), correlated(0, 1000, 128)
    mixed = usual.copy()
    mixed[::40, :3] = 1e4
    exact, held_out = octavo.compile(layer, (usual[:4],), recipe="float"), correlated(5, 200, 128)
    for recipe in map(Recipe, ("int8", "int4")):
        models = (requantized(exact, recipe, [(rows,)]) for rows in (usual, mixed))
        clean, found = (decibels(one.run((held_out,))["output"], exact.run((held_out,))["output"]) for one in models)
        assert found > clean - 1.5


def test_a_layer_makes_up_for_the_rounding_of_those_before_it(monkeypatch):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 64, bias=False) for _ in range(2)]
    x, stack = correlated(0, 4000, 64), torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1]).eval()
    exact = octavo.compile(stack, (x[:4],), recipe="float")
    rules = [Rule("0", weight="int2:channel"), Rule("2", weight="int7:channel"), Rule(rounding="gptq")]

    def figure():
        model, held_out = requantized(exact, Recipe("float", rules), [(x,)]), correlated(5, 500, 64)
        return decibels(model.run((held_out,))["output"], exact.run((held_out,))["output"])

    corrected = figure()
    monkeypatch.setattr(rounding, "_DRIFT_SHARE", 0)
    assert corrected > figure() + 0.1


def test_a_sparse_layer_keeps_its_zeros():
    layer, x = torch.nn.Linear(64, 64).eval().requires_grad_(False), correlated(0, 500, 64)
    layer.weight[:, ::2] = 0
    layer.weight.copy_(layer.weight.triu() + layer.weight.roll(1, 1).tril(-1))
    graph = octavo.compile(layer, (x[:4],), recipe="int8-static", calibration=[(x,)]).graph
    (node,) = graph.nodes_of("linear")
    assert not stored_values(graph.stored, node, "weight")[layer.weight.numpy() == 0].any()


@pytest.mark.parametrize("bits", range(2, 9))
def test_a_table_of_any_width_is_looked_up_natively(bits, isa):
    inputs = {"ids": np.array([[2, 0, 4]])}
    b = with_inputs(**inputs)
    name, cast = encode(b, "table", noise(bits, 5, 37), Format.parse(f"int{bits}:group16"))
    rows = b.emit("embedding", "ids", name, None, casts={"weight": cast})
    assert_same_bits(native(b, rows, inputs, isa), meaning(b, rows, inputs))


@pytest.mark.filterwarnings("ignore::octavo.AccuracyWarning")
@pytest.mark.parametrize("tied", [True, False])
def test_int4_gives_a_vocabularys_head_six_bits(tied):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    built = tiny.model("ForCausalLM", "Llama", tie_word_embeddings=tied, **sizes)
    model = octavo.compile(built, recipe="int4")
    table, *inner, head = (node for node in model.graph.nodes if "weight" in node.casts)
    assert [node.casts["weight"].format.grid.bits for node in (table, inner[0], head)] == [6 if tied else 4, 4, 6]
    assert (table.weight == head.weight) == tied and all(step.native for step in plan_of(model).steps)
    assert np.isfinite(model.run(padded_tokens([9]))["logits"]).all()
