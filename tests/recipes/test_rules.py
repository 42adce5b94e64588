import numpy as np
import pytest
import torch
from checks import decibels, padded_tokens
from graphs import requantized
from torch import nn

import octavo
from octavo import Recipe, Rule
from octavo.graph.casts import apply_cast


@pytest.fixture(scope="module")
def exact(folders):
    return folders.compiled("classifier")


def formats(model, module, op="linear"):
    node = next(node for node in model.graph.nodes if node.origin.module.endswith(module) and node.kind == op)
    return {slot: str(cast.format) for slot, cast in node.casts.items()}


def weight_of(model):
    graph = model.graph
    layer = next(graph.nodes_of("linear"))
    stored = graph.stored[layer.operands[1]]
    return apply_cast(stored, layer.casts["weight"], graph.stored) if "weight" in layer.casts else stored


def test_rules_apply_in_order_by_module_and_family(exact):
    rules = [
        Rule(family="linear", weight="mxfp4"),
        Rule("*.layer.1", "linear", weight="int6", output="bfloat16"),
        Rule(["bert.encoder.layer.1.attention", "classifier"], keep_float=True),
        Rule("*.pooler.dense", input="SAME"),
        Rule(family="gelu", input="int8"),
    ]
    model = requantized(exact, Recipe("int8", rules), [padded_tokens([30])])
    assert formats(model, "0.intermediate.dense") == {"input": "uint8:token", "weight": "mxfp4_e2m1"}
    assert formats(model, "1.intermediate.dense") == {
        "input": "uint8:token",
        "weight": "int6:channel",
        "output": "bfloat16",
    }
    assert formats(model, "1.attention.self.query") == formats(model, "classifier") == {}
    assert formats(model, "1.attention.self", "attention") == {}
    assert formats(model, "pooler.dense") == {"weight": "mxfp4_e2m1"}
    assert formats(model, "act_fn", "coarse_gelu") == {"input": "int8:token"}


def test_the_basic_preset_fills_the_slots_that_dmx_does(exact):
    model = requantized(exact, Recipe("BASIC"), [padded_tokens([30])])
    block, half = "BFP[8|8]{64}(SN)", "FP[1|5|10,15](FN)"
    assert formats(model, "query") == {"input": block, "weight": block, "bias": "BFP[24|8]{1}(SN)", "output": half}
    assert formats(model, "word_embeddings", "embedding") == {"output": half}
    assert formats(model, "LayerNorm", "norm") == {"input": half, "output": half}
    assert formats(model, "output", "add") == dict.fromkeys(["input", "residual", "output"], half)
    assert formats(model, "self", "attention") == dict.fromkeys(
        ["query", "key", "weights", "value"], block
    ) | dict.fromkeys(["product", "scores", "probabilities", "output"], half)


def test_a_layer_computes_exactly_its_casts_and_stores_its_weight_at_their_width(tmp_path):
    layer, x = nn.Linear(256, 200), torch.randn(5, 256)
    rule = Rule(input="float8_e4m3", weight="mxfp6", bias="BFLOAT16", output="XP[16,+12](CSN)")
    octavo.compile(layer, (x,), recipe=Recipe("float", [rule])).save(tmp_path / "m")
    product = octavo.cast(x, "float8_e4m3") @ octavo.cast(layer.weight, "mxfp6").T + octavo.cast(layer.bias, "BFLOAT16")
    found = octavo.load(tmp_path / "m").run((x,))["output"]
    np.testing.assert_allclose(found, product, atol=1.3e-4)
    assert (found == octavo.cast(found, "XP[16,+12](CSN)")).all()
    assert 0 < (tmp_path / "m").stat().st_size - 256 * 200 * 6.25 / 8 < 2500


@pytest.mark.parametrize("base", ["float", "int4"])
@pytest.mark.parametrize(
    ("mask", "runs", "kept"),
    [("2:4", (-1, 4), 2), ("BTK8_2_LD", (-1, 8), 2), ("topk:0.25", (1, -1), 256), ("TOPK{0.5}(U)", (1, -1), 512)],
)
@pytest.mark.filterwarnings("ignore::octavo.AccuracyWarning")
def test_without_data_a_mask_keeps_the_largest_weights(base, mask, runs, kept):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 16), torch.randn(200, 64) + torch.randn(200, 1)
    model = octavo.compile(layer, (x,), recipe=Recipe(base, [Rule(mask=mask)]))
    sizes = layer.weight.detach().abs().reshape(runs)
    expected = (sizes >= sizes.topk(kept).values[:, -1:]).reshape(16, 64).numpy()
    np.testing.assert_array_equal(weight_of(model) != 0, expected)
    masked = x.numpy() @ (layer.weight.detach().numpy() * expected).T + layer.bias.detach().numpy()
    assert decibels(model.run((x,))["output"], masked) > (100 if base == "float" else 15)


