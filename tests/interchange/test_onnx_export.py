import collections
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
import torch
from checks import assert_close, assert_same_bits, decibels, padded_tokens, plan_of
from graphs import noise, requantized
from layers.nets import TiedTable

import octavo
from octavo.interop.onnx.exporter import saving

INPUTS = padded_tokens([19, 4, 11]) | {"token_type_ids": np.zeros((3, 19), np.int64)}
REAL = INPUTS["attention_mask"] == 1
CALIBRATION = [padded_tokens([40, 20], seed=seed) for seed in range(4)]


def in_runtime(path, inputs, optimized=True):
    """The outputs, and the operators that the runtime made of the file."""
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED if optimized else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath, options.intra_op_num_threads = f"{path}.optimized.onnx", 1
    outputs = onnxruntime.InferenceSession(path, options).run(None, inputs)
    made = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
    return outputs, collections.Counter(node.op_type for node in made)


@pytest.fixture(scope="module")
def tagger(folders):
    return folders.compiled("tagger")


@pytest.mark.parametrize(
    ("recipe", "kernel"),
    [("int8", "MatMulIntegerToFloat"), ("int8-static", "MatMulIntegerToFloat"), ("int4", "MatMulNBits")],
)
def test_an_encoder_runs_on_integer_kernels_and_comes_back_the_same(tagger, tmp_path, recipe, kernel):
    model, path = requantized(tagger, octavo.Recipe(recipe), CALIBRATION), tmp_path / "model.onnx"
    report = model.export(path, to="onnx", quiet=True)
    onnx.checker.check_model(path, full_check=True)
    (found,), operators = in_runtime(path, INPUTS)
    ours = model.run(INPUTS)["logits"]
    assert operators[kernel] == 12 and decibels(found[REAL], ours[REAL]) > 33 and report.sqnr > 30
    assert {"use_exact_functions", "drop_attention_casts"} <= {change.name for change in report.changes}

    again = octavo.compile(path)
    assert_same_bits(again.run(INPUTS)["logits"][REAL], ours[REAL])
    assert [step.kind for step in plan_of(again).steps if "linear" in step.kind] == [
        step.kind for step in plan_of(model).steps if "linear" in step.kind
    ]
    assert (again.task, again.labels, again.max_length) == (model.task, model.labels, model.max_length)


@pytest.mark.parametrize("family", ["Roberta", "MPNet"])
def test_float_architectures(tmp_path, family):
    model = octavo.compile(tiny.model("Model", family), recipe="float")
    assert model.export(tmp_path / "model.onnx", to="onnx", quiet=True).sqnr > 90
    again, inputs = (
        octavo.compile(tmp_path / "model.onnx", recipe="float"),
        {name: INPUTS[name] for name in model.inputs},
    )
    assert_close(again.run(inputs)["last_hidden_state"][REAL], model.run(inputs)["last_hidden_state"][REAL])


ALL_INT4 = octavo.Recipe(
    "int4", [{"family": ["linear", "embedding"], "weight": "int4:group32:bfloat16", "rotate": False}]
)


@pytest.mark.parametrize(
    ("recipe", "bits", "kernel"),
    [(ALL_INT4, 4.5, "MatMulNBits"), ("int8", 8, "MatMulIntegerToFloat"), ("float", 32, "MatMul")],
)
@pytest.mark.filterwarnings("ignore::octavo.AccuracyWarning")
def test_a_tied_table_is_stored_once_at_its_true_width(tmp_path, recipe, bits, kernel):
    inputs, path = {"ids": np.arange(0, TiedTable.ROWS, 50).reshape(2, -1)}, tmp_path / "model.onnx"
    model = octavo.compile(TiedTable(width=128), inputs, recipe=recipe, calibration=[inputs])
    model.export(path, to="onnx", quiet=True, signed_weights=False)
    onnx.checker.check_model(path, full_check=True)
    assert path.stat().st_size < 1.25 * TiedTable.ROWS * 128 * bits / 8
    ours, ((rows, scores), operators) = model.run(inputs), in_runtime(path, inputs)
    assert operators[kernel] == 1 and "Transpose" not in operators
    assert_close(rows, ours["output_0"], 1e-6)
    assert decibels(scores, ours["output_1"]) > 35
    again = octavo.compile(path, recipe="source")
    assert_same_bits(again.run(inputs), ours)


def test_a_table_of_8_bit_floats_gives_a_valid_file(tmp_path):
    inputs, path = {"input": np.arange(6).reshape(2, 3)}, tmp_path / "model.onnx"
    recipe = octavo.Recipe("float", [{"family": "embedding", "weight": "float8_e4m3:channel"}])
    model = octavo.compile(torch.nn.Embedding(20, 8), inputs, recipe=recipe)
    model.export(path, to="onnx", quiet=True)
    onnx.checker.check_model(path, full_check=True)
    assert_close(in_runtime(path, inputs)[0][0], model.run(inputs)["output"])


class Reshaping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(64, 32), torch.nn.Linear(16, 8, bias=False)

    def forward(self, x):
        return self.second(self.first(x).reshape(-1, 2, 16).relu())


X = noise("x", 9, 64)


@pytest.fixture(scope="module")
def stack():
    return octavo.compile(Reshaping(), (torch.from_numpy(X),), recipe="float")


