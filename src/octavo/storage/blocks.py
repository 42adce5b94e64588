"""Keeps only the non-zero 4x1 blocks of a matrix of bytes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from octavo.formats.codes import BLOCK_ROWS, Codes
from octavo.graph.ir import Array

_LEAST_SPARSITY = 0.125  # the map of blocks costs a thirty-second


class Blocks(NamedTuple):
    """A block-sparse matrix."""

    kept: Array  # a bit for each block
    values: Array  # [4, kept blocks]


def _places(kept: Array) -> Array:
    """Where each block's first row is, among the matrix's elements."""
    blocks, length = np.flatnonzero(kept), kept.shape[1]
    return blocks + np.repeat(np.arange(len(kept)) * (BLOCK_ROWS - 1) * length, np.count_nonzero(kept, axis=1))


def to_blocks(codes: Codes) -> Blocks | None:
    """The non-zero blocks of these codes, or None if they are better stored whole."""
    kept = codes.nonzero_blocks()
    if kept is None or codes.sparsity < _LEAST_SPARSITY:
        return None
    flat, places = np.pad(codes.data, ((0, -len(codes.data) % BLOCK_ROWS), (0, 0))).ravel(), _places(kept)
    values = np.stack([flat[row * codes.length :][places] for row in range(BLOCK_ROWS)])
    return Blocks(np.packbits(kept, axis=1, bitorder="little"), values)


class BlockCodes(Codes):
    """Codes that stay in blocks, and are written out whole only while they are read."""

    _blocks: Blocks
    _rows: int

    def __init__(self, blocks: Blocks, rows: int, length: int) -> None:
        vars(self).update(_blocks=blocks, _rows=rows, bits=8, length=length)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._rows, self.length

    @property
    def nbytes(self) -> int:
        return self._rows * self.length

    @property
    def data(self) -> Array:
        places = _places(_unpacked(self._blocks.kept, self.length))
        flat = np.zeros(len(self._blocks.kept) * BLOCK_ROWS * self.length, np.uint8)
        for row in range(BLOCK_ROWS):
            flat[row * self.length :][places] = self._blocks.values[row]
        return flat.reshape(-1, self.length)[: self._rows]


def _unpacked(kept: Array, length: int) -> Array:
    return np.unpackbits(kept, axis=1, count=length, bitorder="little").view(bool)


def from_blocks(blocks: Blocks, shape: tuple[int, ...]) -> Codes | None:
    """The matrix of this shape that has these blocks, or None if they do not fit it."""
    if len(shape) != 2 or min(shape) < 1 or {blocks.kept.dtype.name, blocks.values.dtype.name} != {"uint8"}:
        return None
    rows, length = shape
    if blocks.kept.shape != (-(-rows // BLOCK_ROWS), Codes.row_bytes(1, length)):
        return None
    fits = blocks.values.shape == (BLOCK_ROWS, np.count_nonzero(_unpacked(blocks.kept, length)))
    return BlockCodes(blocks, rows, length) if fits else None
