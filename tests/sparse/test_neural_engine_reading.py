"""Small models written by hand, against the format's own formulas."""

import numpy as np
import pytest
import torch
import yaml
from checks import assert_close, decibels, kinds, plan_of
from graphs import codes, noise

import octavo

DTYPES = {"float32": "fp32", "int8": "s8", "int32": "s32"}


def operator(kind, inputs, outputs, **attrs):
    listed = {"input": {name: {} for name in inputs.split()}, "output": {name: {} for name in outputs.split()}}
    return {"type": kind, **listed, **({"attr": attrs} if attrs else {})}


def write(folder, inputs, constants, operators, outputs="y", change=lambda operators: None):
    data, records = bytearray(b"odd"), dict(inputs)
    for name, array in constants.items():
        array = np.atleast_1d(array if isinstance(array, np.ndarray) else np.float32(array))
        records[name] = {
            "dtype": DTYPES[array.dtype.name],
            "shape": [*array.shape],
            "location": [len(data), array.nbytes],
        }
        data += array.tobytes()
    named = {f"/block/op{index}": entry for index, entry in enumerate(operators)}
    whole = {
        "input_data": {"type": "Input", "output": records},
        **named,
        "output_data": operator("Output", outputs, ""),
    }
    change(whole)
    (folder / "conf.yaml").write_text(yaml.safe_dump({"model": {"name": "model", "operator": whole}}, sort_keys=False))
    (folder / "model.bin").write_bytes(data)
    return folder


ROWS = {"x": {"dtype": "fp32", "shape": [-1, 24]}}
X, WEIGHT, BIAS = noise("x", 7, 24), codes("w", 8, 24), noise("b", 8)
REACH = 0.5 + np.abs(noise("r", 8))


def quantized_layer(dialect, sparse, lowest, highest):
    per_code, per_weight = np.float32(255) / np.float32(highest - lowest), 127 / REACH
    compensated = BIAS + lowest * WEIGHT.sum(axis=1) / per_weight
    bias = (
        np.rint(compensated * per_code * per_weight).astype(np.int32) if dialect == "s32" else compensated.astype("f4")
    )
    constants = {
        "w": WEIGHT if sparse else WEIGHT.T.copy(),
        "b": bias,
        "lo": lowest,
        "hi": highest,
        "wlo": -REACH,
        "whi": REACH / 2,
    }
    layer = (
        [
            operator("Reorder", "q", "t", src_perm="0,1", dst_perm="1,0"),
            operator("InnerProduct", "w t b wlo whi lo hi", "u"),
            operator("Reorder", "u", "y", dst_perm="1, 0"),
        ]
        if sparse
        else [operator("InnerProduct", "q w b lo hi wlo whi", "y", src1_perm="1,0")]
    )
    sums = np.clip(np.rint((X - lowest) * per_code), 0, 255) @ WEIGHT.T.astype(np.float64)
    operators = [operator("Quantize", "x lo hi", "q", output_dtype="u8"), *layer]
    return constants, operators, sums / (per_code * per_weight) + compensated


@pytest.mark.parametrize("dialect", ["s32", "fp32"])
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("bounds", [(-2.03, 2.71), (0, 3), (0.4, 2), (-3, -0.2)])
@pytest.mark.filterwarnings("ignore::octavo.AccuracyWarning")
def test_a_quantized_layer_has_the_engines_codes(tmp_path, dialect, sparse, bounds):
    constants, operators, expected = quantized_layer(dialect, sparse, *bounds)
    model = octavo.compile(write(tmp_path, ROWS, constants, operators))
    assert_close(model.run({"x": X})["y"], expected, 5e-5)  # an s32 bias is rounded
    assert kinds(model) == ["linear"] and str(model.recipe) == "source"
    assert "int8 linear" in plan_of(model).steps[-1].kind


def test_another_recipe_starts_from_the_stored_weights(tmp_path):
    folder = write(tmp_path, ROWS, *quantized_layer("s32", True, -1.03, 1.2)[:2])
    expected = X @ (WEIGHT * REACH[:, None] / 127).T + BIAS
    assert_close(octavo.compile(folder, recipe="float").run({"x": X})["y"], expected)
    assert decibels(octavo.compile(folder, recipe="int8").run({"x": X})["y"], expected) > 35


