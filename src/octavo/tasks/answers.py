"""The results that text and image tasks share: ranked labels, and vectors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octavo.errors import OctavoError, positive_integer
from octavo.graph import sizes
from octavo.graph.ir import Array
from octavo.storage.task_settings import EMBEDDING, UNNORMALIZED
from octavo.tasks.task import Task


def best_labels(scores: Sequence[float], labels: Sequence[str], count: int | None) -> list[dict[str, Any]]:
    order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    return [{"label": labels[index], "score": scores[index]} for index in order[:count]]


class Embedder(Task):
    options = ("dimensions", "normalize")

    def outputs(self) -> dict[str, str]:
        names = (EMBEDDING, UNNORMALIZED) if self.settings.normalized else (EMBEDDING,)
        return {name: self.graph.extra_outputs[name] for name in names}

    @property
    def dimension(self) -> int:
        return sizes.evaluate(self.graph.types[self.graph.extra_outputs[EMBEDDING]].shape[-1], {})

    def own_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        if (
            options.get("dimensions") is not None
            and positive_integer("dimensions", options["dimensions"]) > self.dimension
        ):
            raise OctavoError(f"dimensions is {options['dimensions']}, but the model's vectors have {self.dimension}")
        if options.get("normalize") not in (None, True, False):
            raise OctavoError(f"normalize must be true or false, not {options['normalize']!r:.40}")
        return super().own_options(options)

    def vectors(self, outputs: Sequence[Sequence[Array]], own: Mapping[str, Any]) -> list[Array]:
        """From each item's row of each output."""
        kept = own.get("dimensions") or self.dimension
        normalize = self.settings.normalized if own.get("normalize") is None else own["normalize"]
        vectors = [rows[0 if normalize else -1][:kept].copy() for rows in outputs]
        is_done = not normalize or (self.settings.normalized and kept == self.dimension)
        return vectors if is_done else list(map(_unit_length, vectors))


def _unit_length(vector: Array) -> Array:
    # An exact sum, since the order of NumPy's depends on the CPU.
    return vector / np.float32(max(math.sqrt(math.fsum(np.square(vector, dtype=np.float64).tolist())), 1e-12))
