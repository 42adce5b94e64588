"""Reads the user's data once, and parts it into what training learns from and what it is measured on."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

from octavo.compiler.pipeline import Source
from octavo.compression.training.examples import Batch
from octavo.data.files import Row
from octavo.data.samples.user_data import InputReader
from octavo.debugging.subjects.opening import as_items, labelled
from octavo.tasks.registry import task_class
from octavo.tasks.task import Role

_TEXT_FIELDS = ("text", "text_pair", "question", "context")


class PartedData:
    """Once `batches` has been read, `held_out` is a sample of `share` of the items, or of `most` if that is fewer.

    If that would be under `fewest`, all the items do both, and `is_apart` is false.
    """

    def __init__(
        self, source: Source, data: Any, share: float = 0.0, most: int = 0, fewest: int = 0, work: str = "pruning"
    ) -> None:
        graph, settings = source.in_float, source.imported.settings
        self.reader, self._share, self._most = InputReader(graph, settings, work), share, most
        self._items, self._inputs = self.reader.items(as_items(data)), list(graph.extract(graph.outputs).inputs)
        self._has_task = settings is not None and settings.task is not None
        task = task_class(settings.task if settings else None)
        self.is_embedder, self._embeds_text = task.pools, task.role is Role.EMBEDDER
        self.held_out: list[Any] = []
        self.is_apart, self._fewest = True, fewest

    def batches(self) -> Iterator[Batch]:
        chance, held = random.Random(0), self.held_out
        first = list(itertools.islice(self._items, math.ceil(self._fewest / self._share) if self._fewest else 0))
        if self._share * len(first) < self._fewest:
            self.held_out, self.is_apart, self._most = first, False, 0
        for index, item in enumerate(itertools.chain(first, self._items)):
            if len(held) < min(self._most, math.floor(self._share * (index + 1))):
                held.append(item)
                continue
            if (place := chance.randrange(index + 1)) < len(held):
                held[place], item = item, held[place]
            for one in self.inputs_in(item):
                yield from (dict(sample.inputs) for sample in self.reader.samples_of(one, index))

    def inputs_in(self, item: Any) -> list[Any]:
        """An item without its label. An embedder takes each of its texts by itself."""
        fields = item.fields if isinstance(item, Row) else item
        if not self._has_task:
            return [labelled(item, self._inputs)[0]]
        if not (self._embeds_text and self.reader.task and isinstance(fields, Mapping)):
            return [item]
        texts = [{"text": fields[name]} for name in _TEXT_FIELDS if isinstance(fields.get(name), str)]
        return [Row(item.where, text) if isinstance(item, Row) else text for text in texts] or [item]
