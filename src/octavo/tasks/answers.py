"""The results that text and image tasks share: ranked labels, and vectors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from octavo.errors import checked_flag
from octavo.graph import sizes
from octavo.graph.ir import Array, Graph
from octavo.storage.task_settings import EMBEDDING, UNNORMALIZED, TaskSettings
from octavo.tasks.columns import ColumnType, Vector
from octavo.tasks.task import Task

LABEL_FIELDS: dict[str, type] = {"label": str, "score": float}


def best_labels(scores: Sequence[float], labels: Sequence[str], count: int | None) -> list[dict[str, Any]]:
    order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    return [{"label": labels[index], "score": scores[index]} for index in order[:count]]


class Embedder(Task):
    options: ClassVar[tuple[str, ...]] = ("dimensions", "normalize")
    embeds = pools = True

    @classmethod
    def fits_settings(cls, settings: TaskSettings, graph: Graph) -> bool:
        shape = graph.types[graph.extra_outputs[EMBEDDING]].shape if EMBEDDING in graph.extra_outputs else ()
        is_vector = len(shape) == 2 and isinstance(shape[1], int)
        return is_vector and (not settings.normalized or UNNORMALIZED in graph.extra_outputs)

    def columns(self, options: Mapping[str, Any]) -> dict[str, ColumnType]:
        return {"embedding": Vector(options.get("dimensions") or self.dimension)}

    def outputs(self) -> dict[str, str]:
        names = (EMBEDDING, UNNORMALIZED) if self.settings.normalized else (EMBEDDING,)
        return {name: self.graph.extra_outputs[name] for name in names}

    @property
    def dimension(self) -> int:
        return sizes.evaluate(self.graph.types[self.graph.extra_outputs[EMBEDDING]].shape[-1], {})

    def checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        self.check_dimensions(options)
        checked_flag("normalize", options.get("normalize"))
        return super().checked_options(options)

    def vectors(self, outputs: Sequence[Sequence[Array]], options: Mapping[str, Any]) -> list[Array]:
        """Each item's embedding, shortened and normalized as asked, from its row of each output."""
        kept = options.get("dimensions") or self.dimension
        normalize = self.settings.normalized if options.get("normalize") is None else options["normalize"]
        vectors = [rows[0 if normalize else -1][:kept].copy() for rows in outputs]
        is_done = not normalize or (self.settings.normalized and kept == self.dimension)
        return vectors if is_done else list(map(_unit_length, vectors))


def _unit_length(vector: Array) -> Array:
    # An exact sum, since the order of NumPy's depends on the CPU.
    return vector / np.float32(max(math.sqrt(math.fsum(np.square(vector, dtype=np.float64).tolist())), 1e-12))


def unit_rows(vectors: Array) -> Array:
    """Each row at unit length. A running sum has a fixed order, and is quicker for many rows than an exact one."""
    squares = np.square(vectors, dtype=np.float64).cumsum(axis=-1)[..., -1:]
    return vectors / np.maximum(np.sqrt(squares), 1e-12).astype(np.float32)
