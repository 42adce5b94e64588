"""Modules that torchao or torch.ao has quantized, against what those modules compute."""

import copy

import pytest
import tiny
import torch
import torchao.quantization as ao
from checks import decibels, padded_tokens, plan_of, run_torch
from torch import nn
from torch.ao import quantization as eager
from torch.ao.quantization import quantize_fx
from torchao.quantization import qat

import octavo

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(24, 64, generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(4, 3, 10, 10, generator=torch.Generator().manual_seed(0))
INT4 = {"weight_dtype": torch.int4, "weight_granularity": ao.PerGroup(32)}
CONFIGS = {
    "int8 weights": lambda: ao.Int8WeightOnlyConfig(),
    "int8": lambda: ao.Int8DynamicActivationInt8WeightConfig(),
    "float8 weights": lambda: ao.Float8WeightOnlyConfig(),
    "int4 weights": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int3 with zero points": lambda: ao.IntxWeightOnlyConfig(torch.int3, ao.PerGroup(16), ao.MappingType.ASYMMETRIC),
    "int8 by int4": lambda: ao.Int8DynamicActivationIntxWeightConfig(**INT4),
    "QAT": lambda: qat.QATConfig(ao.Int8DynamicActivationIntxWeightConfig(**INT4), step="prepare"),
    "QAT of weights": lambda: qat.QATConfig(weight_config=qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)),
    "QAT in float8": lambda: qat.QATConfig(ao.Float8DynamicActivationFloat8WeightConfig(), step="prepare"),
    "QAT in int4": lambda: qat.QATConfig(ao.Int4WeightOnlyConfig(group_size=32), step="prepare"),
}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)).eval()


def convolutions():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 40)
    return nn.Sequential(eager.QuantStub(), *layers, eager.DeQuantStub()).eval()


@torch.no_grad()
def assert_kept(module, source, x, margin=10):
    """The compiled model is far nearer to the quantized module than that is to its source, and compare agrees."""
    state = copy.deepcopy(module)
    model = octavo.compile(module, (x,))
    theirs, exact = module(x).float().numpy(), source(x).numpy()
    assert (state(x).float().numpy() == theirs).all()
    assert model.recipe.base == "source" and model.graph.codes
    assert decibels(model.run(x)["output"], theirs) > decibels(theirs, exact) + margin
    report = octavo.compare(source, module, [x])
    assert report.sqnr == pytest.approx(decibels(theirs, exact), abs=1) and report.layers
    return model


@pytest.mark.parametrize("name", CONFIGS)
def test_torchao_configs(name):
    module = mlp()
    ao.quantize_(module, CONFIGS[name]())
    # Its symmetric activations have steps of absmax / 127.5, and ours of absmax / 127, so only the weights agree.
    model = assert_kept(module, mlp(), X, -1 if name == "int8" else 10)
    if name in ("int8", "int8 by int4", "QAT"):
        assert all(step.native for step in plan_of(model).steps)


def test_a_transformer_in_bfloat16_with_a_quantized_table():
    source, inputs = tiny.model(hidden_size=96, intermediate_size=128), padded_tokens([7, 4])
    module = copy.deepcopy(source).bfloat16()
    ao.quantize_(module, CONFIGS["int4 weights"](), lambda part, _: isinstance(part, nn.Linear | nn.Embedding))
    theirs = run_torch(module, inputs).last_hidden_state.float().numpy()[0]
    ours = octavo.compile(module, inputs).run(inputs)["last_hidden_state"][0]
    assert decibels(ours, theirs) > decibels(theirs, run_torch(source, inputs).last_hidden_state[0]) + 10


def test_another_recipe_starts_from_the_rounded_weights():
    module = mlp()
    ao.quantize_(module, CONFIGS["int4 weights"]())
    assert decibels(octavo.compile(module, (X,), recipe="float").run(X)["output"], module(X).detach()) > 100


def test_a_module_prepared_by_pt2e():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e import disable_observer, quantize_pt2e

    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(is_qat=True))
    module = quantize_pt2e.prepare_qat_pt2e(torch.export.export(mlp(), (X,)).module(), quantizer)
    module(X)
    ours = octavo.compile(module.apply(disable_observer), (X,)).run(X)["output"]
    assert octavo.compare(mlp(), module, [X]).sqnr == pytest.approx(
        decibels(module(X).detach().numpy(), mlp()(X).detach()), abs=1
    )
    assert decibels(ours, quantize_pt2e.convert_pt2e(module)(X).detach()) > 50


def in_eager_mode(trains):
    module = convolutions().train(trains)
    module.qconfig = (eager.get_default_qat_qconfig if trains else eager.get_default_qconfig)("x86")
    module = (eager.fuse_modules_qat if trains else eager.fuse_modules)(module, [["1", "2", "3"]])
    return (eager.prepare_qat if trains else eager.prepare)(module)


def in_fx(trains):
    mapping = (eager.get_default_qat_qconfig_mapping if trains else eager.get_default_qconfig_mapping)("x86")
    prepare = quantize_fx.prepare_qat_fx if trains else quantize_fx.prepare_fx
    return prepare(convolutions().train(trains), mapping, (IMAGES,))


@pytest.mark.parametrize("trains", [False, True], ids=["converted", "prepared for QAT"])
@pytest.mark.parametrize(("prepare", "convert"), [(in_eager_mode, eager.convert), (in_fx, quantize_fx.convert_fx)])
def test_torch_ao_static_modules(prepare, convert, trains):
    module = prepare(trains).eval()
    module(IMAGES)
    assert_kept(module.apply(eager.disable_observer) if trains else convert(module), convolutions(), IMAGES)


def test_torch_ao_dynamic_modules():
    assert_kept(eager.quantize_dynamic(mlp()), mlp(), X)
    source, inputs = tiny.model(), padded_tokens([7, 7])
    module = eager.quantize_dynamic(source, {nn.Linear})
    theirs = run_torch(module, inputs).last_hidden_state.numpy()
    ours = octavo.compile(module, inputs).run(inputs)["last_hidden_state"]
    assert decibels(ours, theirs) > decibels(theirs, run_torch(source, inputs).last_hidden_state) + 10


def test_a_module_that_has_seen_no_data_is_refused():
    with pytest.raises(octavo.OctavoError, match="no range yet"):
        octavo.compile(in_eager_mode(True).eval(), (IMAGES,))
