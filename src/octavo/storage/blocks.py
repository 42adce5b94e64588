"""Keeps only the non-zero 4x1 blocks of a matrix of bytes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from octavo.formats.codes import BLOCK_ROWS, Codes
from octavo.graph.ir import Array

_LEAST_SPARSITY = 0.125  # the map of blocks costs a thirty-second


class Blocks(NamedTuple):
    """`kept` has a bit for each block, and `values` is [4, kept blocks]."""

    kept: Array
    values: Array


def _places(kept: Array) -> Array:
    """Where each block's first row is, among the matrix's elements."""
    blocks, length = np.flatnonzero(kept), kept.shape[1]
    return blocks + np.repeat(np.arange(len(kept)) * (BLOCK_ROWS - 1) * length, np.count_nonzero(kept, axis=1))


def to_blocks(codes: Codes) -> Blocks | None:
    """None for codes that are better stored whole."""
    kept = codes.nonzero_blocks()
    if kept is None or codes.sparsity < _LEAST_SPARSITY:
        return None
    flat, places = np.pad(codes.data, ((0, -len(codes.data) % BLOCK_ROWS), (0, 0))).ravel(), _places(kept)
    values = np.stack([flat[row * codes.length :][places] for row in range(BLOCK_ROWS)])
    return Blocks(np.packbits(kept, axis=1, bitorder="little"), values)


def from_blocks(blocks: Blocks, shape: tuple[int, ...]) -> Codes | None:
    """None if they do not fit the shape."""
    if len(shape) != 2 or min(shape) < 1 or {blocks.kept.dtype.name, blocks.values.dtype.name} != {"uint8"}:
        return None
    rows, length = shape
    if blocks.kept.shape != (-(-rows // BLOCK_ROWS), Codes.row_bytes(1, length)):
        return None
    places = _places(np.unpackbits(blocks.kept, axis=1, count=length, bitorder="little").view(bool))
    if blocks.values.shape != (BLOCK_ROWS, len(places)):
        return None
    flat = np.zeros(len(blocks.kept) * BLOCK_ROWS * length, np.uint8)
    for row in range(BLOCK_ROWS):
        flat[row * length :][places] = blocks.values[row]
    return Codes(flat.reshape(-1, length)[:rows], 8, length)
