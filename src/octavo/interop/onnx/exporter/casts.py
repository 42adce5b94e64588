"""Spells casts out as QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from octavo.formats import BFLOAT16, UINT8_TOKEN, Format, Integer, Scaled
from octavo.formats.scaled import SMALLEST_SCALE
from octavo.graph.casts import byte_scaling, stored_scaling
from octavo.graph.ir import Array, Cast, Graph, Type
from octavo.graph.ops.windows import as_filters
from octavo.interop.onnx.exporter.document import Document, element_type, is_half

UINT8 = ir.DataType.UINT8
_LAST_AXIS = [-1]


class TokenCodes(NamedTuple):
    """Rows quantized by token: each is `(codes - zero_point) * scale`, with codes that were dequantized to floats."""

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

    def narrowed(self, bits: int) -> Matrix:
        """The same values in ONNX's 4-bit types, if they are blocks of integers of at most that many bits."""
        if bits > 4 or not self.block or not self.dtype.is_integer():
            return self
        return self._replace(dtype=ir.DataType.INT4 if self.dtype.is_signed() else ir.DataType.UINT4)

    def unsigned(self) -> Matrix:
        """The same values, with signed bytes moved up by 128."""
        if self.dtype != ir.DataType.INT8:
            return self
        return self._replace(
            elements=self.elements.astype(np.int16) + 128, zero_point=self.zero_point + 128, dtype=UINT8
        )


def stored_matrix(graph: Graph, name: str, cast: Cast) -> Matrix | None:
    """A quantized weight in an ONNX type. If none holds it, None, and its rounded values are written as floats."""
    grid, dtype = cast.format.grid, element_type(cast.format.grid)
    scaling = stored_scaling(cast, graph.stored, graph.stored[name])
    if name not in graph.codes or dtype is None or (is_half(dtype) and scaling):
        return None
    bits = graph.codes[name].unpack()
    # Bytes stay bytes: a large table would not fit in memory as floats.
    elements = bits.view(dtype.numpy()) if isinstance(grid, Integer) and grid.bits == 8 else grid.from_bits(bits)
    scale = np.ones(1, np.float32) if scaling is None else np.asarray(scaling.scale, np.float32)
    zero_point = np.zeros_like(scale) if scaling is None or scaling.zero_point is None else scaling.zero_point
    return Matrix(elements, scale, zero_point, dtype, cast.format.block)


def can_gather(table: Matrix) -> bool:
    """Whether rows can be looked up in its own type. Gather takes no 8-bit floats."""
    return table.dtype.is_integer() or is_half(table.dtype)


