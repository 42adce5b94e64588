"""The library's similarity functions, on dense or sparse vectors. A distance is negated, so that more is closer."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.graph.ir import Array
from octavo.integrations.sentence_transformers._arrays import ArgumentError, as_array, as_sparse_rows, is_sparse

_VALUES_AT_ONCE = 1 << 21


def similarities(function: str, first: Any, second: Any) -> Array:
    """The similarity of each of the first vectors with each of the second."""
    first, second = _rows(first, second)
    if function in ("dot", "cosine"):
        products = _products(first, second)
        return products if function == "dot" else products / np.outer(_lengths(first), _lengths(second))
    if function == "euclidean":
        first, second = first.astype(np.float64), second.astype(np.float64)  # since the squares nearly cancel
        squares = _lengths(first)[:, None] ** 2 + _lengths(second) ** 2 - 2 * _products(first, second)
        return -np.sqrt(squares.clip(0)).astype(np.float32)
    found = np.empty((first.shape[0], second.shape[0]), np.float32)
    for row in range(len(found)):
        found[row] = -abs(first[np.full(second.shape[0] if is_sparse(first) else 1, row)] - second).sum(axis=1)
    return found


def paired_similarities(function: str, first: Any, second: Any) -> Array:
    """The similarity of each of the first vectors with the second one at its place."""
    are_single = all(len(getattr(side, "shape", ())) == 1 for side in (first, second))
    first, second = _rows(first, second)
    count = max(first.shape[0], second.shape[0])
    if {first.shape[0], second.shape[0]} - {1, count}:
        raise ArgumentError(f"{first.shape[0]} vectors cannot be paired with {second.shape[0]}")
    first, second = (side if side.shape[0] == count else side[np.zeros(count, int)] for side in (first, second))
    if function in ("dot", "cosine"):
        found = (first * second).sum(axis=1) / (1 if function == "dot" else _lengths(first) * _lengths(second))
    else:
        found = -(_lengths(first - second, 0) if function == "euclidean" else abs(first - second).sum(axis=1))
    return found.reshape(()) if are_single else found


def _rows(first: Any, second: Any) -> tuple[Any, Any]:
    if is_sparse(first) or is_sparse(second):
        first, second = as_sparse_rows(first), as_sparse_rows(second)
    else:
        first, second = np.atleast_2d(as_array(first)), np.atleast_2d(as_array(second))
    if (first.ndim, second.ndim) != (2, 2) or first.shape[1] != second.shape[1]:
        raise ArgumentError(f"embeddings of the shapes {first.shape} and {second.shape} cannot be compared")
    return first, second


def _lengths(rows: Any, least: float = 1e-12) -> Array:
    squares = (rows * rows).sum(axis=1) if is_sparse(rows) else np.einsum("ij,ij->i", rows, rows)
    return np.maximum(np.sqrt(squares), least)


def _products(first: Any, second: Any) -> Array:
    if not is_sparse(first):
        return first @ second.T
    # SciPy's product with a dense side is several times as fast as that of two sparse ones.
    found, step = np.empty((first.shape[0], second.shape[0]), first.dtype), max(1, _VALUES_AT_ONCE // first.shape[1])
    for start in range(0, len(found), step):
        found[start : start + step] = (second @ first[start : start + step].T.toarray("C")).T
    return found
