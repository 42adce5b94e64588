"""QuantizeLinear and DequantizeLinear, and the longer spellings that stand for one cast or one quantized layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from octavo.errors import OctavoError
from octavo.formats import FLOAT16, Grid, Scaling, parse_format
from octavo.formats.scaled import SMALLEST_SCALE
from octavo.graph.ir import Cast
from octavo.graph.ops.record import expect
from octavo.graph.patterns import Pattern, call
from octavo.interop.onnx.importer.arithmetic import matmul
from octavo.interop.onnx.importer.layers import LAYERS
from octavo.interop.onnx.importer.shapes import MOVEMENT
from octavo.interop.onnx.importer.values import Call, Translator, Values, is_known
from octavo.interop.quantized import Coded, cast_dynamically, cast_statically

_KEEP_CODES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "MaxPool")
_GRIDS = {"float8_e4m3fn": "float8_e4m3", "float4_e2m1fn": "float4_e2m1", "int32": "int24"}


@dataclass(frozen=True)
class Quantized:
    """An activation's codes, until a DequantizeLinear reads them. Without a `scale`, the whole tensor chose its own."""

    source: str
    grid: Grid
    scale: Any = None
    zero_point: Any = None
    axis: int = 1
    ends: tuple[int, int] | None = None


@dataclass(frozen=True)
class Chosen:
    """The scale or the zero point that DynamicQuantizeLinear chose."""

    source: str


def _grid(dtype: Any) -> Grid:
    return parse_format(_GRIDS.get(np.dtype(dtype).name, np.dtype(dtype).name)).grid


def _coded(elements: Any, grid: Grid, scale: Any, zero_point: Any, axis: int, block: int) -> Coded:
    if not block:
        return Coded.along(elements, grid, scale, zero_point, axis)
    steps = tuple(block if place == axis % elements.ndim else 1 for place in range(elements.ndim))
    return Coded.of(elements, grid, scale, zero_point, steps)


def _quantize(v: Values, c: Call) -> Any:
    x, scale, zero_point = c.inputs[0], c.inputs[1], c.optional(2)
    expect(zero_point is None or is_known(zero_point), "its zero point is computed at run time")
    declared = c.attrs.get("output_dtype") or ir.DataType.UINT8
    dtype = ir.DataType(declared).numpy() if zero_point is None else zero_point.dtype
    grid, axis, block = _grid(dtype), c.attrs.get("axis", 1), c.attrs.get("block_size", 0)
    if is_known(x) and is_known(scale):
        layout = _coded(x, grid, scale, zero_point, axis, block)
        scaling = Scaling(layout.spread(layout.scale), layout.spread(layout.zero_point))
        return np.asarray(grid.quantize_scaled(x.astype(np.float32), scaling, 0)).astype(dtype)
    return Quantized(v.tensor(x), grid, scale, zero_point, axis)


def _dequantize(v: Values, c: Call) -> Any:
    codes, scale, zero_point = c.inputs[0], c.inputs[1], c.optional(2)
    axis, block = c.attrs.get("axis", 1), c.attrs.get("block_size", 0)
    if is_known(codes):
        return _coded(codes, _grid(codes.dtype), np.array(v.listed(scale, "scale")), zero_point, axis, block)
    expect(isinstance(codes, Quantized), "its input does not come from a QuantizeLinear")
    if codes.scale is None:
        expect(scale == zero_point == Chosen(codes.source), "it has another scale than its input was quantized with")
        return cast_dynamically(v.builder, codes.source, "tensor", symmetric=False)
    made, read = (
        [v.known(part) for part in (step, np.zeros(()) if point is None else point)]
        for step, point in ((codes.scale, codes.zero_point), (scale, zero_point))
    )
    expect(made[0] is not None and not block, "its scales are computed at run time, or in blocks of an activation")
    same = all(
        theirs is not None and (np.float32(ours) == np.float32(theirs)).all()
        for ours, theirs in zip(made, read, strict=True)
    )
    expect(same, "it has another scale than its input was quantized with")
    return cast_statically(v.builder, codes.source, codes.grid, Scaling(*made), codes.axis, codes.ends)  # type: ignore[arg-type]


def _dynamic_quantize(v: Values, c: Call) -> list[Any]:
    x = v.tensor(c.inputs[0])
    return [Quantized(x, parse_format("uint8").grid), Chosen(x), Chosen(x)]


def _linear_product(v: Values, c: Call) -> Any:
    left, right = (
        _dequantize(v, replace(c, inputs=c.inputs[first : first + 3], attrs={"axis": -1})) for first in (0, 3)
    )
    return _quantize(v, replace(c, inputs=[matmul(v, left, right), *c.inputs[6:]]))


def _linear_convolution(v: Values, c: Call) -> Any:
    x, weight = (_dequantize(v, replace(c, inputs=c.inputs[first : first + 3], attrs={"axis": 0})) for first in (0, 3))
    bias = c.optional(8) if c.optional(8) is None else np.float32(c.inputs[8] * c.inputs[1] * c.inputs[4])
    result = LAYERS["Conv"](v, replace(c, inputs=[x, weight, bias]))
    return _quantize(v, replace(c, inputs=[result, *c.inputs[6:8]], attrs={}))


