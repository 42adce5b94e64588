"""QuantizeLinear and DequantizeLinear. A matching pair becomes one of our casts, and anything else is arithmetic."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from octavo.formats import Grid, Integer, Scaling, parse_format
from octavo.graph.ops.record import expect
from octavo.interop.onnx.importer.call import Call, Translator, Typed
from octavo.interop.onnx.importer.casts import integer_range, rounded_to_narrow_float
from octavo.interop.onnx.importer.layers import LAYERS
from octavo.interop.onnx.importer.shapes import MOVEMENT
from octavo.interop.onnx.importer.values import Deferred, Values, is_known
from octavo.interop.pytorch.importer.aten.registry import along
from octavo.interop.quantized import Coded, cast_dynamically, cast_statically

_KEEP_CODES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "MaxPool")
_FLOAT_GRIDS = {
    ir.DataType.FLOAT8E4M3FN: "float8_e4m3",
    ir.DataType.FLOAT8E5M2: "float8_e5m2",
    ir.DataType.FLOAT4E2M1: "float4_e2m1",
}
_WIDEST_GRID = 24  # bits, which a float32 holds exactly


def grid_of(element_type: ir.DataType) -> Grid | None:
    """Our grid for a type of codes, if we have one."""
    if element_type.is_integer():
        return Integer(min(element_type.bitwidth, _WIDEST_GRID), element_type.is_signed())
    return parse_format(_FLOAT_GRIDS[element_type]).grid if element_type in _FLOAT_GRIDS else None


@dataclass(frozen=True)
class Scales:
    """A scale and a zero point: single ones, one for each place along `axis`, or one for each `block` of places."""

    scale: Any
    zero_point: Any = None
    axis: int = 1
    block: int = 0

    @property
    def are_known(self) -> bool:
        return is_known(self.scale) and (self.zero_point is None or is_known(self.zero_point))

    def spread(self, v: Values, x: str) -> tuple[str, str | float]:
        """The two as floats that broadcast against x."""
        b = v.builder

        def spread(part: Any) -> str:
            part = b.convert(v.tensor(part), "float32")
            if set(b.shape(part)) <= {1}:
                return b.reshape(part, ())
            axis = v.axis(self.axis, v.rank(x))
            if self.block:
                return b.emit("gather", part, b.apply("floor_div", b.range(b.shape(x)[axis]), self.block), axis=axis)
            return along(b, part, axis, v.rank(x)) if v.rank(part) == 1 else part

        return spread(self.scale), 0.0 if self.zero_point is None else spread(self.zero_point)

    def with_codes(self, elements: Any, grid: Grid) -> Coded:
        if not self.block:
            return Coded.along(elements, grid, self.scale, self.zero_point, self.axis)
        steps = tuple(self.block if axis == self.axis % elements.ndim else 1 for axis in range(elements.ndim))
        return Coded.of(elements, grid, self.scale, self.zero_point, steps)

    def are_same(self, other: Scales, rank: int) -> bool:
        if not (self.are_known and other.are_known) or self.block or other.block:
            return False
        ours, theirs = (
            np.broadcast_arrays(*(np.float32(0 if x is None else x).ravel() for x in (each.scale, each.zero_point)))
            for each in (self, other)
        )
        return np.array_equal(ours, theirs) and (self.scale.size == 1 or (self.axis - other.axis) % rank == 0)


@dataclass(frozen=True)
class Chosen(Deferred):
    """The scale, or else the zero point, that DynamicQuantizeLinear chose for a tensor."""

    source: str
    is_scale: bool

    def computed(self, v: Values) -> str:
        b, lowest, highest = v.builder, self.source, self.source
        for axis in reversed(range(v.rank(self.source))):
            lowest, highest = b.reduce("min", lowest, axis), b.reduce("max", highest, axis)
        lowest, highest = b.apply("minimum", b.reshape(lowest, ()), 0), b.apply("maximum", b.reshape(highest, ()), 0)
        span = b.apply("sub", highest, lowest)
        scale = b.apply("where", b.apply("equal", span, 0), 1.0, b.apply("div", span, 255))
        return (
            scale
            if self.is_scale
            else b.convert(b.apply("round", b.apply("div", b.apply("neg", lowest), scale)), "int64")
        )


def chosen_scales(source: str) -> Scales:
    return Scales(Chosen(source, is_scale=True), Chosen(source, is_scale=False))


@dataclass(frozen=True)
class Quantized(Deferred):
    """An activation's codes, until a DequantizeLinear reads them."""

    source: str
    element_type: ir.DataType
    scales: Scales
    saturates: bool = True
    ends: tuple[int, int] | None = None  # the lowest and highest codes, after a Clip

    def computed(self, v: Values) -> str:
        b, (scale, zero_point) = v.builder, self.scales.spread(v, self.source)
        steps = b.apply("div", self.source, scale)
        if not self.element_type.is_integer():
            return rounded_to_narrow_float(b, b.apply("add", steps, zero_point), self.element_type, self.saturates)
        lowest, highest = self.ends or integer_range(self.element_type)
        codes = b.apply("add", b.apply("round", steps), zero_point)
        return b.convert(b.apply("minimum", b.apply("maximum", codes, lowest), highest), "int64")

    def is_dynamic_with(self, scale: Any, zero_point: Any) -> bool:
        """Whether DynamicQuantizeLinear gave these codes, and this scale and zero point."""
        is_chosen = all(isinstance(x, Chosen) for x in (self.scales.scale, scale, zero_point))
        return is_chosen and self.scales == Scales(scale, zero_point)


