"""Turns a user's data, in any form that `run` or `predict` takes, into a graph's inputs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from octavo.data.files import Data, Row, Wanted, without_faults
from octavo.data.files.cells import unpacked_texts
from octavo.errors import OctavoError
from octavo.graph.ir import Array, Graph
from octavo.quantization.stages import Sample
from octavo.runtime.cpu import choose_isa
from octavo.runtime.lowering.independence import independent_batch
from octavo.runtime.signature import Signature
from octavo.storage.task_settings import IMAGE, TEXT, TaskSettings
from octavo.tasks import batching, images
from octavo.tasks.registry import task_class
from octavo.tasks.router import is_blank
from octavo.tasks.scores import Scores
from octavo.tasks.sentence_tasks import TextClassification
from octavo.tasks.task import TextTask

_LONG_INPUT = 512
_TOKENS_AT_ONCE = 1024  # calibration returns every layer's input, so a large batch is taken in parts
_FLOATS_AT_ONCE = 1 << 17  # about one image


def _joined_tokens(tokens: Any) -> str:
    words = unpacked_texts(tokens, "'tokens'")
    return words if isinstance(words, str) else " ".join(map(str, words))


def _items(data: Any, wanted: Wanted | None, purpose: str) -> Iterator[Any]:
    """A data file's rows, or an iterable's own items."""
    if isinstance(data, str | os.PathLike | Data):
        return without_faults((data if isinstance(data, Data) else Data.find(data)).rows(wanted))
    if isinstance(data, Iterable) and not isinstance(data, Mapping):
        return iter(data)
    raise OctavoError(f"{purpose} data must be a data file, or an iterable of inputs such as a list")


def texts_and_images(data: Any, purpose: str) -> tuple[list[Any], list[Any]]:
    """The items for each of two towers. One with both a text and an image serves both."""
    found: dict[str, list[Any]] = {TEXT: [], IMAGE: []}
    for item in _items(data, Wanted((TEXT,), 1, (IMAGE,)), purpose):
        fields = item.fields if isinstance(item, Row) else item
        named = [name for name in found if isinstance(fields, Mapping) and not is_blank(fields.get(name))]
        for name in named:
            only = {name: fields[name]}
            found[name].append(item._replace(fields=only) if isinstance(item, Row) else only)
        if not named:
            is_image = images.is_image(item) and not isinstance(item, str)
            found[IMAGE if is_image or (isinstance(fields, Mapping) and "pixel_values" in fields) else TEXT].append(
                item
            )
    return found[TEXT], found[IMAGE]


class InputReader:
    """Converts items to samples of a graph's inputs. `purpose` names the data in errors, as in "calibration"."""

    def __init__(self, graph: Graph, settings: TaskSettings | None, purpose: str) -> None:
        self._graph, self._purpose = graph.extract(graph.outputs), purpose
        self._signature = Signature(self._graph)
        self.splits_batches = bool(independent_batch(self._graph))
        self.image = settings.image if settings else None
        self.task: TextTask | None = None
        if settings is not None and self.image is None:
            kind = task_class(settings.task or TextClassification.name)  # with no task, text is read as for this one
            assert issubclass(kind, TextTask)
            self.task = kind(graph, settings, Scores(choose_isa()))

    def items(self, data: Any) -> Iterator[Any]:
        task, first = self.task, tuple(self._graph.inputs)[:1]
        wanted = Wanted(task.field_names, 1 + task.needs_pair, ("tokens", *first)) if task else None
        return _items(data, Wanted((IMAGE,), 1, first) if self.image else wanted, self._purpose)

    def samples(self, items: Iterable[Any]) -> Iterator[Sample]:
        for index, item in enumerate(items):
            yield from self.samples_of(item, index)

    def samples_of(self, item: Any, index: int) -> list[Sample]:
        label = item.where if isinstance(item, Row) else f"{self._purpose} sample {index}"
        try:
            return [Sample(label, inputs) for inputs in self._inputs_of(item.fields if isinstance(item, Row) else item)]
        except OctavoError as error:
            raise OctavoError(f"{label}: {error}") from None

    def encode(self, texts: Iterable[tuple[str, str | None]]) -> Iterator[dict[str, Array]]:
        assert self.task is not None
        task, request = self.task, self.task.request(self.task.sample_options)
        limit = min(request.max_length or _LONG_INPUT, _LONG_INPUT)
        for text, pair in texts:
            window = task.sample_window(text, pair, request, limit)
            if window.ids:
                yield batching.pad([window], self._graph, task.settings)

    def _inputs_of(self, item: Any) -> Iterator[Mapping[str, Array]]:
        names = list(self._graph.inputs)
        values = (
            list(item.values()) if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else [item]
        )
        is_by_name = isinstance(item, Mapping) and names[0] in item
        # A data set gives an image with its label.
        shown = item.get("image", item) if isinstance(item, Mapping) else next(iter(values), None)
        if self.image and images.is_image(shown):
            yield {names[0]: images.prepare(shown, self.image)[None]}
            return
        if images.is_image(shown) and not isinstance(shown, str | Mapping):
            raise OctavoError(
                "it is an image, and the model has no image processor. Give one, or give inputs as run takes them."
            )
        is_text = not is_by_name and (
            any(isinstance(value, str) for value in values) or (isinstance(item, Mapping) and "tokens" in item)
        )
        if is_text:
            if self.task is None:
                raise OctavoError(
                    "it is text, and the model has no tokenizer. Give one, or give inputs as run takes them."
                )
            if isinstance(item, Mapping) and "tokens" in item and "text" not in item:
                item = _joined_tokens(item["tokens"])
            yield from self.encode([self.task.texts(item)])
            return
        if isinstance(item, list) and all(hasattr(value, "shape") for value in item):
            item = tuple(item)  # as a DataLoader gives it
        arrays, _ = self._signature.bind(item)
        rows = (
            len(arrays[0])
            if self.splits_batches and all(array.shape[:1] == arrays[0].shape[:1] for array in arrays)
            else 0
        )
        step = max(1, _TOKENS_AT_ONCE // arrays[0].shape[1]) if rows and arrays[0].ndim > 1 else rows
        if rows and arrays[0].ndim > 2:
            step = min(step, max(1, _FLOATS_AT_ONCE // max(1, arrays[0][0].size)))
        for part in [slice(first, first + step) for first in range(0, rows, step)] if rows else [...]:
            yield {name: array[part].copy() for name, array in zip(names, arrays, strict=True)}