F = torch.nn.functional
MATRIX, GAIN = noise("m", 8, 24), 1 + noise("g", 24) / 4
OPERATORS = {
    "swish": ([operator("InnerProduct", "x m b", "y", append_op="swish")], lambda x, m, b, g: F.silu(x @ m.T + b)),
    "scaled": ([operator("InnerProduct", "x m b", "y", output_scale=0.5)], lambda x, m, b, g: (x @ m.T + b) / 2),
    "gelu": ([operator("Gelu", "x", "y", algorithm="gelu_erf")], lambda x, m, b, g: F.gelu(x)),
    "div": ([operator("BinaryOp", "x g", "y", algorithm="div")], lambda x, m, b, g: x / g),
    "sum": (
        [operator("Mul", "x g", "p"), operator("BinaryAdd", "x p g", "y", append_op="sum")],
        lambda x, m, b, g: x + x * g + g,
    ),
    "softmax": ([operator("Softmax", "x", "y", axis=0)], lambda x, m, b, g: x.softmax(0)),
    "matmul": ([operator("Matmul", "x m", "y", src1_perm="1,0", dst_perm="1,0")], lambda x, m, b, g: m @ x.T),
    "split": ([operator("Split", "x", "p y", axis=1, split="10,14")], lambda x, m, b, g: x[:, 10:]),
    "slice": (
        [operator("StridedSlice", "x", "y", begin="0,3", end="0,-2", strides="1,2", begin_mask=1, end_mask=1)],
        lambda x, m, b, g: x[:, 3:-2:2],
    ),
    "reshape": (
        [operator("Reshape", "x", "y", dst_shape="-1,2,3,-1", dims=0, mul="1,2")],
        lambda x, m, b, g: x.reshape(-1, 6, 4),
    ),
    "transposed norm": (
        [
            operator("Reorder", "x", "t", dst_perm="1,0"),
            operator("LayerNorm", "t g zeros", "y", epsilon=0.5, transpose_mode="1, 0"),
        ],
        lambda x, m, b, g: F.layer_norm(x, (24,), g, eps=1e-5).T,
    ),
}


@pytest.mark.parametrize("case", OPERATORS)
def test_float_operators(tmp_path, case):
    operators, expected = OPERATORS[case]
    folder = write(tmp_path, ROWS, {"m": MATRIX, "b": BIAS, "g": GAIN, "zeros": GAIN * 0}, operators)
    found = octavo.compile(folder, recipe="float").run({"x": X})["y"]
    assert_close(found, expected(*map(torch.from_numpy, (X, MATRIX, BIAS, GAIN))))


def test_positions_are_the_leading_rows_of_their_table(tmp_path):
    words, places, ids = noise("w", 30, 4), noise("p", 9, 4), np.arange(10).reshape(2, 5)
    operators = [
        operator("Reshape", "places ids:0", "first", dst_shape="1,-1,4", dims=1),
        operator("Reshape", "first", "flat", dst_shape="1,-1"),
        operator("Reshape", "ids:0", "list", dst_shape=-1),
        operator(
            "Gather",
            "list words flat ids:0",
            "y",
            append_op="binary_add",
            reshape="-1,-1,4",
            reshape_dims="0,1",
            mul="1,2",
        ),
    ]
    inputs = {"ids:0": {"dtype": "int32", "shape": [-1, -1]}}
    model = octavo.compile(write(tmp_path, inputs, {"words": words, "places": places}, operators), recipe="float")
    assert_close(model.run({"input_ids": ids})["y"], (words[ids] + places[:5]).reshape(10, 4))
    assert model.max_length == 9


def _record(**fields):
    return lambda operators: operators["input_data"]["output"]["w"].update(fields)


def _layer(**fields):
    return lambda operators: operators["/block/op1"].update(fields)


FAULTS = {
    "'w'.*offset 9,999.*past the end of model.bin": _record(location=[9999, 192]),
    "'w'.*size of 191 bytes": _record(location=[3, 191]),
    "'w'.*not .offset, size.": _record(location=[-3, 192]),
    "'w'.*shape must be a list": _record(shape="wide"),
    "'w'.*unknown dtype 'bf16'": _record(dtype="bf16"),
    "'w'.*strides": _record(strides=[1, 24]),
    "'/block/op1'.*unknown operator type 'Convolution'": _layer(type="Convolution"),
    "'/block/op1' reads the tensor 'gone'": _layer(input={"q": {}, "gone": {}}),
    "'/block/op1'.*cannot take 5 inputs": _layer(input={name: {} for name in ("q", "w", "b", "lo", "hi")}),
    "another range": _layer(input={name: {} for name in ("q", "w", "b", "hi", "far", "wlo", "whi")}),
    "unknown append_op 'mish'": _layer(attr={"src1_perm": "1,0", "append_op": "mish"}),
    "'src1_perm'.*must be text": _layer(attr={"src1_perm": [1, 0]}),
    "key after attr": _layer(note="x"),
    "defines the tensor 'q' a second time": _layer(output={"q": {}}),
    "dynamic quantization": lambda operators: operators["/block/op0"].update(output={"q": {}, "a": {}, "z": {}}),
    "last operator": lambda operators: operators.pop("output_data"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(tmp_path, message):
    constants, operators, _ = quantized_layer("fp32", False, -2, 2)
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.compile(write(tmp_path, ROWS, constants | {"far": 9}, operators, change=FAULTS[message]))


@pytest.mark.parametrize("file", ["conf.yaml", "model.bin"])
def test_a_missing_or_cut_file_is_named(tmp_path, file):
    write(tmp_path, ROWS, *quantized_layer("fp32", False, -2, 2)[:2])
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:20])
    with pytest.raises(octavo.OctavoError, match="Neural Engine model"):
        octavo.compile(tmp_path)
    (tmp_path / file).unlink()
    with pytest.raises(octavo.OctavoError, match=file):
        octavo.compile(tmp_path)
