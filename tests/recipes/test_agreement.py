"""The NumPy interpreter, the FX graph and the native plan are three readings of one graph."""

import numpy as np
import pytest
import tiny
import torch
from checks import assert_close, assert_same_bits, decibels, padded_tokens, plan_of
from graphs import attention, meaning, native, noise, requantized, with_inputs

import octavo
from octavo import Recipe, Rule
from octavo.graph.interpreter import interpret
from octavo.graph.ir import Cast
from octavo.interop.pytorch.fx.graph import to_fx_table
from octavo.interop.pytorch.fx.module import to_graph_module
from octavo.model import contents_of
from octavo.quantization.bases import BASES

EVERY_SLOT = dict.fromkeys(("input", "residual", "weight", "bias", "output"), "int8:tensor:static")
RULED = {
    "mx": Recipe("float", [Rule(family=["linear", "matmul"], input="mxfp8", weight="mxfp4", multiplier="mxint8")]),
    "gptq": Recipe("int8", [Rule(family="linear", weight="uint3:group16", mask="3:4", rounding="gptq")]),
    "sbfp": Recipe("BASIC", [Rule(family=["linear", "embedding"], weight="SBFP<XP[4,0](CSN)><FP[0|4|4,12](FN)>{16}")]),
    "narrow": Recipe("int8", [Rule(family="linear", weight="int5:tensor", input="int8:tensor:static", bias="int12")]),
    "weights only": Recipe("float", [Rule(weight="int4:group20:asymmetric")]),
    "static everywhere": Recipe(
        "float",
        [
            Rule(family=["linear", "add", "norm", "gelu", "embedding"], **EVERY_SLOT),
            Rule(family="attention", input="uint8:tensor:static", multiplier="float8_e4m3:tensor:static"),
            Rule("*.intermediate", "linear", input="uint8:channel:static", output="int8:group32:static"),
        ],
    ),
    "batch-wide": Recipe("float", [Rule(family=["linear", "matmul"], input="float8_e4m3:tensor")]),
}
RECIPES = {name: Recipe(name) for name in BASES} | RULED
INPUTS = padded_tokens([60, 31, 8, 44] * 4, seed=5) | {"token_type_ids": np.zeros((16, 60), np.int64)}
REAL = INPUTS["attention_mask"] == 1


@pytest.fixture(scope="module")
def exact(folders):
    return folders.compiled("base")


@pytest.fixture(scope="module", params=RECIPES)
def model(request, exact, tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "model.octavo"
    requantized(exact, RECIPES[request.param], [padded_tokens([60, 20, 41, 60], seed=seed) for seed in range(4)]).save(
        path
    )
    loaded = octavo.load(path)
    assert loaded.recipe == RECIPES[request.param]
    return loaded


def test_all_three_are_as_close_to_float(model, exact):
    tensors = {name: torch.tensor(array) for name, array in INPUTS.items()}
    results = [interpret(model.graph, INPUTS), octavo.compiler_graph(model)(**tensors), model.run(INPUTS)]
    expected = exact.run(INPUTS)["last_hidden_state"][REAL]
    found = [np.asarray(result["last_hidden_state"])[REAL] for result in results]
    if model.recipe.changes_nothing:
        for own in found[:2]:
            assert_close(own, expected, 1e-5)
        return
    figures = [decibels(own, expected) for own in found]
    assert 3 < min(figures) < 80 and max(figures) - min(figures) < 1
    # Equal figures could be chance, unless the errors are largely the same ones.
    assert min(decibels(own, found[0]) for own in found[1:]) > figures[0] + 1


def test_a_prediction_does_not_depend_on_its_batch_mates(model):
    assert_same_bits(model.predict(tiny.TEXTS)[2], model.predict(tiny.TEXTS[2:3])[0])


@pytest.mark.parametrize("name", ["int8-static", "int4", "float16", "int8-float16"])
def test_a_named_recipe_is_wholly_native_and_has_the_same_bits_everywhere(exact, name, monkeypatch):
    model = requantized(exact, Recipe(name), [padded_tokens([60, 20])])
    assert plan_of(model).packing.skips_padding and all(step.native for step in plan_of(model).steps)
    batched = model.run(INPUTS)["last_hidden_state"][1, :31]
    monkeypatch.setenv("OCTAVO_ISA", "portable")
    alone = octavo.Model(contents_of(model), 3).run({"input_ids": INPUTS["input_ids"][1:2, :31]})
    assert_same_bits(alone["last_hidden_state"][0], batched)


POSITIONS = noise("keys", 5, 24), noise("queries", 5, 24), np.arange(42).reshape(2, 21) % 5
LATER_OPTIONS = {"soft_cap": 1.5, "positions": POSITIONS, "query_start": 1, "masks_queries": True}


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": 2, "query_start": 1}, {"key_heads": 2}, LATER_OPTIONS]
)
@pytest.mark.parametrize("format", [None, "BFP[6|8]{4}(SN)", "int8:tensor"])
def test_attention_spelled_out_means_what_the_operator_does(options, format):
    width = 6 * options.get("key_heads", 4)
    inputs = {"q": noise("q", 3, 7, 24), "k": noise("k", 3, 9, width), "v": noise("v", 3, 9, width)}
    inputs |= {"mask": noise("m", 3, 9) > np.float32([[-9], [0], [9]]), "bias": noise("b", 3, 1, 7, 9)}
    builder = with_inputs(**inputs)
    slots = ["query", "key", "product", "scores", "probabilities", "weights", "value", "output"]
    casts = {slot: Cast(octavo.Format.parse(format)) for slot in slots if format}
    result = attention(
        builder, "q", "k", "v", 4, "mask", "bias", builder.constant(noise("d", 4, 21)), casts=casts, **options
    )
    expected = meaning(builder, result, inputs)
    found = to_graph_module(to_fx_table(builder.graph({"output": result})))(*map(torch.tensor, inputs.values()))
    assert decibels(found.numpy(), expected) > (45 if format else 120)
    assert expected[2].any() == ("masks_queries" in options)
    assert_close(native(builder, result, inputs, None), expected, 1e-5)
