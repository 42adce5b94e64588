"""Modules that torch.ao has changed, which are observed through hooks, and what is known of PyTorch's operators."""

import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
from checks import decibels, padded_tokens
from debugging.faults import batches
from layers.nets import Call, MobileNet, ResNet, images
from torch import nn
from torch.ao import quantization as ao
from torch.ao.ns.fx import mappings
from torch.ao.quantization import quantize_fx

import octavo

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = batches(4, (8, 3, 8, 8))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.quant, self.dequant, self.skip = ao.QuantStub(), ao.DeQuantStub(), nn.quantized.FloatFunctional()
        self.conv, self.bn, self.relu = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        self.inner, self.pool = nn.Conv2d(8, 8, 1), nn.MaxPool2d(2)
        self.fc, self.act, self.head = nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 10)
        self.bn.running_mean.normal_()
        self.bn.running_var.uniform_(0.1, 2)

    def forward(self, x):
        x = self.relu(self.bn(self.conv(self.quant(x))))
        x = self.pool(self.skip.add(self.inner(x), x)).flatten(1)
        return self.dequant(self.head(self.act(self.fc(x))))


def calibrated(module):
    for x in IMAGES:
        module(x)
    return module.eval()


def eager(net, stage):
    groups = [["conv", "bn", "relu"], ["fc", "act"]]
    if stage.startswith("qat"):
        module = ao.fuse_modules_qat(net.train(), groups)
        module.qconfig = ao.get_default_qat_qconfig()
        module = ao.prepare_qat(module).eval()
        return module if stage == "qat, not calibrated" else calibrated(module)
    module = ao.fuse_modules(net, groups)
    module.qconfig = ao.get_default_qconfig()
    return module if stage == "fused" else ao.convert(calibrated(ao.prepare(module)))


def traced(net, stage):
    if stage == "qat":
        return calibrated(
            quantize_fx.prepare_qat_fx(net.train(), ao.get_default_qat_qconfig_mapping(), (IMAGES[0],)).eval()
        )
    mapping = (
        ao.get_default_qconfig_mapping()
        if stage == "static"
        else ao.QConfigMapping().set_global(ao.default_dynamic_qconfig)
    )
    return quantize_fx.convert_fx(calibrated(quantize_fx.prepare_fx(net, mapping, (IMAGES[0],))))


FORMS = {
    **{
        f"eager {own}": lambda net, own=own: eager(net, own)
        for own in ("fused", "static", "qat", "qat, not calibrated")
    },
    **{f"fx {own}": lambda net, own=own: traced(net, own) for own in ("static", "dynamic", "qat")},
    "eager dynamic": ao.quantize_dynamic,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_layer_is_matched_where_it_means_the_same(form):
    net = Net().eval()
    changed = FORMS[form](copy.deepcopy(net))
    before = copy.deepcopy(changed.state_dict())
    report = octavo.compare(net, changed, IMAGES)
    assert not report.unmatched and min(layer.own_sqnr for layer in report.layers) > 22
    assert [layer.module for layer in report.layers if (layer.weight_sqnr or 0) > 35 and layer.op != "batch_norm"] == [
        "conv",
        "inner",
        "fc",
        "head",
    ]
    assert "dynamic" in form or report.layers[0].includes == ["batch_norm", "relu"]
    assert (report.culprits[0].own_sqnr > 100) == (form == "eager fused")
    assert str(changed.state_dict()) == str(before)
    if "qat" not in form:
        with torch.no_grad():
            expected, found = (torch.cat(list(map(own, IMAGES))).numpy() for own in (net, changed))
        assert min(report.sqnr, 100) == pytest.approx(min(decibels(found, expected), 100), abs=0.01)


@pytest.mark.parametrize("make", [eager, traced])
@pytest.mark.parametrize("path", ["conv", "inner", "fc"])
def test_a_clipped_range_is_ranked_first(make, path):
    net = Net().eval()
    quantized = make(copy.deepcopy(net), "static")
    getattr(quantized, path).scale /= 5
    worst = octavo.compare(net, quantized, IMAGES).culprits[0]
    assert worst.module == path and worst.clipped > 0.02 and "clips" in worst.cause


@pytest.mark.skipif(torch.backends.quantized.engine == "qnnpack", reason="its kernels take all 8 bits on every CPU")
def test_a_layer_that_was_calibrated_for_7_bits_is_never_given_8():
    """Without VNNI, PyTorch adds pairs of products in 16 bits. Only inputs up to 127 are sure not to saturate."""
    net = Net().eval()
    quantized, highest = eager(copy.deepcopy(net), "static"), []
    quantized.skip.scale *= 1.1  # so that the model's own values stay well within 7 bits
    quantized.fc.register_forward_pre_hook(lambda _, inputs: highest.append(int(inputs[0].int_repr().max())))
    octavo.compare(net, quantized, IMAGES)
    assert 100 < max(highest) <= 127


@pytest.mark.slow
def test_a_dynamically_quantized_bert_on_text_and_against_a_compiled_model(folders):
    quantized = ao.quantize_dynamic(tiny.model())
    for reference, data in (
        (tiny.model(), [padded_tokens([9, 4])]),
        (folders.folder("base"), tiny.TEXTS[:3]),
        (folders.compiled("base"), tiny.TEXTS[:3]),
    ):
        report = octavo.compare(reference, quantized, data)
        assert {"gelu", "attention", "norm", "add", "embedding"} < {layer.op for layer in report.layers}
        assert [20 < layer.own_sqnr < 60 for layer in report.layers] == [own.op == "linear" for own in report.layers]
        assert not report.unmatched


def test_a_dynamically_quantized_lstm():
    module = nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 16, batch_first=True)).eval()
    report = octavo.compare(module, ao.quantize_dynamic(module), batches(2, (3, 5, 8)))
    assert [(layer.op, 30 < layer.weight_sqnr < 60, 20 < layer.own_sqnr < 70) for layer in report.layers] == [
        ("linear", True, True),
        ("lstm", True, True),
    ]


