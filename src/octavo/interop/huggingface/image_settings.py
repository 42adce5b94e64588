"""Fills in what `predict` needs for images."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from octavo.errors import OctavoError
from octavo.graph.builder import Builder
from octavo.graph.ir import Graph, Origin
from octavo.interop.huggingface.checkpoint import Checkpoint
from octavo.interop.huggingface.task_settings import class_activation, class_labels, with_embedding
from octavo.storage.image_settings import Preparation
from octavo.storage.task_settings import EMBEDDING, TaskSettings
from octavo.tasks.image_tasks import ImageClassification
from octavo.tasks.registry import task_class
from octavo.tasks.zero_shot import ZeroShotImages

_POOLED_OUTPUTS = ("image_embeds", "pooler_output", "sentence_embedding")


def prepare_for_images(
    graph: Graph, image: Preparation, task: str | None, config: Any
) -> tuple[Graph, TaskSettings | None]:
    """A vision model's graph and settings. With no task, it is a classifier if it can be one."""
    if task is None and not ImageClassification.fits_outputs(graph):
        return graph, None
    kind = task_class(task_class(task).for_images or task) if task else ImageClassification
    if not kind.takes_images:
        raise OctavoError(f"this model takes images, so it cannot do {task}")
    graph = kind.adapted(graph)
    kind.check_graph(graph, image)
    if not kind.pools:  # transformers' pipeline drops alpha before its processor could lay the image on white
        image = replace(image, on_white=False)
    labels = class_labels(graph, kind, config) if kind.has_labels else ()
    activation = class_activation(kind, config, len(labels)) if kind.has_labels else "none"
    settings = TaskSettings(task=kind.name, labels=labels, activation=activation, image=image)
    kind.check_imported(settings)
    return _with_embedding(graph) if kind.pools else graph, settings


def prepare_image_tower(graph: Graph, checkpoint: Checkpoint) -> tuple[Graph, TaskSettings]:
    """The graph and settings of CLIP's tower for images. Any modules after the towers serve both."""
    tower, image = checkpoint.model, checkpoint.image
    assert image is not None
    task_class(checkpoint.task).check_graph(graph, image)
    settings = TaskSettings(task=checkpoint.task, image=image)
    if checkpoint.task == ZeroShotImages.name:
        settings = replace(
            settings,
            image=replace(image, on_white=False),  # as for any classifier
            activation="sigmoid" if tower.is_siglip else "softmax",
            logit_scale=tower.logit_scale,
            logit_bias=tower.logit_bias,
        )
    return with_embedding(graph, checkpoint, settings)


def image_vector_output(graph: Graph) -> str:
    """The output that an image's embedding comes from: a pooled one, or else the first."""
    return next((name for name in _POOLED_OUTPUTS if name in graph.outputs), next(iter(graph.outputs)))


def _with_embedding(graph: Graph) -> Graph:
    """Adds the embedding: the model's pooled output, or else the mean over its tokens or its feature map."""
    builder = Builder.extending(graph)
    builder.stand_for("pooling", Origin("pooling", "Pooling"))
    value = graph.outputs[image_vector_output(graph)]
    shape = builder.shape(value)
    if len(shape) not in (2, 3, 4):
        raise OctavoError(f"an embedding must be [batch, features], but this model gives {builder.types[value]}")
    features = shape[1] if len(shape) == 4 else shape[-1]
    for axis in {2: (), 3: (1,), 4: (2, 3)}[len(shape)]:
        if shape[axis] != 1:
            count = builder.convert(builder.size_value(shape[axis]), "float32")
            value = builder.apply("div", builder.reduce("sum", value, axis), count)
    return builder.successor_to(graph, extra_outputs={EMBEDDING: builder.reshape(value, (shape[0], features))})
