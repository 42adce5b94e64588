"""Turns windows into padded batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from octavo.graph.ir import Array, Graph
from octavo.storage.task_settings import TaskSettings
from octavo.tasks.tokenizer import Window


def ids_input(graph: Graph) -> str:
    return next(name for name, spec in graph.inputs.items() if spec.default is None)


def pad(windows: Sequence[Window], graph: Graph, settings: TaskSettings) -> dict[str, Array]:
    """A batch's inputs, padded on the right, where padding moves no position."""
    lengths = np.array([len(window.ids) for window in windows])
    least = graph.limits["tokens"].least if "tokens" in graph.limits and "attention_mask" in graph.inputs else 1
    real = np.arange(max(lengths.max(), least)) < lengths[:, None]
    ids = np.full(real.shape, settings.pad_id, np.int64)
    ids[real] = [token for window in windows for token in window.ids]
    inputs: dict[str, Array] = {ids_input(graph): ids}
    if "attention_mask" in graph.inputs:
        attended = lengths - [window.masked for window in windows]
        inputs["attention_mask"] = (np.arange(real.shape[1]) < attended[:, None]).astype(np.int64)
    if "token_type_ids" in graph.inputs:
        inputs["token_type_ids"] = np.zeros_like(ids)
        if settings.uses_token_types:
            inputs["token_type_ids"][real] = [kind for window in windows for kind in window.type_ids]
    return inputs


def batches(lengths: Sequence[int], budget: int, may_pad: bool) -> Iterator[list[int]]:
    """Groups indices into batches of similar lengths, within a budget of padded tokens unless one exceeds it alone."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if batch and (
            (len(batch) + 1) * lengths[batch[0]] > budget or not (may_pad or lengths[index] == lengths[batch[0]])
        ):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
