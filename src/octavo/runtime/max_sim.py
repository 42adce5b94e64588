"""ColBERT's late interaction, on the native kernels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from octavo import _core
from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.runtime.engine import Engine

_QUERY_TOKENS_AT_ONCE = 512  # which stay in each core's cache while the documents pass
EMPTY_DOCUMENT_SCORE = -1e9  # as in sentence-transformers, so that it ranks last


def max_sim(engine: Engine, queries: Sequence[Array], documents: Sequence[Array]) -> Array:
    """For each query and document, the sum of each query token's highest dot product with a token of the document."""
    queries, documents = ([np.ascontiguousarray(one, np.float32) for one in side] for side in (queries, documents))
    shapes = {one.shape[1:] for one in (*queries, *documents)}
    if len(shapes) > 1 or any(len(shape) != 1 or not shape[0] for shape in shapes):
        raise OctavoError("MaxSim takes matrices of [tokens, dimension], all with the same dimension")
    scores, first = np.empty((len(queries), len(documents)), np.float32), 0
    while first < len(queries):
        totals = itertools.accumulate(map(len, queries[first : first + _QUERY_TOKENS_AT_ONCE]))
        ends = [end for place, end in enumerate(totals) if place == 0 or end <= _QUERY_TOKENS_AT_ONCE]
        group = slice(first, first := first + len(ends))
        tokens = np.concatenate(queries[group])
        _core.max_sim(engine.isa, tokens, ends, documents, scores[group], engine.threads, engine.machine.cpus)
    scores[:, [place for place, document in enumerate(documents) if not len(document)]] = EMPTY_DOCUMENT_SCORE
    return scores
