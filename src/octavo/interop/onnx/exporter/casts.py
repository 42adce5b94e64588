"""Spells casts out as QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from octavo.formats import UINT8_TOKEN, Format, Integer, Scaled
from octavo.formats.scaled import SMALLEST_SCALE
from octavo.graph.casts import byte_scaling, stored_scaling
from octavo.graph.ir import Array, Cast, Graph, Type
from octavo.graph.ops.windows import as_filters
from octavo.interop.onnx.exporter.document import Document, element_type

UINT8 = ir.DataType.UINT8
_LAST_AXIS = [-1]


class TokenCodes(NamedTuple):
    """A row is `(codes - zero_point) * scale`, where the codes are floats that came through a DequantizeLinear."""

    codes: Any
    scale: Any
    zero_point: Any | None


class Matrix(NamedTuple):
    """A stored weight's elements [rows, columns], with its scales and zero points for [rows, blocks]."""

    elements: Array
    scale: Array
    zero_point: Array
    dtype: Any
    block: int | None


def stored_matrix(graph: Graph, name: str, cast: Cast) -> Matrix | None:
    """None for a weight that no ONNX type holds. Its rounded values are then written as floats."""
    grid, scaling, dtype = cast.format.grid, stored_scaling(cast, graph.stored), element_type(cast.format.grid)
    if name not in graph.codes or dtype is None or (dtype.bitwidth == 16 and dtype.is_floating_point() and scaling):
        return None
    bits = graph.codes[name].unpack()
    # Bytes stay bytes: a large table would not fit in memory as floats.
    elements = bits.view(dtype.numpy()) if isinstance(grid, Integer) and grid.bits == 8 else grid.from_bits(bits)
    scale = np.ones(1, np.float32) if scaling is None else np.asarray(scaling.scale, np.float32)
    zero_point = np.zeros_like(scale) if scaling is None or scaling.zero_point is None else scaling.zero_point
    return Matrix(elements, scale, zero_point, dtype, cast.format.block)


