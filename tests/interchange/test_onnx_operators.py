"""ONNX's operators where its node tests do not reach: dynamic sizes, constants, and what must be refused by name."""

import itertools

import numpy as np
import onnx
import pytest
from checks import assert_close
from graphs import noise
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnx_text import assert_agrees, graph_of, in_runtime, model_of, run_graph

import octavo
from octavo.interop.onnx.importer import arithmetic, operators

X = {"x": noise("x", 5, 6)}
DYNAMIC = {"x": ["n", "m"]}
QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Relu<slope = 0.1>(x)", 21, "attribute slope"),
        ("y = Attention<left_window_size = 1>(x, x, x)", 23, "attribute left_window_size"),
        ("y = LeakyRelu<alpha = 1>(x)", 21, "attribute alpha has the wrong type"),
        ('y = Gelu<approximate = "sigmoid">(x)', 21, "approximate='sigmoid'"),
        ("y = Relu(x, x)", 21, "2 inputs"),
        ("y = com.microsoft.Gelu<fast = 1>(x)", 21, "attribute fast=1"),
        ("y = com.microsoft.Gelu(x, x)", 21, "input number 2"),
        ("y = com.microsoft.MoE(x)", 21, "operator com.microsoft.MoE"),
        ("y = local.Relu(x)", 21, "domain local"),
        ("y = Relu(x)", 1000, "opset 1000"),
        ("y = Gelu(x)", 19, "opset 19 does not have"),
        ("y = Clip<min = 0.0>(x)", 10, "version 6"),
        ("t = Constant<value = bool {1}>() y = Dropout(x, , t)", 21, "training mode"),
        ("s = Shape(x) r = Unsqueeze(x, s) y = Relu(r)", 21, "axis 5"),
        ("y = Cast<to = 8>(x)", 21, "type STRING"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(body, opset, message):
    with pytest.raises(octavo.OctavoError, match=message):
        graph_of(model_of(body, X, opset=opset))


def test_an_attribute_that_a_translator_forgets_is_refused_unless_it_is_at_its_default(monkeypatch):
    monkeypatch.setitem(operators.OPERATORS, "Gemm", lambda v, c: arithmetic.matmul(v, *c.inputs[:2]))
    weight = {"w": noise("w", 6, 6)}
    assert_agrees("y = Gemm<alpha = 1.0>(x, w)", X, weight)
    for body, name in (("y = Gemm<alpha = 2.0>(x, w)", "attribute alpha=2.0"), ("y = Gemm(x, w, x)", "input C")):
        with pytest.raises(octavo.OctavoError, match=name):
            graph_of(model_of(body, X, weight))


def test_a_run_of_nodes_is_read_as_a_whole_only_with_the_attributes_that_it_assumes():
    table = {
        "t": np.arange(24, dtype=np.uint8).reshape(4, 6),
        "s": np.float32([1, 2, 3, 4, 5, 6]),
        "one": np.float32(2),
    }
    ids = {"i": np.array([1, 3, 0])}
    assert_agrees("g = Gather<axis = 1>(t, i) y = DequantizeLinear(g, one)", ids, table)
    assert_agrees("g = Gather(t, i) y = DequantizeLinear<axis = 1>(g, s)", ids, table)


@pytest.mark.parametrize(
    ("attributes", "fields"),
    [
        ("left_window_size = 2, is_causal = 1", (True, 2)),
        ("left_window_size = 2, right_window_size = 2", (False, 2)),
        ("left_window_size = 1, right_window_size = 3", (False, None)),
    ],
)
def test_attention_keeps_its_window(attributes, fields):
    inputs = {name: noise(name, 2, 2, 9, 4) for name in "qkv"}
    axes = dict.fromkeys(inputs, ("batch", 2, "tokens", 4))
    model = model_of(f"y = Attention<{attributes}>(q, k, v)", inputs, opset=25, axes=axes)
    graph = graph_of(model)
    assert_close(run_graph(graph, inputs)[0], ReferenceEvaluator(model).run(None, inputs)[0])
    assert [(node.attrs["causal"], node.attrs["window"]) for node in graph.nodes_of("attention")] == [fields]


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize(
    "name", ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT16", "BFLOAT16"]
)
def test_a_narrowing_cast_rounds_every_value_and_tie_under_any_recipe(name, saturate):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))
    with np.errstate(all="ignore"):
        x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)[None, ::2] * np.float32([[1], [1.37]])
        rounded = onnx.numpy_helper.saturate_cast(x, dtype) if saturate and dtype.itemsize == 1 else x.astype(dtype)
    body = f"n = CastLike<saturate = {saturate}>(x, like) y = Cast<to = 1>(n)"
    graph = graph_of(model_of(body, {"x": x}, {"like": np.zeros(1, dtype)}))
    assert not graph.has_casts
    np.testing.assert_array_equal(run_graph(graph, {"x": x})[0], rounded.astype(np.float32))


