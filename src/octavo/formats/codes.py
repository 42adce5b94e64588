"""Quantized values, bit-packed at their format's true width."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from octavo.formats.format import Bits, Floats, Grid
from octavo.formats.standard import Integer

BLOCK_ROWS = 4

_WHOLE_BYTES = {8: "u1", 16: "<u2", 32: "<u4"}
_VALUES_AT_ONCE = 1 << 18  # odd widths go through a byte for each bit


@dataclass(frozen=True, eq=False)
class Codes:
    """Bit-packed quantized values. Each vector along the last axis is little-endian and starts on a byte."""

    data: NDArray[np.uint8]
    bits: int
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.length)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    @staticmethod
    def row_bytes(bits: int, length: int) -> int:
        return (bits * length + 7) // 8

    @classmethod
    def pack(cls, values: Bits, bits: int) -> Codes:
        length = values.shape[-1]
        if bits in _WHOLE_BYTES:
            return cls(np.ascontiguousarray(values, _WHOLE_BYTES[bits]).view(np.uint8), bits, length)
        data = np.zeros((*values.shape[:-1], cls.row_bytes(bits, length)), np.uint8)
        if bits == 4:
            data[...] = values[..., 0::2]
            data[..., : length // 2] |= values[..., 1::2].astype(np.uint8) << 4
            return cls(data, bits, length)
        rows, packed = _as_rows(values), _as_rows(data)
        for part in _slabs(len(rows), length):
            spread = (rows[part, :, None] >> np.arange(bits, dtype=values.dtype) & 1).astype(np.uint8)
            packed[part] = np.packbits(spread.reshape(len(spread), length * bits), axis=-1, bitorder="little")
        return cls(data, bits, length)

    @classmethod
    def of(cls, elements: Floats, grid: Grid) -> Codes | None:
        """The elements' packed bits, or None if the grid's cannot hold them, as with dmx's unclamped fixed point."""
        bits = grid.to_bits(elements)
        holds = isinstance(grid, Integer) or np.array_equal(grid.from_bits(bits), elements)
        return cls.pack(bits, grid.bits) if holds else None

    def nonzero_blocks(self) -> NDArray[np.bool_] | None:
        """Which 4x1 blocks (four rows of one column) of an 8-bit matrix are not zero, as [ceil(rows / 4), columns]."""
        if self.bits != 8 or self.data.ndim != 2:
            return None
        rows = np.pad(self.data, ((0, short), (0, 0))) if (short := -len(self.data) % BLOCK_ROWS) else self.data
        return np.bitwise_or.reduce(rows.reshape(-1, BLOCK_ROWS, self.length), axis=1) != 0

    @property
    def sparsity(self) -> float:
        """The share of its 4x1 blocks that are zero."""
        kept = self.nonzero_blocks()
        return 0.0 if kept is None else 1 - int(np.count_nonzero(kept)) / max(kept.size, 1)

    def unpack(self) -> Bits:
        if self.bits in _WHOLE_BYTES:
            return self.data.view(_WHOLE_BYTES[self.bits])
        values = np.zeros(self.shape, np.uint8 if self.bits < 8 else np.uint32)
        if self.bits == 4:
            values[..., 0::2] = self.data & 15
            values[..., 1::2] = self.data[..., : self.length // 2] >> 4
            return values
        rows, packed = _as_rows(values), _as_rows(self.data)
        for part in _slabs(len(rows), self.length):
            spread = np.unpackbits(packed[part], axis=-1, count=self.length * self.bits, bitorder="little")
            for place in range(self.bits):
                rows[part] |= spread[:, place :: self.bits].astype(values.dtype) << place
        return values


def _as_rows(array: Bits) -> Bits:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _slabs(rows: int, length: int) -> list[slice]:
    step = max(1, _VALUES_AT_ONCE // max(1, length))
    return [slice(first, first + step) for first in range(0, rows, step)]
