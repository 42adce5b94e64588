"""Layers whose weights alone are quantized, to a few bits with a scale for each block."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.formats import INT8_GROUPS, Integer
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Cast
from octavo.graph.ops.record import expect
from octavo.interop.onnx.importer.call import Call, Translator
from octavo.interop.onnx.importer.indexing import looked_up
from octavo.interop.onnx.importer.quantization import Scales, dequantized
from octavo.interop.onnx.importer.values import Values
from octavo.interop.quantized import Coded, cast_dynamically

_RUN = 32  # the integer kernels take blocks that are a multiple of this
_FLOAT_ACCURACY_LEVELS = (1, 2, 3)  # which ask for an input of at least 16 bits

# What bitsandbytes' 4-bit codes stand for. FP4's are in twelfths, and its last eight are the negatives of these.
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]


def _unpacked(packed: Array, bits: int) -> Array:
    """The codes in the bytes along the last axis, lowest bits first."""
    expect(packed.dtype == np.uint8, f"its codes are {packed.dtype}, and not bytes")
    codes = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1)


def _rounded_input(b: Builder, x: str, weight: Coded) -> str:
    """The input with the cast that gives the layer an integer kernel, if one takes the weight's blocks."""
    block, depth, bits = weight.block[1], weight.elements.shape[1], weight.grid.bits
    is_in_runs, is_symmetric = block % _RUN == 0, (weight.zero_point == 2 ** (bits - 1)).all()
    if is_symmetric and (is_in_runs if bits <= 4 else block >= depth):
        return cast_dynamically(b, x, "token", symmetric=False)
    return b.cast(x, Cast(INT8_GROUPS)) if is_in_runs or block >= depth else x


def _n_bit_product(v: Values, c: Call) -> str:
    b, x, outputs, depth = v.builder, v.tensor(c.inputs[0]), c.attrs["N"], c.attrs["K"]
    bits, block = c.choice("bits", 4, 2, 8), c.attrs["block_size"]
    c.choice("weight_prepacked", 0)
    blocks, packed = -(-depth // block), v.constant(c.inputs[1], "weight")
    expect(packed.size * 8 == outputs * blocks * block * bits, "its weight does not fit its N, K and block_size")
    zero_point = np.asarray(2 ** (bits - 1)) if c.optional(3) is None else v.constant(c.inputs[3], "zero point")
    if zero_point.dtype == np.uint8:
        zero_point = _unpacked(zero_point.reshape(outputs, -1), bits)[:, :blocks]
    if c.optional(4) is not None:
        is_in_order = np.array_equal(v.constant(c.inputs[4], "g_idx")[:depth], np.arange(depth) // block)
        expect(is_in_order, "Octavo does not support its input g_idx, which reorders its blocks")
    codes = _unpacked(packed.reshape(outputs, -1), bits)[:, :depth]
    weight = Coded.of(codes, Integer(bits, signed=False), v.constant(c.inputs[2], "scale"), zero_point, (1, block))
    takes_floats = c.choice("accuracy_level", 0, 4, *_FLOAT_ACCURACY_LEVELS) in _FLOAT_ACCURACY_LEVELS
    stored = weight.values() if (weight.zero_point % 1).any() else weight  # our zero points are whole codes
    if stored is weight and not takes_floats:
        x = _rounded_input(b, x, weight)
    return b.emit("linear", x, v.tensor(stored), None if c.optional(5) is None else v.tensor(c.inputs[5]))


def _bitsandbytes_product(v: Values, c: Call) -> str:
    """MatMulBnb4. No kernel of ours has its grids, so it is a float layer with the values that its codes stand for."""
    outputs, depth, block = c.attrs["N"], c.attrs["K"], c.attrs["block_size"]
    grid = np.array(_NF4 if c.choice("quant_type", 0, 1) else [*_FP4, *-_FP4], np.float32)
    codes = _unpacked(v.constant(c.inputs[1], "weight").reshape(-1, 1), 4)[:, ::-1].ravel()[: outputs * depth]
    scales = v.constant(c.inputs[2], "absmax").astype(np.float32).ravel()[np.arange(codes.size) // block]
    weight = (grid[codes] * scales).reshape(outputs, depth)
    return v.builder.emit(
        "linear", v.tensor(c.inputs[0]), v.tensor(weight if c.flag("transB", True) else weight.T), None
    )


def _gather_blocks(v: Values, c: Call) -> Any:
    b, codes, scale = v.builder, v.constant(c.inputs[0], "table"), v.constant(c.inputs[2], "scale")
    zero_point = None if c.optional(3) is None else v.constant(c.inputs[3], "zero point")
    axis, gathered = (
        v.axis(c.attrs.get(name, default), codes.ndim) for name, default in (("quantize_axis", 1), ("gather_axis", 0))
    )
    bits, block = c.choice("bits", 4, 2, 8), c.attrs.get("block_size", 128)
    if codes.dtype == np.uint8:
        codes = _unpacked(codes, bits)
        zero_point = (
            np.asarray(2 ** (bits - 1)) if zero_point is None else _unpacked(zero_point, bits)[..., : scale.shape[-1]]
        )
    scales = Scales(scale, zero_point, axis, block or codes.shape[axis])
    table = (
        scales.with_codes(codes, Integer(bits, signed=False))
        if codes.dtype == np.uint8
        else dequantized(v, codes, scales)
    )
    ids = v.tensor(c.inputs[1])
    if (gathered, codes.ndim) == (0, 2):
        return looked_up(v, v.tensor(table), ids)
    return b.emit("gather", v.tensor(table), ids, axis=gathered)


BLOCK_WEIGHTS: dict[str, Translator] = {
    "GatherBlockQuantized": _gather_blocks,
    "MatMulBnb4": _bitsandbytes_product,
    "MatMulNBits": _n_bit_product,
}