def test_a_recurrent_layer_is_priced_through_its_last_state():
    torch.manual_seed(0)
    gru, head = nn.GRU(8, 16, batch_first=True), nn.Linear(16, 4)
    module = Call(lambda x: None, nn.ModuleList([gru, head]))
    module.forward = lambda x: head(gru(x)[1][-1])
    other = copy.deepcopy(gru)
    other.weight_hh_l0.data *= 1.5
    changed = Call(lambda x: None, nn.ModuleList([other, head, ao.MinMaxObserver()]))
    changed.forward = lambda x: head(other(x)[1][-1])
    report = octavo.compare(module, changed, batches(2, (3, 5, 8)))
    assert report.culprits[0].op == "gru" and report.culprits[0].output_sqnr == pytest.approx(report.sqnr, abs=0.1)


def test_what_goes_wrong_between_layers_counts_toward_the_next_or_is_said_to_be_unexplained():
    first, last = nn.Linear(32, 32), nn.Linear(32, 32)
    module = nn.Sequential(first, nn.GELU(), last, nn.Identity())
    swapped = ao.quantize_dynamic(nn.Sequential(first, nn.ReLU(), last))
    worst = octavo.compare(module, swapped, batches(2)).culprits[0]
    assert worst.module == "2" and worst.share > 0.95
    doubled = ao.quantize_dynamic(nn.Sequential(first, nn.GELU(), last, Call(lambda x: 2 * x)))
    assert "explain little" in octavo.compare(module, doubled, [(x, 0) for x in batches(2)]).verdict
    assert (
        "input is rounded to uint7" in octavo.compare(module, ao.quantize_dynamic(module), batches(2)).culprits[0].cause
    )
    with pytest.raises(octavo.OctavoError, match="TorchScript"):
        octavo.compare(module, torch.jit.trace(module, batches(1)[0]), batches(1))


def test_a_clipped_range_in_a_stub_counts_toward_the_first_layer():
    net = Net().eval()
    prepared = eager(copy.deepcopy(net), "qat")
    prepared.quant.activation_post_process.scale /= 5
    prepared.quant.activation_post_process.activation_post_process.min_val /= 5
    prepared.quant.activation_post_process.activation_post_process.max_val /= 5
    worst = octavo.compare(net, prepared, IMAGES).culprits[0]
    assert worst.module == "conv" and "input" in worst.cause and "clips" in worst.cause


@pytest.mark.parametrize("net", [ResNet, MobileNet])
def test_a_compiled_net_against_its_source_and_under_hooks(net):
    module = net().eval()
    model = octavo.compile(module, (images(2),), calibration=[images(8)])
    for reference in (module, nn.Sequential(module, ao.MinMaxObserver())):
        report = octavo.compare(reference, model, [images(2)])
        assert not report.unmatched and min(layer.own_sqnr for layer in report.layers) > 25
        assert all(layer.weight_sqnr > 35 for layer in report.layers if layer.op == "conv")


def test_every_operator_of_the_numeric_suite_is_known():
    for related in mappings.get_base_name_to_sets_of_related_ops().values():
        found = {octavo.ops.family(op) for op in related if op is not None}
        assert len(found) == 1 and None not in found, related
    kinds = {}
    for name, ops in mappings.get_node_type_to_io_type_map().items():
        for op in ops:
            kinds.setdefault(op, set()).add({"fp32": "float", "int8": "integer"}.get(name.split("type_")[1], "either"))
    assert {op: octavo.ops.io_type(op) for op, own in kinds.items() if octavo.ops.io_type(op) not in own} == {}
    assert all(op in octavo.ops.unmatchable for ops in mappings.get_unmatchable_types_map().values() for op in ops)
    apart = [nn.Linear, nn.Conv2d, nn.ConvTranspose2d, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, torch.add, torch.mul]
    assert len(set(map(octavo.ops.family, apart))) == len(apart)
    assert [octavo.ops.family(op) for op in (F.linear, F.layer_norm, "gelu_tanh", print)] == [
        "linear",
        "norm",
        "gelu",
        None,
    ]


@pytest.mark.parametrize("quantize", [False, True])
def test_a_registered_operator_is_one_layer_of_its_family(quantize):
    class Swish(nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(1.3 * x)

    class Rough(nn.Module):
        def forward(self, x):
            return x * (x / 3 + 0.5).clamp(0, 1)

    assert octavo.ops.family(Swish) is None
    octavo.ops.register(Swish)
    octavo.ops.register(Rough, related_to=Swish)
    first, last = nn.Linear(32, 32), nn.Linear(32, 32)
    other = nn.Sequential(first, Rough(), last)
    report = octavo.compare(
        nn.Sequential(first, Swish(), last), ao.quantize_dynamic(other) if quantize else other, batches(2)
    )
    assert [layer.op for layer in report.layers] == ["linear", "Swish", "linear"] and report.culprits[0].op == "Swish"
    with pytest.raises(octavo.OctavoError, match="not a known operator"):
        octavo.ops.register(Rough, related_to=print)