class CastWriter:
    def __init__(self, document: Document, graph: Graph) -> None:
        self._document, self._graph, self.emit = document, graph, document.emit
        self._tables = {node.weight for node in graph.nodes_of("embedding")}

    def transposed(self, name: str, values: Array, dtype: Any = None) -> Any:
        """A weight as [inputs, outputs]. One that is also a table is stored once, and turned when the file loads."""
        if name in self._tables:
            return self.emit("Transpose", self._document.constant(values, name, dtype), perm=[1, 0])
        return self._document.constant(values.T, name, dtype)

    def weight(self, name: str, matrix: Matrix) -> Any:
        """A linear layer's weight, dequantized, as [inputs, outputs]."""
        elements, scale, zero_point, dtype, block = matrix
        codes = self.transposed(name, elements, dtype)
        if is_half(dtype):
            return self.emit("Cast", codes, to=ir.DataType.FLOAT)
        if not block:
            shape, layout = ((), {}) if scale.ndim == 1 else (-1, {"axis": 1})
            parts = self._scaling(name, scale.reshape(shape), zero_point.reshape(shape), dtype)
            return self.emit("DequantizeLinear", codes, *parts, **layout)
        if name in self._tables:
            turned = [self.emit("Transpose", x, perm=[1, 0]) for x in self._scaling(name, scale, zero_point, dtype)]
        else:
            turned = self._scaling(name, scale.T, zero_point.T, dtype)
        return self.emit("DequantizeLinear", codes, *turned, axis=0, block_size=block)

    def _scaling(self, name: str, scale: Array, zero_point: Array, dtype: Any) -> list[Any]:
        """The scales and the zero points. The scales of 4-bit blocks are stored as bfloat16 if that holds them."""
        constant = self._document.constant
        if dtype.bitwidth == 4 and np.array_equal(BFLOAT16.round(scale), scale):
            scales = self.emit("Cast", constant(scale, f"{name}:scale", ir.DataType.BFLOAT16), to=ir.DataType.FLOAT)
        else:
            scales = constant(scale, f"{name}:scale")
        return [scales, constant(zero_point, f"{name}:zero_point", dtype)]

    def _rows(self, table: Any, ids: Any) -> Any:
        """Gather has no 4-bit type, so the runtime widens such a table to bytes when the file loads."""
        wider = {ir.DataType.INT4: ir.DataType.INT8, ir.DataType.UINT4: UINT8}.get(table.dtype)
        return self.emit("Gather", table if wider is None else self.emit("Cast", table, to=wider), ids, axis=0)

    def filters(self, name: str, matrix: Matrix, kernel: tuple[int, ...], unsigned: bool) -> Any:
        """A convolution's weight, dequantized, for scales by tensor or by output."""
        elements, scale, zero_point, dtype, _ = matrix.unsigned() if unsigned else matrix
        shape = -1 if scale.ndim > 1 else ()
        parts = self._scaling(name, scale.reshape(shape), zero_point.reshape(shape), dtype)
        codes = self._document.constant(as_filters(elements, kernel), name, dtype)
        return self.emit("DequantizeLinear", codes, *parts, axis=0)

    def lookup(self, name: str, matrix: Matrix, ids: Any) -> Any:
        """A table's rows, gathered first so that only they are dequantized."""
        elements, scale, zero_point, dtype, block = matrix
        rows = self._rows(self._document.constant(elements, name, dtype), ids)
        if is_half(dtype):
            return self.emit("Cast", rows, to=ir.DataType.FLOAT)
        if scale.ndim == 1:
            parts = self._scaling(name, scale.reshape(()), zero_point.reshape(()), dtype)
            return self.emit("DequantizeLinear", rows, *parts)
        gathered = [self._rows(part, ids) for part in self._scaling(name, scale, zero_point, dtype)]
        return self.emit("DequantizeLinear", rows, *gathered, axis=-1, block_size=block or elements.shape[1])

    def activation(self, x: Any, cast: Cast, kind: Type) -> Any:
        """Fake-quantizes a value, in blocks along its last axis."""
        format = cast.format
        if scaling := byte_scaling(cast, self._graph.stored):  # a signed one would not be fused where it is shared
            return self._round_trip(x, np.float32(scaling[0]), np.float32(scaling[1]), UINT8_TOKEN)
        if stored := stored_scaling(cast, self._graph.stored):
            parts = stored.scale, np.zeros_like(stored.scale) if stored.zero_point is None else stored.zero_point
            channels = np.arange(kind.shape[-1]) // format.block if format.block else 0  # type: ignore[arg-type]
            return self._round_trip(x, parts[0][channels], parts[1][channels], format)
        if not isinstance(format, Scaled):
            if is_half(element_type(format.grid)):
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
            if scale.ndim:
                x = self.emit("Min", self.emit("Max", x, lowest), highest)
            else:
                x = self.emit("Clip", x, lowest, highest)
        elif not isinstance(grid, Integer):  # without this, ONNX Runtime drops a Relu before an FP8 cast
            x = self.emit("Max", x, np.float32(grid.lowest) * scale)
        parts, axis = (scale, self._document.constant(zero_point, dtype=dtype)), {"axis": -1} if scale.ndim else {}
        return self.emit("DequantizeLinear", self.emit("QuantizeLinear", x, *parts, **axis), *parts, **axis)

    def token_codes(self, x: Any, format: Scaled) -> TokenCodes:
        """Quantizes by token with ordinary operators. A blocked QuantizeLinear would say the same, but is not fused."""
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
        codes = self._round_trip(emit("Add", scaled, zero_point), np.float32(1), np.float32(0), unsigned)
        return TokenCodes(codes, scale, zero_point)
