"""Convolutions, pools and recurrent layers against PyTorch, and their kernels against each other."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import assert_close, assert_same_bits, decibels, plan_of
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layers.nets import Call, MobileNet, ResNet, images
from torch import nn
from torch.export import Dim

import octavo
from octavo.graph.interpreter import interpret
from octavo.inspection.describe import emulated_layers
from octavo.model import entry_of
from octavo.runtime import Engine
from octavo.runtime.cpu import usable_isas


def outputs_of(module, *inputs):
    with torch.no_grad():
        return torch.utils._pytree.tree_leaves(module(*inputs))


def check(module, *inputs, recipes=("float", "int8"), **options):
    """Right in float, 28 dB in int8, wholly native, and with the same bits on each instruction set."""
    expected = outputs_of(module.eval(), *inputs)
    for recipe in recipes:
        model = octavo.compile(module, inputs, recipe=recipe, **options)
        found = model.run(inputs)
        assert all(step.native for step in plan_of(model).steps)
        for ours, theirs in zip(found.values(), expected, strict=True):
            if recipe == "float":
                assert_close(ours, theirs)
            else:
                assert decibels(ours, theirs.numpy()) > 28
        for isa in usable_isas()[1:]:
            for name, array in Engine(model.graph, 3, isa).plan().run(inputs).items():
                assert_same_bits(array, found[name])
    return model


@st.composite
def windows(draw):
    axes = draw(st.integers(1, 3))

    def each(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(axes))

    torch.manual_seed(draw(st.integers(0, 99)))
    return axes, each(7, 7 + 8 // axes), each(1, 3), each(1, 3), each(0, 2), each(1, 2)


CHANNELS = st.sampled_from([(3, 8, 1), (16, 70, 1), (6, 6, 6), (80, 80, 80), (4, 8, 4), (32, 160, 2), (24, 12, 3)])


@settings(max_examples=20)
@given(
    windows(), CHANNELS, st.booleans(), st.sampled_from(["zeros", "zeros", "same", "reflect", "replicate", "circular"])
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution(window, channels, bias, mode):
    (axes, shape, kernel, stride, padding, dilation), (inputs, outputs, groups) = window, channels
    placing = (1, "same", dilation, groups, bias) if mode == "same" else (stride, padding, dilation, groups, bias, mode)
    model = check(getattr(nn, f"Conv{axes}d")(inputs, outputs, kernel, *placing), torch.randn(2, inputs, *shape))
    assert any(step.kind.startswith("int8") for step in plan_of(model).steps)


@settings(max_examples=12)
@given(windows(), CHANNELS, st.booleans(), st.booleans())
def test_transposed_convolution(window, channels, bias, grows):
    (axes, shape, kernel, stride, padding, dilation), (inputs, outputs, groups) = window, channels
    extra = tuple((max(pair) - 1) * grows for pair in zip(stride, dilation, strict=True))
    layer = getattr(nn, f"ConvTranspose{axes}d")(
        inputs, outputs, kernel, stride, padding, extra, groups, bias, dilation
    )
    assert check(layer, torch.randn(2, inputs, *shape)).graph.codes


@settings(max_examples=25)
@given(windows(), st.booleans(), st.sampled_from(["max", "avg", "avg without padding", "avg by 3"]))
def test_pool(window, ceil_mode, kind):
    axes, shape, kernel, stride, padding, dilation = window
    padding = tuple(min(own, size // 2) for own, size in zip(padding, kernel, strict=True))
    assume(kind != "avg by 3" or axes > 1)
    options = {
        "max": {"dilation": dilation},
        "avg without padding": {"count_include_pad": False},
        "avg by 3": {"divisor_override": 3},
    }
    layer = getattr(nn, f"{kind[:3].title()}Pool{axes}d")(
        kernel, stride, padding, ceil_mode=ceil_mode, **options.get(kind, {})
    )
    check(layer, torch.randn(2, 5, *shape), recipes=["float"])


@settings(max_examples=12)
@given(windows(), st.sampled_from(["Avg", "Max"]), st.sampled_from([1, 2, 5]))
def test_adaptive_pool(window, kind, times):
    axes, shape, sizes, *_ = window
    check(
        getattr(nn, f"Adaptive{kind}Pool{axes}d")([size * times for size in sizes]),
        torch.randn(2, 3, *shape),
        recipes=["float"],
    )


def test_zeros_around_an_image_cost_no_step():
    torch.manual_seed(0)
    first = nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 8, 3, 2), nn.ReLU6()
    layers = nn.Sequential(*first, nn.ZeroPad2d((2, 0, 1, 3)), nn.Conv2d(8, 8, 3, padding=1, groups=8))
    model = check(layers, images(2, 12))
    assert not any(step.kind == "concat" for step in plan_of(model).steps)


def test_functional_forms_and_inputs_without_a_batch():
    weight, turned = torch.randn(6, 3, 3, 3), torch.randn(6, 2, 2, 2)
    layers = Call(
        lambda x: F.adaptive_avg_pool2d(
            F.conv_transpose2d(F.max_pool2d(F.conv2d(x, weight, stride=2), 2), turned, stride=2), (3, None)
        )
    )
    check(layers, torch.randn(2, 3, 17, 19))
    check(layers, torch.randn(3, 17, 19), dynamic_shapes=({},))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"batch_first": True}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "bias": False}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 9}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.GRU, {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.RNN, {"bidirectional": True}),
    ],
)
def test_recurrent_layers_from_a_given_state(kind, options):
    torch.manual_seed(0)
    layer, x = kind(12, 35, **options), torch.randn(3, 7, 12)
    state = torch.utils._pytree.tree_map(torch.detach, layer(x)[1])
    model = check(Call(lambda x: layer(x, state), layer), x, dynamic_shapes=({},))
    assert all("weight" in node.casts for node in model.graph.nodes_of("recurrent"))


@pytest.mark.parametrize("net", [ResNet, MobileNet])
def test_a_calibrated_net_stays_in_int8_between_its_convolutions(net):
    module, x = net().eval(), images(5)
    check(module, x)
    model = check(module, x, recipes=["int8"], calibration=[images(32, seed=1)])
    kinds = [step.kind for step in plan_of(model).steps]
    convolutions = [kind for kind in kinds if " conv " in kind]
    assert len(convolutions) == sum(isinstance(layer, nn.Conv2d) for layer in module.modules())
    assert all(kind.startswith("int8") for kind in convolutions) and any("residual" in kind for kind in kinds)
    assert not emulated_layers(model)
    assert net is MobileNet or kinds[: kinds.index("sum")] == [
        "quantize image",
        convolutions[0],
        "int8 max pool",
        *convolutions[1:],
    ]
    assert decibels(interpret(model.graph, {"x": x.numpy()})["output"], model.run((x,))["output"]) > 38


@pytest.mark.parametrize("calibration", [None, [images(8)]])
def test_an_image_depends_on_no_batch_mate_and_on_no_fusion(calibration):
    model = octavo.compile(ResNet().eval(), (images(2),), calibration=calibration)
    x = images(9)
    x[1] *= 50
    x[2, 0, 3, 3] = torch.nan
    found = model.run((x,))["output"]
    assert_same_bits(found[:1], model.run((x[:1],))["output"])
    assert np.isnan(found).all(axis=1).tolist() == [row == 2 for row in range(9)]
    every = entry_of(model).engine.plan({node.name: node.name for node in model.graph.nodes}).run((x[3:],))
    assert_same_bits(every[model.graph.outputs["output"]], found[3:])


def test_height_and_width_may_vary(tmp_path):
    module, sizes = ResNet().eval(), ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
    octavo.compile(module, (images(2, 40)[..., :36],), recipe="float", dynamic_shapes=sizes).save(
        tmp_path / "net.octavo"
    )
    model = octavo.load(tmp_path / "net.octavo")
    for x in (images(1, 33), images(3, 64)[..., :21]):
        assert_close(model.run((x,))["output"], module(x))


def test_the_bias_makes_up_for_rounded_weights():
    torch.manual_seed(0)
    layer, x = nn.Conv2d(32, 8, 3), images(4, channels=32) / 20 + 3
    coarse = octavo.Recipe("int8", [{"family": "conv", "weight": "int4"}])
    with_data, without = (
        octavo.compile(layer, (x,), recipe=coarse, calibration=own).run((x,))["output"] for own in ([x], None)
    )
    assert decibels(with_data, layer(x).detach()) > decibels(without, layer(x).detach()) + 15


def test_sine_cosine_and_power_are_native_and_right_to_the_last_place():
    x = torch.tensor([0.0, -0.0, 1e-20, 0.5, -3.1415927, 1.5707964, 77.7, 1e6, -3e15, 3e38, torch.inf, torch.nan])
    x = torch.cat([x, torch.randn(500, generator=torch.Generator().manual_seed(0)) * 9])
    functions = Call(lambda x: (x.sin(), x.cos(), x**1.7, x**-7.0, 1.3**x, (-2.0) ** x.round()))
    model = octavo.compile(functions, (x[12:],), recipe="float")
    assert all(step.native for step in plan_of(model).steps)
    single = {1.7: float(np.float32(1.7)), 1.3: float(np.float32(1.3))}
    wide = x.double()
    expected = wide.sin(), wide.cos(), wide ** single[1.7], wide**-7.0, single[1.3] ** wide, (-2.0) ** wide.round()
    for ours, theirs in zip(model.run((x,)).values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.float(), rtol=2e-7, atol=1e-44)