def test_an_output_of_8_bit_floats_is_judged_by_its_values(tmp_path):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
    model = model_of(f"y = Cast<to = {TensorProto.FLOAT8E4M3FN}>(x)", X)
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "m.onnx")
    found = octavo.compile(tmp_path / "m.onnx").run(X)["y"]
    np.testing.assert_array_equal(found, X["x"].astype(dtype).astype(np.float32))


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("name", ["INT8", "UINT8", "INT16", "UINT16", "INT32", "UINT32"])
def test_integers_wrap_around_in_a_narrow_type(name, is_constant):
    numbers = {"x": np.array([-(2**40) - 3, -129, -1, 0, 200, 256, 40_000, 2**31, 2**32 + 5])}
    doubled = "Identity(n)" if name == "INT32" else "Add(n, n)"
    body = f"n = Cast<to = {getattr(TensorProto, name)}>(x) d = {doubled} y = Cast<to = 7>(d)"
    assert_agrees(body, *(({}, numbers) if is_constant else (numbers, {})))


@pytest.mark.parametrize("is_constant", [False, True])
def test_quantizing_without_saturation_overflows_to_nan(is_constant):
    x = {"x": np.float32([-2000, -3.3, 0.01, 890, 1000])}
    scaling = {"s": np.float32(2), "z": np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN))}
    body = "q = QuantizeLinear<saturate = 0>(x, s, z) y = DequantizeLinear(q, s, z)"
    inputs, constants = ({}, x | scaling) if is_constant else (x, scaling)
    (found,) = run_graph(graph_of(model_of(body, inputs, constants)), inputs)
    np.testing.assert_array_equal(found, (x["x"] / 2).astype(scaling["z"].dtype).astype(np.float32) * 2)
    assert np.isnan(found[[0, -1]]).all()


@pytest.mark.parametrize("operator", ["Div", "Mod", "Mod<fmod = 1>"])
@pytest.mark.parametrize("divisor", [3, -4])
def test_division_of_constants_and_of_sizes_rounds_as_the_runtime_does(operator, divisor):
    constants = {"a": np.array([-7, 7, -8, 0]), "b": np.array([divisor]), "c": np.array([9, 2])}
    body = (
        f"s = Shape(x) m = Neg(s) e = Sub(s, c) all = Concat<axis = 0>(a, s, m, e) y = {operator}(all, b) "
        f"z = {operator}(a, b)"
    )
    for rows in (2, 13):
        assert_agrees(body, {"x": noise("x", rows, 7)}, constants, axes=DYNAMIC, outputs="y z")


def test_a_file_with_no_inputs_compiles(tmp_path):
    onnx.save(model_of("y = Mod<fmod = 1>(a, b)", {}, {"a": [-7], "b": [3]}), tmp_path / "m.onnx")
    assert octavo.compile(tmp_path / "m.onnx").run({})["y"].tolist() == [-1]


@QUICK
@given(
    st.sampled_from([*range(-8, 9), 2**62, -(2**62)]),
    st.sampled_from([*range(-8, 9), 2**62, -(2**62), 2**63 - 1]),
    st.sampled_from([-1, -2, -3]),
    st.sampled_from([DYNAMIC, None]),
)
def test_a_slice_runs_backwards(start, end, step, axes):
    constants = {"a": [start], "b": [end], "axis": [1], "step": [step]}
    assert_agrees("y = Slice(x, a, b, axis, step)", X, constants, axes=axes)


@pytest.mark.parametrize(
    ("method", "placing"),
    list(
        itertools.product(
            [
                'mode = "nearest"',
                *(f'nearest_mode = "{rounding}"' for rounding in ("floor", "ceil", "round_prefer_ceil")),
                'mode = "linear"',
                'mode = "linear", antialias = 1',
                'mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1',
            ],
            ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"],
        )
    ),
)
def test_resizing_axes_of_any_size(method, placing):
    x, axes = {"x": noise("x", 1, 2, 10, 7)}, {"x": ["n", 2, "h", "w"]}
    resize = f'y = Resize<{method}, coordinate_transformation_mode = "{placing}">'
    assert_agrees(resize + "(x, , s)", x, {"s": np.float32([1, 1, 0.7, 1.5])}, axes=axes)
    assert_agrees(resize + "(x, , , s)", x, {"s": [1, 2, 4, 12]}, axes=axes)


