"""Fills in what `predict` needs for images."""

from __future__ import annotations

from typing import Any

from octavo.errors import OctavoError
from octavo.graph.builder import Builder
from octavo.graph.ir import Graph, Origin
from octavo.interop.huggingface.task_settings import class_activation, class_labels
from octavo.storage.image_settings import Preparation
from octavo.storage.task_settings import EMBEDDING, EMBEDDING_TASKS, TaskSettings, check_task_fits

_POOLED_OUTPUTS = ("image_embeds", "pooler_output", "sentence_embedding")


def prepare_for_images(
    graph: Graph, image: Preparation, task: str | None, config: Any
) -> tuple[Graph, TaskSettings | None]:
    """With no task, a model whose first output is [batch, classes] is a classifier, and any other only has `run`."""
    output = graph.types[next(iter(graph.outputs.values()))]
    if task in EMBEDDING_TASKS:
        check_task_fits(graph, "image-embedding", image)
        return _with_embedding(graph), TaskSettings(task="image-embedding", image=image)
    if task not in (None, "image-classification"):
        raise OctavoError(f"this model takes images, so it cannot do {task}")
    if task is None and output.rank != 2:
        return graph, None
    check_task_fits(graph, "image-classification", image)
    labels = class_labels(graph, config)
    activation = class_activation(getattr(config, "problem_type", None), len(labels))
    return graph, TaskSettings(task="image-classification", labels=labels, activation=activation, image=image)


def _with_embedding(graph: Graph) -> Graph:
    """The model's own pooled output, or else the mean over its tokens or its feature map."""
    builder = Builder.extending(graph)
    builder.stand_for("pooling", Origin("pooling", "Pooling"))
    value = graph.outputs[next(filter(graph.outputs.__contains__, _POOLED_OUTPUTS), next(iter(graph.outputs)))]
    shape = builder.shape(value)
    if len(shape) not in (2, 3, 4):
        raise OctavoError(f"an embedding must be [batch, features], but this model gives {builder.types[value]}")
    features = shape[1] if len(shape) == 4 else shape[-1]
    for axis in {2: (), 3: (1,), 4: (2, 3)}[len(shape)]:
        if shape[axis] != 1:
            count = builder.convert(builder.size_value(shape[axis]), "float32")
            value = builder.apply("div", builder.reduce("sum", value, axis), count)
    return builder.successor_to(graph, extra_outputs={EMBEDDING: builder.reshape(value, (shape[0], features))})
