import json

import numpy as np
import pytest
import tiny
import torch
from checks import decibels, padded_tokens
from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.runtime import Runtime
from graphs import noise
from layers.nets import Call, ResNet, TiedTable, images

import octavo
from octavo.interop.executorch.limits import size_limits
from octavo.storage.task_settings import TaskSettings
from octavo.support import system

pytestmark = pytest.mark.filterwarnings("ignore")
X = noise("x", 6, 48)


def in_runtime(path, *arrays):
    program = Runtime.get().load_program(path)
    return program.load_method("forward").execute(list(map(torch.tensor, arrays)))[0].numpy()


@pytest.fixture
def delegated_layers(monkeypatch):
    """Each linear layer and convolution of XNNPACK's own graphs: its bounds, and its bias's type if it has one."""
    found, serialize = [], xnnpack_preprocess.serialize_xnnpack_binary

    def record(graph, *rest):
        tensors = [getattr(value.xvalue_union, "tensor_value", value.xvalue_union) for value in graph.xvalues]
        types = {tensor.id_out: tensor.datatype for tensor in tensors}
        for node in graph.xnodes:
            if isinstance(node.xnode_union, schema.XNNFullyConnected | schema.XNNConv2d | schema.XNNDepthwiseConv2d):
                bounds = node.output_min_max and (
                    float(node.output_min_max.output_min),
                    float(node.output_min_max.output_max),
                )
                found.append((bounds, types.get(node.xnode_union.bias_id)))
        return serialize(graph, *rest)

    monkeypatch.setattr(xnnpack_preprocess, "serialize_xnnpack_binary", record)
    return found


@pytest.mark.parametrize("recipe", ["int8", "int8-static", "int4", "int8-float16", "float16"])
def test_the_delegates_own_graph_has_the_bounds_and_the_biases(tmp_path, delegated_layers, recipe):
    torch.manual_seed(0)
    linear = torch.nn.Linear
    layers = torch.nn.Sequential(
        linear(48, 64), torch.nn.ReLU(), linear(64, 64), torch.nn.Hardtanh(-0.3, 0.5), linear(64, 40, bias=False)
    )
    model = octavo.compile(
        layers, (torch.from_numpy(X),), recipe=recipe, calibration=[(X,)] if "static" in recipe else None
    )
    report = model.export(tmp_path / "m.pte", to="executorch", quiet=True, data=[(X,)])
    assert "3 of its 3 linear layers" in str(report) and report.sqnr > 30
    assert decibels(in_runtime(tmp_path / "m.pte", X[:1]), model.run((X[:1],))["output"]) > 28

    bounds, biases = zip(*delegated_layers, strict=True)
    types = schema.XNNDatatype
    wanted = {"int8-static": types.xnn_datatype_qcint32, "float16": types.xnn_datatype_fp16}.get(
        recipe, types.xnn_datatype_fp32
    )
    assert biases[:2] == (wanted, wanted) and (biases[2] is None or "static" in recipe)
    assert bounds == ((0, np.inf), pytest.approx((-0.3, 0.5), abs=1e-3), None)


@pytest.mark.parametrize(("recipe", "calibrates"), [("int8", True), ("int8", False), ("float16", False)])
def test_convolutions_are_delegated_with_their_bounds(tmp_path, delegated_layers, recipe, calibrates):
    torch.manual_seed(0)
    conv, x = torch.nn.Conv2d, images(4, 12)
    layers = torch.nn.Sequential(
        conv(3, 16, 3, 2, 1), torch.nn.ReLU(), conv(16, 16, 3, groups=16), torch.nn.ReLU6(), conv(16, 8, 1, bias=False)
    )
    model = octavo.compile(layers, (x,), recipe=recipe, calibration=[x] if calibrates else None)
    report = model.export(tmp_path / "m.pte", to="executorch", quiet=True, data=[x])
    assert "3 of its 3 convolutions" in str(report) and report.sqnr > 30
    bounds, biases = zip(*delegated_layers, strict=True)
    assert bounds == ((0, np.inf), (0, 6), None)
    assert (biases[0] == schema.XNNDatatype.xnn_datatype_qcint32) == calibrates


def test_a_convolution_that_is_padded_on_one_side_is_delegated(tmp_path):
    torch.manual_seed(0)
    nn, x = torch.nn, images(4, 12)
    layers = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(16, 16, 3, 2))
    model = octavo.compile(layers, (x,), calibration=[x])
    report = model.export(tmp_path / "m.pte", to="executorch", quiet=True, data=[x])
    assert "2 of its 2 convolutions" in str(report) and report.sqnr > 30


@pytest.mark.slow
def test_a_residual_net_is_delegated(tmp_path):
    model = octavo.compile(ResNet().eval(), (images(2),), calibration=[images(16)])
    report = model.export(tmp_path / "m.pte", to="executorch", quiet=True, data=[images(2)])
    assert "6 of its 6 convolutions" in str(report) and report.sqnr > 30


def test_inputs_past_the_planned_memory_are_not_run(tmp_path):
    sizes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("steps")}
    model = octavo.compile(torch.nn.Linear(8, 8), (torch.ones(2, 3, 8),), dynamic_shapes=(sizes,))
    report = model.export(tmp_path / "new" / "m.pte", to="executorch", quiet=True, data=[torch.ones(1, 600, 8)])
    assert "rows up to 8" in str(report) and "steps = 600" in report.not_run


