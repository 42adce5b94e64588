"""Distances between the rows of matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import expect
from octavo.interop.pytorch.importer.aten.reductions import vector_norm
from octavo.interop.pytorch.importer.aten.registry import handles


@handles("_cdist_forward")
def _between_all_rows(b: Builder, out: Type, x: str, y: str, p: float, compute_mode: Any) -> str:
    (*x_outer, width), (*y_batch, y_rows, _) = b.shape(x), b.shape(y)
    differences = b.apply("sub", b.reshape(x, (*x_outer, 1, width)), b.reshape(y, (*y_batch, 1, y_rows, width)))
    return vector_norm(b, out, differences, p, -1)


@handles("_pdist_forward")
def _between_pairs_of_rows(b: Builder, out: Type, x: str, p: float = 2) -> str:
    expect(isinstance(b.shape(x)[0], int), "on a number of rows that varies")
    pairs = np.triu_indices(sizes.evaluate(b.shape(x)[0], {}), 1)
    return vector_norm(
        b, out, b.apply("sub", *(b.emit("gather", x, b.constant(rows), axis=0) for rows in pairs)), p, -1
    )