def on_codes(op: str, v: Values, c: Call) -> Any:
    """The result of an operator between a QuantizeLinear and its reader, or None if this is not one."""
    codes = c.optional(0)
    if isinstance(codes, Quantized) and op in _KEEP_CODES and is_known(codes.scale) and codes.scale.size == 1:
        return replace(codes, source={**MOVEMENT, **LAYERS}[op](v, replace(c, inputs=[codes.source, *c.inputs[1:]])))
    if not isinstance(codes, Quantized) or op != "Clip":
        return None
    given = (c.optional(1), codes.grid.lowest), (c.optional(2), codes.grid.highest)
    lowest, highest = (int(default if end is None else v.listed(end, "bounds")[0]) for end, default in given)
    return replace(codes, ends=(lowest, highest))


def to_half(v: Values, c: Call) -> str:
    """A Cast to 16-bit floats. The values stay in float32, and keep the rounding."""
    format = FLOAT16 if c.attrs["to"] == ir.DataType.FLOAT16 else parse_format("bfloat16")
    x = v.builder.convert(v.tensor(c.inputs[0]), "float32")
    return v.builder.emit("identity", x, casts={"input": Cast(format)}) if v.rank(x) else x


QUANTIZATION: dict[str, Translator] = {
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": _linear_product,
    "QuantizeLinear": _quantize,
}

# Spellings. A pattern's operators are ONNX's in lower case, and a node's later outputs end in their number. Each reader
# takes the values that its pattern bound, and the attributes of the last node.


def _dynamic_product(v: Values, found: dict[str, Any], attrs: Any) -> str:
    weight = found["weight"]
    expect(is_known(weight) and weight.ndim == 2, "its MatMulInteger does not have a constant matrix")
    scale = np.array(v.listed(found["scale"], "scale"))
    coded = Coded.along(weight, _grid(weight.dtype), scale, found.get("zero_point"), 1)
    return matmul(v, cast_dynamically(v.builder, v.tensor(found["x"]), "tensor", symmetric=False), coded)


def _dynamic(*zero_point: str) -> Pattern:
    codes, scale, chosen = (call(f"dynamicquantizelinear{place}", "x") for place in ("", 1, 2))
    return call(
        "mul", call("cast", call("matmulinteger", codes, "weight", chosen, *zero_point)), call("mul", scale, "scale")
    )


def _coded_rows(v: Values, found: dict[str, Any], attrs: Any) -> str | None:
    table, scale, zero_point = found["table"], found["scale"], found.get("zero_point")
    if not (is_known(table) and is_known(scale) and table.ndim == 2):
        return None
    block = (1, attrs["block_size"]) if attrs.get("block_size") else table.shape
    coded = Coded.of(table, _grid(table.dtype), scale, zero_point, block)
    return v.builder.emit("embedding", v.tensor(found["ids"]), v.tensor(coded), None)


def _rows(table: str) -> Pattern:
    return call("gather", table, "ids", axis=0)


_BELOW = call("relu", call("neg", call("reducemin", "x", -1)))
_SCALE = call(
    "max", call("div", call("add", _BELOW, call("relu", call("reducemax", "x", -1))), 255), float(SMALLEST_SCALE)
)
_ZERO_POINT = call("round", call("mul", _BELOW, call("reciprocal", _SCALE)))
_SHIFTED = call("add", call("mul", "x", call("reciprocal", _SCALE)), _ZERO_POINT)
_TOKEN_CODES = call("dequantizelinear", call("quantizelinear", _SHIFTED, 1, 0), 1, 0)


def _by_token(v: Values, found: dict[str, Any], attrs: Any) -> str:
    return cast_dynamically(v.builder, v.tensor(found["x"]), "token", symmetric=False)


def _product_by_token(v: Values, found: dict[str, Any], attrs: Any) -> str | None:
    """A GEMM quantized by token as Octavo exports it, with the zero points beside the bias in a small product."""
    weight, terms = found["weight"], found["terms"]
    if not (isinstance(weight, Coded) and is_known(terms) and np.array_equal(found["pads"], [0, 1])):
        return None
    values = weight.values()
    sums, slack = values.sum(axis=0), 1e-4 * np.abs(values).sum(axis=0)
    if terms.shape != (2, values.shape[1]) or (np.abs(terms[0] + sums) > slack).any():
        raise OctavoError("its zero points' term does not suit its weight")
    return v.builder.apply("add", matmul(v, _by_token(v, found, attrs), weight), v.tensor(terms[1]))


SPELLINGS: list[tuple[Pattern, Callable[[Values, dict[str, Any], Any], str | None]]] = [
    (_dynamic("zero_point"), _dynamic_product),
    (_dynamic(), _dynamic_product),
    (call("dequantizelinear", _rows("table"), _rows("scale"), _rows("zero_point")), _coded_rows),
    (call("dequantizelinear", _rows("table"), "scale", "zero_point"), _coded_rows),
    (call("dequantizelinear", _rows("table"), "scale"), _coded_rows),
    (call("mul", call("sub", _TOKEN_CODES, _ZERO_POINT), _SCALE), _by_token),
    (
        call(
            "add",
            call("mul", call("matmul", _TOKEN_CODES, "weight"), _SCALE),
            call("matmul", call("pad", call("mul", _ZERO_POINT, _SCALE), "pads", 1, -1), "terms"),
        ),
        _product_by_token,
    ),
]
