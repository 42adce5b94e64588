import pickle

import pytest
import tiny
import torch
from checks import assert_close, padded_tokens, run_torch
from torch import nn

import octavo
from octavo.inspection.describe import graph_rows


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


def slot(stem):
    return [f"{stem}scale", f"{stem}zero_point", "quantize", "dequantize"]


X = torch.randn(3, 8, 8)
INPUT, WEIGHT, BIAS = ["_input", *slot("input_cast.")], ["_weight", *slot("weight_")], ["_bias", *slot("bias_cast.")]
# The targets in dmx-compressor's tables, in order.
LAYERS = {
    "linear": (nn.Linear(8, 4), (X,), [*INPUT, *WEIGHT, *BIAS, "linear", *slot("output_cast.")]),
    "add": (
        Function(torch.add),
        (X, -X / 2),
        [*INPUT, "residual", *slot("residual_cast."), "add", *slot("output_cast.")],
    ),
    "matmul": (
        Function(torch.matmul),
        (X, -X),
        [*INPUT, "multiplier", *slot("multiplier_cast."), "matmul", *slot("output_cast.")],
    ),
    "embedding": (nn.Embedding(9, 4), (torch.tensor([[1, 8], [0, 2]]),), ["input", "weight", "embedding"]),
    "softmax": (nn.Softmax(-1), (X,), ["_input", "softmax"]),
    "norm": (nn.LayerNorm(8), (X,), ["_input", *WEIGHT, *BIAS, "normalized_shape", "eps", "layer_norm"]),
    "dropout": (nn.Dropout(), (X,), ["input", "dropout"]),
    "gelu": (nn.GELU(), (X,), ["input", "gelu"]),
}


def calls(module, name):
    return [node for node in module.graph.nodes if getattr(node.target, "__name__", "") == name]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_table_of_dmx_compressor_and_runs(name):
    module, example, targets = LAYERS[name]
    graph = octavo.compiler_graph(module, example, recipe="float")
    assert isinstance(graph, torch.fx.GraphModule)
    assert [getattr(node.target, "__name__", node.target) for node in graph.graph.nodes] == [*targets, "output"]
    for quantize in calls(graph, "quantize"):
        (dequantize,) = quantize.users
        assert quantize.args[3] == "SAME" and dequantize.args == (quantize, *quantize.args[1:3])
    assert all(node.args[2].target is torch.ops.octavo.dequantize for node in calls(graph, "layer_norm"))
    assert all(node.kwargs == {"p": 0.5, "training": False, "inplace": False} for node in calls(graph, "dropout"))
    assert torch.equal(graph(*example), module.eval()(*example))


def test_the_operators_really_cast_and_a_multiplier_has_its_blocks_in_columns():
    recipe = octavo.Recipe("float", [octavo.Rule(input="uint8:tensor:static", multiplier="BFP[6|8]{4}(SN)")])
    graph = octavo.compiler_graph(Function(torch.matmul), (X, -X), recipe=recipe)
    scale, zero_point = graph.input_cast.scale, graph.input_cast.zero_point
    codes = torch.ops.octavo.quantize(X, scale, zero_point, "uint8:tensor:static")
    assert (codes == codes.round()).all() and (codes.min(), codes.max()) == (0, 255)
    left = octavo.cast(X, "uint8", scale=scale, zero_point=zero_point)
    expected = left @ octavo.cast(-X, "BFP[6|8]{4}(SN)", axis=-2)
    assert_close(graph(X, -X), expected, 1e-6)
    assert_close(pickle.loads(pickle.dumps(graph))(X, -X), expected, 1e-6)


def test_a_whole_model_takes_any_shape_and_has_the_table_that_inspect_prints(folders):
    model, source, inputs = folders.compiled("base"), tiny.model(), padded_tokens([11, 11, 11])
    graph = octavo.compiler_graph(model)
    assert_close(graph(torch.tensor(inputs["input_ids"]))["pooler_output"], run_torch(source, inputs).pooler_output)
    query = "encoder.layer.0.attention.self.query"
    assert torch.equal(graph.get_buffer(f"{query}._weight"), source.get_parameter(f"{query}.weight"))
    printed = [(row["opcode"], row["name"], row["args"], row["kwargs"]) for row in graph_rows(model)]
    assert printed == [(node.op, node.name, repr(node.args), repr(node.kwargs)) for node in graph.graph.nodes]


def test_modules_whose_names_are_no_identifiers_stay_apart():
    module, x = torch.nn.Sequential(), torch.randn(2, 8)
    for name in ("a-b", "a_b", "in", "graph", "_graph"):
        module.add_module(name, torch.nn.Linear(8, 8))
    torch.testing.assert_close(octavo.compiler_graph(module, (x,), recipe="float")(x), module(x))