@pytest.mark.parametrize(("base", "mask"), [("float", "2:4"), ("int8", "2:4"), ("int4", "2:4"), ("int8", "topk:0.3")])
@pytest.mark.filterwarnings("ignore::octavo.AccuracyWarning")
def test_with_data_the_weights_that_a_mask_keeps_make_up_for_the_rest(base, mask):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 16), torch.randn(900, 10) @ torch.randn(10, 64) + 0.1 * torch.randn(900, 64)
    recipe, unseen = Recipe(base, [Rule(mask=mask)]), x[800:]
    models = [octavo.compile(layer, (unseen,), recipe=recipe, calibration=data) for data in (None, [(x[:800],)])]
    plain, corrected = (decibels(model.run((unseen,))["output"], layer(unseen).detach().numpy()) for model in models)
    kept = weight_of(models[1]) != 0
    assert corrected > plain + 6
    assert kept.reshape(-1, 4).sum(1).max() == 2 if mask == "2:4" else kept.mean() <= 0.3


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"module": "bert.encoder.layers.0", "keep_float": True}, "rule 1.*Did you mean 'bert.encoder.layer.0'"),
        ({"module": "pooler", "keep_float": True}, r"Did you mean '\*.pooler'"),
        ({"module": ["classifier", "*.qeury"], "keep_float": True}, r"Did you mean '\*.query'"),
        ({"family": "mul", "output": "int8"}, "matches no layer. The families here are: activation, add"),
        ({"family": "linear", "residual": "int8"}, "has a residual to cast. They have: bias, input"),
        ({"family": "norm", "mask": "2:4"}, "no linear layer to mask"),
        ({"mask": "2:7"}, "query.*needs a multiple of 7"),
        ({"family": "linear", "input": "int8:channel"}, "'int8:channel:static'"),
        ({"family": "softmax", "input": "int8:static"}, "cannot be static"),
        ({"family": "Linear", "weight": "int8"}, "Did you mean 'linear'"),
        ({"weights": "int8"}, "rule 1: unknown key.*Did you mean 'weight'"),
        ({"weight": "mxfp5"}, "Did you mean 'mxfp"),
        ({"mask": "2/4"}, "Did you mean '2:4'"),
        ({"rounding": "gtpq"}, "Did you mean 'gptq'"),
        ({"module": "classifier"}, "does nothing"),
        ({"family": "gelu", "rounding": "gptq"}, "weight to round"),
    ],
)
def test_a_rule_that_cannot_work_is_an_error_with_a_way_out(exact, rule, message):
    with pytest.raises(octavo.OctavoError, match=message):
        requantized(exact, Recipe("float", [rule]), [padded_tokens([9])])


@pytest.mark.parametrize(
    "hide", [lambda x, mask: x.masked_fill(mask == 0, -3e38), lambda x, mask: x + (mask - 1) * 1e9]
)
def test_a_masks_fill_is_never_cast(hide):
    class Pooling(nn.Module):
        def forward(self, x, mask):
            return hide(x * x, mask).softmax(-1)

    inputs = torch.rand(4, 8), (torch.arange(8) < torch.arange(4, 8)[:, None]).float()
    model = octavo.compile(Pooling(), inputs, recipe=Recipe("float", [Rule(input="int8", output="float16")]))
    assert 35 < decibels(model.run(inputs)["output"], Pooling()(*inputs).numpy()) < 90


def test_a_weight_that_its_format_cannot_hold_is_named():
    layer = nn.Linear(4, 4)
    layer.weight.data[0, 0] = 1e6
    with pytest.raises(octavo.OctavoError, match=r"'weight' reaches 1e\+06, which float16 cannot hold"):
        octavo.compile(layer, (torch.ones(2, 4),), recipe="float16")


def test_a_recipe_file_round_trips(tmp_path):
    (tmp_path / "by hand.yaml").write_text(
        """
        base: int8-static  # a comment
        ranges: mse
        rules:
          - module: 1.10
            mask: 2:4
            weight: BFP[8|8]{64}(SN)
          - {family: [linear, matmul], input: FLOAT16, rounding: nearest}
          - module: ["*.head", "no"]
            keep_float: true
            mask: BTOPK{1:2,0}(U)
        """
    )
    rules = [
        Rule("1.10", mask="2:4", weight="BFP16_64"),
        Rule(family=("linear", "matmul"), input="FLOAT16", rounding="nearest"),
        Rule(["*.head", "no"], keep_float=True, mask="BTOPK{1:2,-2}(M)"),
    ]
    recipe = Recipe.load(tmp_path / "by hand.yaml")
    assert recipe == Recipe("int8-static", rules, ranges="mse")
    recipe.save(tmp_path / "saved.yaml")
    assert Recipe.load(tmp_path / "saved.yaml") == recipe == eval(repr(recipe))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rule: []", "Did you mean 'rules'"),
        ("base: int8-statik", "Did you mean 'int8-static'"),
        ("version: 2", "has version '2'"),
        ("rules:\n  - module: *.head\n", "line 2.*quotes"),
        ("rules:\n  - weight: int8\n    weight: int4\n", "line 3.*given twice"),
        ("rules: {weight: int8}", "must be a list"),
        ("rules: [{module: , keep_float: true}]", "'module' has no value"),
        ("base: !!bool x", "not YAML"),
        ("rules: [int8]", "a rule is a mapping"),
        ("", "a recipe is a mapping"),
        ("base: !!python/name:os.system", "line 1"),
    ],
)
def test_a_bad_recipe_file_is_named(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(octavo.OctavoError, match=rf"recipe\.yaml: .*{message}"):
        octavo.compile("any model", recipe=tmp_path / "recipe.yaml")