@pytest.mark.parametrize(
    ("weight", "activation"),
    [
        ("int8:channel", "int8:tensor:static"),
        ("int8:tensor", "uint8:tensor:static"),
        ("uint8:channel", "int6:tensor:static"),
        ("int8:channel", "int8:channel:static"),
        ("int8:channel", "uint8:tensor"),
        ("int8:channel", "int8:token"),
        ("uint4:group16", "int8:group16"),
        ("float8_e4m3:channel", "float8_e4m3:tensor:static"),
        ("float8_e5m2", "float8_e5m2:token"),
        ("mxfp4", "float16"),
    ],
)
@pytest.mark.parametrize("signed_weights", [False, True])
def test_formats(stack, tmp_path, weight, activation, signed_weights):
    recipe = octavo.Recipe("float", [{"family": "linear", "weight": weight, "input": activation}])
    model, path = requantized(stack, recipe, [{"x": X}]), tmp_path / "model.onnx"
    report = model.export(path, to="onnx", quiet=True, signed_weights=signed_weights)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in types:
            assert types[node.input[2]] == types[node.input[0]]
        assert node.op_type != "QuantizeLinear" or types[node.input[2]] != onnx.TensorProto.INT32
    # Fused, signed weights may saturate on this CPU, as the report says.
    for optimized in [False] + [True] * (not signed_weights):
        assert decibels(in_runtime(path, {"x": X}, optimized)[0][0], model.run({"x": X})["output"]) > 38
    assert not weight.startswith("int") or ("without VNNI" in str(report)) == signed_weights


@pytest.mark.parametrize("activations", ["uint8:tensor:static", "int8:tensor:static"])
def test_zero_points_have_their_tensors_type_around_a_bias_and_a_reshape(tmp_path, activations):
    module = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Unflatten(1, (2, 16)), torch.nn.Linear(16, 16))
    recipe = octavo.Recipe("int8-static", [octavo.Rule(family="linear", input=activations)])
    model, path = octavo.compile(module, (torch.from_numpy(X),), recipe=recipe, calibration=[(X,)]), tmp_path / "m.onnx"
    model.export(path, to="onnx", quiet=True)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    zero_points = {types[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"}
    assert zero_points and zero_points <= {onnx.TensorProto.INT8, onnx.TensorProto.UINT8}
    for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        assert (
            decibels(onnxruntime.InferenceSession(path, options).run(None, {"input": X})[0], model.run((X,))["output"])
            > 35
        )


@pytest.mark.parametrize("size", [1e-9, 1e-42])
def test_a_tiny_weight_does_not_lose_its_bias(tmp_path, size):
    layer = torch.nn.Linear(64, 8)
    layer.weight.data[0], layer.bias.data[0] = size, 3
    model = octavo.compile(layer, (torch.from_numpy(X),), recipe="int8-static", calibration=[(X,)])
    model.export(tmp_path / "model.onnx", to="onnx", quiet=True)
    assert in_runtime(tmp_path / "model.onnx", {"input": X})[0][0][:, 0] == pytest.approx(3)


def test_nodes_inputs_and_outputs_carry_pytorchs_keys(tagger, tmp_path):
    tagger.export(tmp_path / "model.textproto", to="onnx", quiet=True)
    text, graph = (tmp_path / "model.textproto").read_text(), onnx.load(tmp_path / "model.textproto").graph
    assert "site-packages" not in text and str(tmp_path) not in text

    def notes(entry):
        return {pair.key.rpartition(".")[2]: pair.value for pair in entry.metadata_props}

    assert all(
        notes(node).keys() >= {"namespace", "class_hierarchy", "name_scopes", "fx_node", "stack_trace"}
        for node in graph.node
    )
    head = notes(next(node for node in graph.node if node.name == "classifier/MatMul"))
    assert head["namespace"].endswith(
        "BertForTokenClassification/classifier: torch.nn.modules.linear.Linear/linear_12: aten.linear.default"
    )
    assert head["name_scopes"] == "['', 'classifier', 'linear_12']" and "modeling_bert.py" in head["stack_trace"]
    assert (notes(graph.input[0])["kind"], notes(graph.output[0])["kind"]) == ("USER_INPUT", "USER_OUTPUT")
    assert any(notes(value).get("kind") == "PARAMETER" for value in graph.value_info)


def test_large_weights_go_in_a_file_that_moves_with_the_folder(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_MOST_INLINE_BYTES", 1000)
    (tmp_path / "here").mkdir()
    assert "model.onnx.data" in str(stack.export(tmp_path / "here" / "model.onnx", to="onnx", quiet=True))
    path = shutil.move(tmp_path / "here", tmp_path / "there") / "model.onnx"
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert_close(onnxruntime.InferenceSession(path).run(None, {"x": X})[0], stack.run({"x": X})["output"])
    assert_close(octavo.compile(path, recipe="float").run({"x": X})["output"], stack.run({"x": X})["output"])


def test_what_onnx_cannot_say_is_refused_with_a_recipe(stack, tmp_path):
    with pytest.raises(octavo.OctavoError, match=r"'first'.*input is .*recipe .int8"):
        requantized(stack, octavo.Recipe("BASIC"), [{"x": X}]).export(tmp_path / "model.onnx", to="onnx")
    with pytest.raises(octavo.OctavoError, match="unknown option for onnx"):
        stack.export(tmp_path / "model.onnx", to="onnx", max_batch=2)
    assert not list(tmp_path.iterdir())


def test_the_command_writes_the_tokenizer_and_pooling_beside_the_model(embedder_file, embedder, cli, tmp_path):
    printed = cli("export", embedder_file, "--to", "onnx", "-o", tmp_path / "model.onnx", "--unsigned-weights").out
    assert "every CPU" in printed and "ONNX Runtime against Octavo" in printed
    again = octavo.compile(tmp_path / "model.onnx")
    assert_same_bits(*(np.stack(model.predict(tiny.TEXTS, prompt_name="query")) for model in (again, embedder)))