def test_a_size_scaled_through_floats_is_still_a_size():
    body = (
        "s = Shape(x) f = Cast<to = 1>(s) m = Mul(f, k) l = Floor(m) i = Cast<to = 7>(l) y = Resize(x, , , i) "
        "z = ConstantOfShape(i)"
    )
    model = model_of(body, X, {"k": np.float32([1, 0.7])}, axes=DYNAMIC, outputs="y z")
    graph = graph_of(model)
    for x in ({"x": noise("x", 2, length)} for length in (10, 33, 90)):
        for ours, theirs in zip(run_graph(graph, x), in_runtime(model, x), strict=True):
            assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("body", "shapes", "axes"),
    [
        ("y = Add(a, b)", [(3, 4), (3, 4)], [("n", "m"), ("p", "q")]),
        ("y = Add(a, b)", [(3, 4), (4,)], [(None, None), (None,)]),
        ("y = MatMul(a, b)", [(3, 4), (4, 5)], [(None, None), (None, None)]),
        ("y = Concat<axis = 1>(a, b)", [(2, 3, 4), (2, 5, 4)], [("a", "b", "c"), ("d", "e", "f")]),
        ('y = Einsum<equation = "ij,kj->ik">(a, b)', [(3, 4), (5, 4)], [("n", "m"), ("p", "q")]),
        ("y = Attention(a, b, b)", [(2, 2, 3, 4), (2, 2, 5, 4)], [("n", 2, "q", 4), ("m", 2, "k", 4)]),
        ("c = Conv(a, w) d = Conv(b, w) y = Sub(c, d)", [(2, 3, 6, 5)] * 2, [(None,) * 4] * 2),
    ],
)
def test_axes_with_different_names_or_none_are_joined_only_where_they_must_be(body, shapes, axes):
    inputs = {name: noise(name, *shape) for name, shape in zip("ab", shapes, strict=True)}
    assert_agrees(body, inputs, {"w": noise("w", 4, 3, 2, 2)}, opset=23, axes=dict(zip("ab", axes, strict=True)))


def test_an_images_dynamic_sides_are_fixed_by_its_table_of_positions():
    constants = {"w": noise("w", 5, 3, 4, 4), "flat": [0, 5, -1], "positions": noise("p", 1, 5, 36)}
    body = "c = Conv<strides = [4, 4]>(x, w) r = Reshape(c, flat) y = Add(r, positions)"
    axes = {"x": ["batch_size", "num_channels", "height", "width"]}
    assert_agrees(body, {"x": noise("x", 2, 3, 24, 24)}, constants, axes=axes)


def test_a_reshape_infers_its_last_size_beside_a_sum_of_sizes():
    body = "c = Concat<axis = 1>(x, x, w) s = Shape<end = 2>(c) t = Concat<axis = 0>(s, rest) y = Reshape(c, t)"
    constants = {"w": noise("w", 1, 1, 6), "rest": [2, -1]}
    graph = assert_agrees(body, {"x": noise("x", 1, 4, 6)}, constants, axes={"x": [1, "tokens", 6]})
    assert graph.types[graph.outputs["y"]].shape[2:] == (2, 3)


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scatter_nd_on_a_dynamic_input(reduction):
    constants = {"i": [[0, 1], [-1, 2]], "u": np.float32([7, -8])}
    assert_agrees(f'y = ScatterND<reduction = "{reduction}">(x, i, u)', X, constants, axes=DYNAMIC)


def test_a_files_functions_are_inlined_with_their_attributes():
    function = """<domain: "local", opset_import: ["": 21]>
        Leak<slope: float = 0.5>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    assert_agrees("h = local.Leak(x) y = local.Leak<slope = 3.0>(h)", X, functions=function, axes=DYNAMIC)


def test_a_branch_on_the_inputs_values_selects_its_result():
    branches = (
        "then_branch = t () => (float[n, m] a) { a = Neg(x) }, else_branch = e () => (float[n, m] b) { b = Exp(x) }"
    )
    for flag in (False, True):
        assert_agrees(f"y = If<{branches}>(c)", X | {"c": np.array(flag)}, axes=DYNAMIC)


@pytest.mark.parametrize(
    ("body", "functions"),
    [
        ("y = local.F(x)", '<domain: "local", opset_import: ["local": 1]> F(a) => (b) { b = local.F(a) }'),
        ("y = Loop<body = b (i, c, s) => (c, s) {}>(, , x)", ""),
    ],
)
def test_endless_functions_and_loops_meet_a_limit(monkeypatch, body, functions):
    monkeypatch.setattr("octavo.interop.onnx.importer.scope._MOST_VISITS", 500)
    with pytest.raises(octavo.OctavoError, match="Octavo's limit"):
        graph_of(model_of(body, X, functions=functions))
