"""The tasks that take images, and what runs them over a list."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.runtime import Engine, Plan
from octavo.runtime.workers import share_jobs
from octavo.storage.task_settings import TaskSettings
from octavo.tasks import images
from octavo.tasks.answers import Embedder, best_labels
from octavo.tasks.results import Results
from octavo.tasks.scores import Scores
from octavo.tasks.task import Task

_BATCH = 4  # images
_LEAST_BATCHES_PER_LANE = 2


class ImageTask(Task):
    fields = ("image", None)

    def inputs(self, items: Sequence[Array]) -> dict[str, Array]:
        return {next(iter(self.graph.inputs)): np.stack(items)}

    def pixels(self, item: Any) -> Array:
        """A mapping may have other fields beside the image."""
        assert self.settings.image is not None
        if isinstance(item, Mapping) and not (images.is_image(item) or "image" in item):
            raise OctavoError(f"it has no 'image', only: {', '.join(map(str, item)) or 'nothing'}")
        return images.prepare(item.get("image", item) if isinstance(item, Mapping) else item, self.settings.image)

    @abstractmethod
    def results(self, outputs: Sequence[Array], own: Mapping[str, Any]) -> list[Any]:
        """For a batch."""


class ImageClassification(ImageTask):
    options = ("top_k", "activation")

    def results(self, outputs: Sequence[Array], own: Mapping[str, Any]) -> list[Any]:
        scores = self.scores(own.get("activation") or self.settings.activation, outputs[0])
        return [best_labels(row, self.settings.labels, own.get("top_k", 5)) for row in scores.tolist()]


class ImageEmbedding(Embedder, ImageTask):
    def results(self, outputs: Sequence[Array], own: Mapping[str, Any]) -> list[Any]:
        return self.vectors(list(zip(*outputs, strict=True)), own)


class ImagePredictor:
    """With many images, the threads form lanes that each take whole batches, so that all of them decode too."""

    def __init__(self, engine: Engine, settings: TaskSettings) -> None:
        kind = ImageEmbedding if settings.task == "image-embedding" else ImageClassification
        self.task: ImageTask = kind(engine.graph, settings, Scores(engine.isa))
        self._engine, self._threads = engine, engine.threads

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan that computes what the task reads. It is lowered on first use."""
        return self._engine.plan(self.task.outputs())

    def predict(self, items: Any, options: Mapping[str, Any], keep_errors: bool = False) -> list[Any]:
        """With `keep_errors`, a bad item's result is its ItemError, and the others still run."""
        results, own = Results(items, keep_errors), self.task.own_options(options)
        indices = range(len(results.items))
        # Unless the graph proves otherwise, batch mates could change an image's result.
        size = 1 if self.plan.lowered.batch is None else _BATCH
        batches = [indices[first : first + size] for first in indices[::size]]
        lanes = max(1, min(self._threads, len(batches) // _LEAST_BATCHES_PER_LANE))

        def predict_batch(batch: range, lane: int) -> None:
            pixels = results.each(batch, lambda index: self.task.pixels(results.items[index]))
            if pixels:
                outputs = self.plan.run(self.task.inputs(list(pixels.values())), (self._threads + lane) // lanes)
                results.fill(pixels, self.task.results(list(outputs.values()), own))

        share_jobs(batches, predict_batch, lanes)
        return results.found