def quantized(v: Values, x: Any, element_type: ir.DataType, scales: Scales, saturates: bool = True) -> Typed:
    # Only 8-bit floats have anything to overflow to.
    saturates = saturates or element_type.is_integer() or element_type.bitwidth < 8
    codes = Quantized(v.builder.convert(v.tensor(x), "float32"), element_type, scales, saturates)
    if not (is_known(x) and scales.are_known):
        return Typed(codes, element_type)
    return Typed(v.constant(v.tensor(codes), "input").astype(element_type.numpy()), element_type)


def dequantized(v: Values, codes: Any, scales: Scales) -> Any:
    b = v.builder
    grid = grid_of(ir.DataType.from_numpy(codes.dtype)) if is_known(codes) and scales.are_known else None
    if grid and (codes.itemsize < 4 or np.abs(codes, dtype=np.float64).max(initial=0) <= grid.highest):
        return scales.with_codes(codes, grid)
    if isinstance(codes, Quantized):
        if codes.is_dynamic_with(scales.scale, scales.zero_point):
            return cast_dynamically(b, codes.source, "tensor", symmetric=False)
        grid = grid_of(codes.element_type)
        if grid and codes.saturates and scales.are_same(codes.scales, v.rank(codes.source)):
            scaling = Scaling(scales.scale, np.zeros(()) if scales.zero_point is None else scales.zero_point)
            return cast_statically(b, codes.source, grid, scaling, scales.axis, codes.ends)
    values = b.convert(v.tensor(codes), "float32")
    scale, zero_point = scales.spread(v, values)
    return b.apply("mul", b.apply("sub", values, zero_point), scale)


def _scales(v: Values, c: Call) -> Scales:
    scale, zero_point = (x if (known := v.known(x)) is None else known for x in (c.inputs[1], c.optional(2)))
    return Scales(scale, zero_point, c.attrs.get("axis", 1), c.attrs.get("block_size", 0))


def _quantize_linear(v: Values, c: Call) -> Typed:
    declared = c.attrs.get("output_dtype") and ir.DataType(c.attrs["output_dtype"])
    element_type = c.typed(2).element_type or declared or ir.DataType.UINT8
    expect(declared in (None, 0, element_type), "its output_dtype is not its zero point's type")
    return quantized(v, c.inputs[0], element_type, _scales(v, c), c.flag("saturate", True))


def _dequantize_linear(v: Values, c: Call) -> Typed:
    element_type = ir.DataType(c.attrs.get("output_dtype") or c.element_type(1))
    return Typed(dequantized(v, c.inputs[0], _scales(v, c)), element_type)


def dynamic_codes(v: Values, x: Any) -> Quantized:
    return Quantized(v.tensor(x), ir.DataType.UINT8, chosen_scales(v.tensor(x)))


def _dynamic_quantize_linear(v: Values, c: Call) -> list[Any]:
    codes = dynamic_codes(v, c.inputs[0])
    return [codes, codes.scales.scale, codes.scales.zero_point]


def on_codes(op: str, v: Values, c: Call) -> Any:
    """The result of an operator between a QuantizeLinear and its reader, or None if this is not one."""
    codes = c.inputs[0] if op == "Clip" or op in _KEEP_CODES else None
    if not (isinstance(codes, Quantized) and codes.scales.are_known):
        return None
    if op != "Clip":
        if codes.scales.scale.size != 1 or (op == "MaxPool" and codes.scales.scale.item() <= 0):
            return None
        return replace(codes, source={**MOVEMENT, **LAYERS}[op](v, replace(c, inputs=[codes.source, *c.inputs[1:]])))
    if codes.ends or not codes.element_type.is_integer():
        return None
    given = zip((c.optional(1), c.optional(2)), integer_range(codes.element_type), strict=True)
    lowest, highest = (int(default if end is None else v.number(end, "bound")) for end, default in given)
    return replace(codes, ends=(lowest, highest))


QUANTIZATION: dict[str, Translator] = {
    "DequantizeLinear": _dequantize_linear,
    "DynamicQuantizeLinear": _dynamic_quantize_linear,
    "QuantizeLinear": _quantize_linear,
}
