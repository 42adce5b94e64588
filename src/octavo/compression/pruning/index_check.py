"""Whether a pruned embedder's vectors still work against an index that the original built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.graph.ir import Array
from octavo.model import Model

_NEIGHBOURS, _LEAST_ITEMS, _MOST_ITEMS = 10, 4, 1000
_TOLERANCE, _LEAST_FOUND = 0.01, 0.75


@dataclass(frozen=True)
class IndexCheck:
    """Each item searched the others. The shares are of the original's nearest `neighbours` that were found."""

    items: int
    neighbours: int
    mean_cosine: float
    least_cosine: float
    found_in_old_index: float
    found_in_new_index: float

    @property
    def old_index_works(self) -> bool:
        return self.found_in_old_index >= max(self.found_in_new_index - _TOLERANCE, _LEAST_FOUND)

    def __str__(self) -> str:
        verdict = "still works" if self.old_index_works else "should be built again"
        return (
            f"{verdict}: new queries find {self.found_in_old_index:.0%} of the same {self.neighbours} nearest in it, "
            f"and {self.found_in_new_index:.0%} in a new one, among {self.items} items. "
            f"Cosine with the old vector: {self.mean_cosine:.3f} on average, {self.least_cosine:.3f} at worst"
        )


def check_index(original: Model, pruned: Model, items: Sequence[Any]) -> IndexCheck | None:
    items = list({repr(item): item for item in items}.values())[:_MOST_ITEMS]
    if len(items) < _LEAST_ITEMS:
        return None
    vectors = (np.stack(model.predict(items)) for model in (original, pruned))
    old, new = (side / np.linalg.norm(side, axis=1, keepdims=True).clip(1e-12) for side in vectors)
    count = min(_NEIGHBOURS, len(items) // _LEAST_ITEMS)

    def nearest(queries: Array, index: Array) -> Array:
        scores = queries @ index.T
        np.fill_diagonal(scores, -np.inf)
        return np.argpartition(-scores, count, axis=1)[:, :count]

    expected, cosines = nearest(old, old), (old * new).sum(1)
    found = (float((nearest(new, index)[:, :, None] == expected[:, None]).any(2).mean()) for index in (old, new))
    return IndexCheck(len(items), count, float(cosines.mean()), float(cosines.min()), *found)
