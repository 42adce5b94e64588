"""Operators at their edges: composed functions at every magnitude, narrow dtypes, scatters and 0-d tensors."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from checks import assert_close, assert_same_bits
from graphs import native, with_inputs
from layers.nets import Call

import octavo
from octavo.interop.pytorch.importer.aten import HANDLERS

pytestmark = pytest.mark.filterwarnings("ignore")
RANDOM = np.random.default_rng(0)
EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, math.inf, -math.inf, math.nan]
MAGNITUDES = 10 ** RANDOM.uniform(-12, 12, 2000) * RANDOM.choice([-1, 1], 2000)
POINTS = np.concatenate([EDGES, MAGNITUDES, RANDOM.uniform(-1, 1, 1000), RANDOM.uniform(-12, 12, 1000)]).astype("f4")

# The absolute error that is allowed beside the relative one, for those that lose digits near a zero.
FUNCTIONS = {
    **dict.fromkeys(("atan", "asin", "acos", "tan", "sinh", "cosh", "asinh", "acosh", "atanh", "angle"), 1e-37),
    **dict.fromkeys(("erfc", "special_erfcx", "erfinv", "special_i0e", "special_i1e"), 1e-37),
    **dict.fromkeys(("lgamma", "digamma", "special_ndtri"), 5e-6),
}


def composed(name, **operands):
    builder = with_inputs(**operands)
    return native(builder, HANDLERS[name](builder, builder.types["x"], *operands), operands, "portable")


def in_double(name, *operands):
    return getattr(torch.ops.aten, name)(*(torch.from_numpy(x).double() for x in operands)).float().numpy()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_five_digits_at_every_magnitude(name):
    np.testing.assert_allclose(composed(name, x=POINTS), in_double(name, POINTS), 2e-5, FUNCTIONS[name])


@pytest.mark.parametrize("name", ["atan2", "hypot", "fmax", "fmin"])
def test_a_function_of_two_is_right_in_every_quadrant_and_on_its_edges(name):
    x, y = (np.ascontiguousarray(side) for side in np.meshgrid(POINTS[:60], POINTS[:60]))
    defined = ~(np.isnan(x) | np.isnan(y)) if name == "hypot" else ...  # C gives infinity for it beside a NaN
    np.testing.assert_allclose(composed(name, x=x, y=y)[defined], in_double(name, x, y)[defined], 1e-6)


def narrowings(x):
    whole = x.clamp(-1000, 1000).nan_to_num().long()
    halves = [x.half(), x.bfloat16(), x.half() * 0.1, x.half() + 0.1, x.half() < 0.1, x.bfloat16() * x.bfloat16()]
    return [y.float() for y in (*halves, whole.to(torch.uint8), whole.to(torch.int8) + 100)]


def test_narrow_dtypes_round_and_wrap_as_in_pytorch(tmp_path):
    x = torch.from_numpy(np.concatenate([POINTS, np.float32([0.1, 2049, 2051, 257, 259, 65519, 65520, 3e-8])]))
    model = octavo.compile(Call(narrowings), (torch.randn(5),), recipe="float")
    model.export(tmp_path / "model.onnx", "onnx", quiet=True)
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {model.inputs[0]: x.numpy()})
    for found in (model.run((x,)).values(), octavo.compiler_graph(model)(x), exported[:2]):
        for ours, theirs in zip(found, narrowings(x), strict=False):
            assert_same_bits(np.nan_to_num(ours), np.nan_to_num(theirs))


def scatters(x):
    places = torch.tensor([[2, 0, 2], [1, 1, 1]])
    reduced = [x.scatter_reduce(1, places, x.flip(1), name) for name in ("sum", "prod", "amax", "amin")]
    return [x.scatter(1, places, x * 2), *reduced]


def test_scatters_export_with_their_order(tmp_path):
    x = torch.randn(2, 3)
    model = octavo.compile(Call(scatters), (x,), recipe="float", dynamic_shapes={})
    model.export(tmp_path / "model.onnx", "onnx", quiet=True)
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {model.inputs[0]: x.numpy()})
    for found in (model.run((x,)).values(), octavo.compiler_graph(model)(x), exported):
        for ours, theirs in zip(found, scatters(x), strict=True):
            assert_same_bits(ours, theirs)


@pytest.mark.parametrize("place", [3, -1])
def test_a_scatter_outside_its_axis_is_an_error(place):
    operands = {"x": np.zeros(3, np.float32), "index": np.array([0, place]), "updates": np.ones(2, np.float32)}
    builder = with_inputs(**operands)
    with pytest.raises(octavo.OctavoError, match="outside an axis of 3"):
        native(builder, builder.emit("scatter", *operands, axis=0), operands, "portable")


def on_one_number(x):
    total = x.sum()
    along = [total.softmax(0), total.log_softmax(-1), total.cumsum(0), total.argmax(0), *total.sort(), *total.max(0)]
    return [*along, total.transpose(0, -1), total.t(), total.flip(0), total.logsumexp(0), total.squeeze(0)]


def composite_views(x):
    return [x.movedim(0, -1), x.ravel(), *x.tensor_split(2, 1), x.swapdims(0, 1), x.mH, torch.atleast_3d(x)]


@pytest.mark.parametrize("function", [on_one_number, composite_views])
def test_0d_tensors_and_composite_views_compile_with_nothing_else_to_decompose(function):
    model, x = octavo.compile(Call(function), (torch.randn(2, 3),), recipe="float"), torch.randn(5, 3)
    for ours, theirs in zip(model.run((x,)).values(), function(x), strict=True):
        assert_close(ours, theirs)