class CastWriter:
    def __init__(self, document: Document, graph: Graph) -> None:
        self._document, self._graph, self.emit = document, graph, document.emit

    def weight(self, name: str, matrix: Matrix, bits: int, unsigned: bool) -> Any:
        """Dequantized, as [inputs, outputs]. `unsigned` moves signed bytes up by 128."""
        elements, scale, zero_point, dtype, block = matrix
        if dtype.bitwidth == 16 and dtype.is_floating_point():
            return self.emit("Cast", self._document.constant(elements.T, name, dtype), to=ir.DataType.FLOAT)
        if bits <= 4 and block and dtype.is_integer():
            dtype = ir.DataType.INT4 if dtype.is_signed() else ir.DataType.UINT4
        elif unsigned and dtype == ir.DataType.INT8:
            elements, zero_point, dtype = elements.astype(np.int16) + 128, zero_point + 128, UINT8
        layout: dict[str, int] = {} if scale.ndim == 1 else {"axis": 0, "block_size": block} if block else {"axis": 1}
        scale, zero_point = (part.T if block else part.reshape(-1 if layout else ()) for part in (scale, zero_point))
        constant = self._document.constant
        parts = (
            constant(elements.T, name, dtype),
            constant(scale, f"{name}:scale"),
            constant(zero_point, f"{name}:zero_point", dtype),
        )
        return self.emit("DequantizeLinear", *parts, **layout)

    def filters(self, name: str, matrix: Matrix, kernel: tuple[int, ...], unsigned: bool) -> Any:
        """Dequantized, for scales by tensor or by output."""
        elements, scale, zero_point, dtype, _ = matrix
        if unsigned and dtype == ir.DataType.INT8:
            elements, zero_point, dtype = elements.astype(np.int16) + 128, zero_point + 128, UINT8
        constant, shape = self._document.constant, -1 if scale.ndim > 1 else ()
        parts = (
            constant(scale.reshape(shape), f"{name}:scale"),
            constant(zero_point.reshape(shape), f"{name}:zero_point", dtype),
        )
        return self.emit("DequantizeLinear", constant(as_filters(elements, kernel), name, dtype), *parts, axis=0)

    def lookup(self, name: str, matrix: Matrix, ids: Any) -> Any:
        """Gathers first, so that only the rows that are used are dequantized. Gather has no 4-bit type."""
        elements, scale, zero_point, dtype, block = matrix
        rows = self.emit("Gather", self._document.constant(elements, name, dtype), ids, axis=0)
        if dtype.bitwidth == 16 and dtype.is_floating_point():
            return self.emit("Cast", rows, to=ir.DataType.FLOAT)
        parts = [
            self._document.constant(part if scale.ndim > 1 else part.reshape(()), f"{name}:{label}", own)
            for part, label, own in ((scale, "scale", None), (zero_point, "zero_point", dtype))
        ]
        if scale.ndim == 1:
            return self.emit("DequantizeLinear", rows, *parts)
        gathered = [self.emit("Gather", part, ids, axis=0) for part in parts]
        return self.emit("DequantizeLinear", rows, *gathered, axis=-1, block_size=block or elements.shape[1])

    def activation(self, x: Any, cast: Cast, kind: Type) -> Any:
        """Blocks run along the last axis."""
        format = cast.format
        if scaling := byte_scaling(cast, self._graph.stored):  # a signed one would not be fused where it is shared
            return self._round_trip(x, np.float32(scaling[0]), np.float32(scaling[1]), UINT8_TOKEN)
        if stored := stored_scaling(cast, self._graph.stored):
            parts = stored.scale, np.zeros_like(stored.scale) if stored.zero_point is None else stored.zero_point
            channels = np.arange(kind.shape[-1]) // format.block if format.block else 0  # type: ignore[arg-type]
            return self._round_trip(x, parts[0][channels], parts[1][channels], format)
        if not isinstance(format, Scaled):
            if str(format) in ("float16", "bfloat16"):
                return self.emit("Cast", self.emit("Cast", x, to=element_type(format.grid)), to=ir.DataType.FLOAT)
            return self._round_trip(x, np.float32(1), np.float32(0), format)
        if format.whole_tensor and not format.symmetric and format.grid.bits == 8:
            return self.emit("DequantizeLinear", *self._document.emit_several("DynamicQuantizeLinear", [x], 3))
        if format.block:
            x = self.emit("Reshape", x, self._document.shape((*kind.shape[:-1], -1, format.block)))
        codes, scale, zero_point = self.token_codes(x, format)
        values = self.emit("Mul", codes if zero_point is None else self.emit("Sub", codes, zero_point), scale)
        return self.emit("Reshape", values, self._document.shape(kind.shape)) if format.block else values

    def _round_trip(self, x: Any, scale: Any, zero_point: Any, format: Format) -> Any:
        grid, dtype = format.grid, element_type(format.grid)
        if isinstance(grid, Integer) and grid.bits != dtype.bitwidth:  # QuantizeLinear saturates only to its type
            lowest, highest = (np.float32(end - zero_point) * scale for end in (grid.lowest, grid.highest))
            x = (
                self.emit("Min", self.emit("Max", x, lowest), highest)
                if scale.ndim
                else self.emit("Clip", x, lowest, highest)
            )
        elif not isinstance(grid, Integer):  # without this, ONNX Runtime drops a Relu before an FP8 cast
            x = self.emit("Max", x, np.float32(grid.lowest) * scale)
        parts, axis = (scale, self._document.constant(zero_point, dtype=dtype)), {"axis": -1} if scale.ndim else {}
        return self.emit("DequantizeLinear", self.emit("QuantizeLinear", x, *parts, **axis), *parts, **axis)

    def token_codes(self, x: Any, format: Scaled) -> TokenCodes:
        """With ordinary operators. A blocked QuantizeLinear would say the same, but is not fused."""
        emit, grid, axes = self.emit, format.grid, [] if format.whole_tensor else [_LAST_AXIS]
        below = emit("Relu", emit("Neg", emit("ReduceMin", x, *axes, keepdims=1)))
        above = emit("Relu", emit("ReduceMax", x, *axes, keepdims=1))
        middle = (grid.highest + 1) // 2 if format.has_zero_point else 0
        span, steps = ("Max", grid.highest - middle) if format.symmetric else ("Add", grid.highest - grid.lowest)
        scale = emit("Max", emit("Div", emit(span, below, above), steps), SMALLEST_SCALE)
        inverse = emit("Reciprocal", scale)
        scaled = emit("Mul", x, inverse)
        if format.symmetric:
            return TokenCodes(self._round_trip(scaled, np.float32(1), np.float32(middle), format), scale, None)
        zero_point = emit("Round", emit("Mul", below, inverse))
        unsigned = Integer(grid.bits, signed=False)
        return TokenCodes(
            self._round_trip(emit("Add", scaled, zero_point), np.float32(1), np.float32(0), unsigned), scale, zero_point
        )
