"""Decides whether to rotate an embedding table's rows."""

from __future__ import annotations

import numpy as np

from octavo.formats import Format
from octavo.graph import hadamard
from octavo.graph.ir import Array
from octavo.quantization.smoothing import ROTATION_PAYS, Smoothing
from octavo.support.lazy_array import slabs


def rotation_for(table: Array, format: Format) -> Smoothing | None:
    """A rotation, if it lowers the error of the worst row.

    That is often a special token's, which has a spike, is in every input, and is what a classifier or a pooler reads.
    """
    if not hadamard.can_rotate(table.shape[1]):
        return None
    rotation = Smoothing.none(table.shape[1]).with_rotation()
    plain, rotated = np.max(
        [[_worst_noise(rows, format) for rows in (slab, rotation.weight(slab))] for slab in slabs(table)], axis=0
    )
    return rotation if rotated < ROTATION_PAYS * plain else None


def _worst_noise(rows: Array, format: Format) -> float:
    error = format.round_trip(rows) - rows
    power = np.maximum(np.einsum("ij,ij->i", rows, rows), np.finfo(np.float32).tiny)
    return float((np.einsum("ij,ij->i", error, error) / power).max())