@pytest.fixture(scope="module")
def tied():
    ids, axes = torch.tensor([[5, 6, 7]] * 2), {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    recipe = octavo.Recipe("int4", [{"family": ["linear", "embedding"], "weight": "int4:group32:bfloat16"}])
    return octavo.compile(TiedTable(width=63), (ids,), recipe=recipe, dynamic_shapes=(axes,))


def test_a_4_bit_table_takes_4_bits_and_a_flag_sets_the_longest_input(tied, cli, tmp_path):
    tied.save(tmp_path / "m.octavo")
    printed = cli("export", tmp_path / "m.octavo", "--to", "executorch", "-o", tmp_path / "m.pte", "--max-length", 600)
    assert "tokens up to 600" in printed.out and "1 of its 1 linear layer" in printed.out
    assert (tmp_path / "m.pte").stat().st_size < 2 * TiedTable.ROWS * 64 * 5.5 / 8  # XNNPACK keeps a copy for the head
    ids = np.arange(600)[None] * 3
    np.testing.assert_allclose(in_runtime(tmp_path / "m.pte", ids), tied.run((ids,))["output_0"], rtol=1e-6)


@pytest.mark.parametrize(
    ("kept_tokens", "max_batch", "max_length", "expected"),
    [
        (None, None, None, (8, 512)),
        (2048, None, None, (8, 2048)),
        (8192, None, None, (1, 8192)),
        (8192, 4, None, (4, 8192)),
        (8192, None, 256, (8, 256)),
        (131072, None, None, (1, 8192)),
        (131072, None, 20000, (1, 20000)),
    ],
)
def test_the_longest_input_is_what_predict_keeps(tied, kept_tokens, max_batch, max_length, expected):
    limits = size_limits(tied.graph, TaskSettings(max_length=kept_tokens), max_batch, max_length)
    assert (limits["batch"], limits["tokens"]) == expected


def test_a_program_that_plans_too_much_memory_is_written_and_not_run(tmp_path, monkeypatch):
    model = octavo.compile(torch.nn.Linear(8, 8), (torch.ones(2, 8),))
    monkeypatch.setattr(system, "memory_bytes", lambda: 1 << 20)
    report = model.export(tmp_path / "m.pte", to="executorch", quiet=True, max_batch=100_000)
    assert "plans 6.4 MB" in str(report) and "memory" in report.not_run and (tmp_path / "m.pte").exists()
    with pytest.raises(octavo.OctavoError, match="max_length"):
        model.export(tmp_path / "m.pte", to="executorch", max_length=0)


@pytest.mark.slow
def test_an_encoder_takes_any_length_and_its_handles_name_modules(cli, tmp_path):
    built = tiny.model("ForSequenceClassification", num_hidden_layers=1)
    batches = [padded_tokens([1]), padded_tokens([tiny.POSITIONS, 9])]
    model = octavo.compile(built, tokenizer=tiny.tokenizer(), recipe="int8-static", calibration=[*tiny.TEXTS, *batches])
    model.save(tmp_path / "m.octavo")
    printed = cli("export", tmp_path / "m.octavo", "--to", "executorch", "-o", tmp_path / "m.pte", "--max-batch", 2).out
    assert "8 of its 8 linear layers" in printed and "8-bit cast from its stored range" in printed
    for inputs in batches:
        found = in_runtime(tmp_path / "m.pte", *inputs.values(), 0 * inputs["input_ids"])
        assert decibels(found, model.run(inputs)["logits"]) > 20
    modules = json.loads((tmp_path / "m.pte.handles.json").read_text()).values()
    assert {"bert.encoder.layer.0.intermediate.dense", "bert.embeddings.LayerNorm"} <= set(modules)


@pytest.mark.parametrize(
    ("slots", "message"),
    [({"weight": "int8:group16", "input": "uint8:token"}, "its weight is"), ({"input": "mxfp4"}, "its input is")],
)
def test_what_xnnpack_would_get_wrong_is_refused(tmp_path, slots, message):
    recipe = octavo.Recipe("float", [{"family": "linear", **slots}])
    model = octavo.compile(torch.nn.Sequential(torch.nn.Linear(48, 8)), (torch.from_numpy(X),), recipe=recipe)
    with pytest.raises(octavo.OctavoError, match=f"layer '0': {message}.*recipe"):
        model.export(tmp_path / "m.pte", to="executorch")


def test_a_program_that_the_runtime_has_no_kernel_for_is_reported_as_not_measured(tmp_path):
    module = Call(lambda x: x.scatter_reduce(1, (x > 0).long(), x, "amax"))
    model = octavo.compile(module, (X,), recipe="float", dynamic_shapes={})
    assert "may lack a kernel" in str(model.export(tmp_path / "m.pte", "executorch", quiet=True))


@pytest.mark.slow
def test_layers_of_different_widths_run(tmp_path):
    model = octavo.compile(tiny.without_heads_and_neurons(), tokenizer=tiny.tokenizer())
    model.export(tmp_path / "m.pte", to="executorch", quiet=True)
    inputs = padded_tokens([9, 4])
    inputs = {name: inputs.get(name, 0 * inputs["input_ids"]) for name in model.inputs}
    assert decibels(in_runtime(tmp_path / "m.pte", *inputs.values()), model.run(inputs)["logits"]) > 20
