"""The tasks that take images."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.tasks import images
from octavo.tasks.answers import LABEL_FIELDS, Embedder, best_labels
from octavo.tasks.columns import Records
from octavo.tasks.task import Task


@dataclass(slots=True)
class ImageItem:
    """A prepared image. Like a text's item it has outputs for each window, of which it has one."""

    request: Mapping[str, Any]  # the call's checked options
    pixels: Array
    outputs: list[Sequence[Array]]
    error: str | None = None

    def token_count(self, place: int) -> int:
        return 0


class ImageTask(Task):
    takes_images = True
    fields = ("image", None)

    def inputs(self, items: Sequence[Array]) -> dict[str, Array]:
        return {next(iter(self.graph.inputs)): np.stack(items)}

    def pixels(self, item: Any) -> Array:
        """An item's pixel values. A mapping may have other fields beside the image."""
        assert self.settings.image is not None
        if isinstance(item, Mapping) and not (images.is_image(item) or "image" in item):
            raise OctavoError(f"it has no 'image', only: {', '.join(map(str, item)) or 'nothing'}")
        return images.prepare(item.get("image", item) if isinstance(item, Mapping) else item, self.settings.image)

    @abstractmethod
    def results(self, outputs: Sequence[Array], options: Mapping[str, Any]) -> list[Any]:
        """What `predict` returns for each image of a batch."""


class ImageClassification(ImageTask):
    name = "image-classification"
    options = ("top_k", "activation")
    result_columns = {"labels": Records(LABEL_FIELDS)}
    output_ranks = (2,)
    heads = ("ForImageClassification", "ForImageClassificationWithTeacher")
    has_labels = has_problem_type = True
    inference_parameters = {"top_k": "top_k", "function_to_apply": "activation"}

    def results(self, outputs: Sequence[Array], options: Mapping[str, Any]) -> list[Any]:
        scores = self.scores(options.get("activation") or self.settings.activation, outputs[0])
        return [best_labels(row, self.settings.labels, options.get("top_k", 5)) for row in scores.tolist()]


class ImageEmbedding(Embedder, ImageTask):
    name = "image-embedding"
    heads = ("Model",)

    def results(self, outputs: Sequence[Array], options: Mapping[str, Any]) -> list[Any]:
        return self.vectors(list(zip(*outputs, strict=True)), options)
