"""Scores embeddings against each other, each kind in its usual way: by cosine, by dot product or by MaxSim."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octavo.graph.ir import Array
from octavo.model import Model, entry_of
from octavo.runtime.max_sim import max_sim
from octavo.tasks.answers import unit_rows
from octavo.tasks.task import Role

_SPARSE_QUERIES_AT_ONCE = 256


def all_scores(model: Model, queries: Sequence[Any], documents: Sequence[Any]) -> Array:
    """[queries, documents], for results of the model's `predict`."""
    entry = entry_of(model)
    if entry.kind.role is Role.MULTI_VECTOR:
        return max_sim(entry.engine, queries, documents)
    if entry.kind.role is not Role.SPARSE:
        return unit_rows(np.stack(queries)) @ unit_rows(np.stack(documents)).T
    index, blocks = _postings(documents), []
    for first in range(0, len(queries), _SPARSE_QUERIES_AT_ONCE):
        block = _postings(queries[first : first + _SPARSE_QUERIES_AT_ONCE])
        words = np.unique(block[2])  # only these can add to a score
        blocks.append(_dense(*block, words) @ _dense(*index, words).T)
    return np.concatenate(blocks)


def paired_scores(model: Model, first: Sequence[Any], second: Sequence[Any]) -> list[float]:
    return [all_scores(model, [one], [other]).item() for one, other in zip(first, second, strict=True)]


def _postings(vectors: Sequence[Mapping[str, Any]]) -> tuple[int, Array, Array, Array]:
    """How many vectors there are, and each value's vector, word and size."""
    rows = np.repeat(np.arange(len(vectors)), [len(vector["indices"]) for vector in vectors])
    words, values = (np.concatenate([vector[key] for vector in vectors]) for key in ("indices", "values"))
    return len(vectors), rows, words.astype(np.int64), values


def _dense(count: int, rows: Array, words: Array, values: Array, kept: Array) -> Array:
    matrix, is_kept = np.zeros((count, len(kept)), np.float32), np.isin(words, kept)
    matrix[rows[is_kept], np.searchsorted(kept, words[is_kept])] = values[is_kept]
    return matrix
