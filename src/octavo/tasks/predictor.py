"""Runs a task over a list of items, in order, keeping every thread busy.

With many items, the threads form groups that each take whole chunks of them. So one group tokenizes or decodes images
while another computes, and a group's steps wait for fewer threads.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from octavo.errors import OctavoError
from octavo.runtime import Engine, Plan
from octavo.runtime.workers import share_jobs
from octavo.storage.task_settings import PROMPT_LENGTH
from octavo.tasks import batching
from octavo.tasks.image_tasks import ImageItem, ImageTask
from octavo.tasks.results import Results
from octavo.tasks.task import Item, ItemWindow, Request, Task, TextTask

_CHARACTERS_PER_TOKEN = 4.5  # in English; it only sizes chunks, and batches are cut by real counts
_THREADS_PER_GROUP = 8
_LEAST_CHUNKS_PER_GROUP = 4
_IMAGES_PER_BATCH = 4
_LEAST_IMAGE_BATCHES_PER_GROUP = 2

T = TypeVar("T", bound=Task)


class Predictor(ABC, Generic[T]):
    """A server takes items through the stages itself: `start`, `compute` with other requests' windows, and `finish`."""

    def __init__(self, engine: Engine, task: T) -> None:
        self.task, self._engine, self._threads = task, engine, engine.threads

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan that computes what the task reads. It is lowered on first use."""
        return self._engine.plan(self.task.outputs())

    def predict(
        self,
        items: Any,
        options: Mapping[str, Any],
        keep_errors: bool = False,
        on_done: Callable[[int], object] | None = None,
    ) -> list[Any]:
        """A result for each item. With `keep_errors`, a bad item's is its ItemError, and the others still run.

        `on_done` hears, on any thread, how many more items have their results.
        """
        results = Results(items, keep_errors, on_done)
        self._fill(results, options)
        return results.found

    @abstractmethod
    def _fill(self, results: Results, options: Mapping[str, Any]) -> None: ...

    def _share(self, chunks: Sequence[Sequence[int]], work: Callable[[Sequence[int], int], None], groups: int) -> None:
        """Calls `work(chunk, threads)` for each chunk, with the threads split evenly among the groups."""
        share_jobs(chunks, lambda chunk, group: work(chunk, (self._threads + group) // groups), groups)


class ImagePredictor(Predictor[ImageTask]):
    def _fill(self, results: Results, options: Mapping[str, Any]) -> None:
        checked, indices, size = self.task.checked_options(options), range(len(results.items)), self._batch_size
        batches = [indices[first : first + size] for first in indices[::size]]

        def predict_batch(batch: Sequence[int], threads: int) -> None:
            items = results.each(batch, lambda index: self.start(results.items[index], checked))
            if items:
                self.compute([(item, 0) for item in items.values()], threads)
                results.fill(items, self.finish(list(items.values())))

        self._share(batches, predict_batch, max(1, min(self._threads, len(batches) // _LEAST_IMAGE_BATCHES_PER_GROUP)))

    @property
    def _batch_size(self) -> int:
        """The most images in one call.

        Unless the graph proves otherwise, batch mates could change an image's result.
        """
        return 1 if self.plan.lowered.batch is None else _IMAGES_PER_BATCH

    def start(self, given: Any, request: Mapping[str, Any]) -> ImageItem:
        return ImageItem(request, self.task.pixels(given), [()])

    def compute(self, parts: Sequence[tuple[ImageItem, int]], threads: int) -> None:
        for first in range(0, len(parts), self._batch_size):
            items = [item for item, _ in parts[first : first + self._batch_size]]
            outputs = self.plan.run(self.task.inputs([item.pixels for item in items]), threads)
            for row, item in enumerate(items):
                item.outputs[0] = [array[row] for array in outputs.values()]

    def finish(self, items: Sequence[ImageItem]) -> list[Any]:
        outputs = [np.stack(rows) for rows in zip(*(item.outputs[0] for item in items), strict=True)]
        return self.task.results(outputs, items[0].request)


class TextPredictor(Predictor[TextTask]):
    def _fill(self, results: Results, options: Mapping[str, Any]) -> None:
        request = self.task.request(options)
        texts = results.each(range(len(results.items)), lambda index: self.task.texts(results.items[index]))
        readings = max(1, len(self.task.added_texts(request.options)))
        estimates = {
            index: readings * ((len(request.prompt) + len(text) + len(pair or "")) / _CHARACTERS_PER_TOKEN + 2)
            for index, (text, pair) in texts.items()
        }
        groups = min(self._threads, max(2, self._threads // _THREADS_PER_GROUP))
        if (
            sum(estimates.values()) < _LEAST_CHUNKS_PER_GROUP * self.task.batch_tokens * self._threads
            or len(texts) < _LEAST_CHUNKS_PER_GROUP * groups
        ):
            groups = 1

        def predict_chunk(chunk: Sequence[int], threads: int) -> None:
            tokenized = results.each(chunk, lambda index: self.task.tokenize(*texts[index], request))
            self.compute([(item, place) for item in tokenized.values() for place in range(len(item.windows))], threads)
            for index in chunk:
                if index in tokenized and (reason := tokenized[index].error):
                    del tokenized[index]
                    results.fail(index, reason)
            if tokenized:
                results.fill(tokenized, self.task.results(list(tokenized.values()), request))

        self._share(_chunks(estimates, self.task.batch_tokens * (self._threads // groups)), predict_chunk, groups)

    def start(self, given: tuple[str, str | None] | list[int], request: Request) -> Item:
        """Tokenizes one or two texts, or takes token ids."""
        return self.task.tokenize(*given, request) if isinstance(given, tuple) else self.task.from_ids(given, request)

    def finish(self, items: Sequence[Item]) -> list[Any]:
        return self.task.lazy_results(items, items[0].request)

    def compute(self, parts: Sequence[ItemWindow], threads: int) -> None:
        """Fills in the outputs of these windows, whose items may come from different requests."""
        by_plan: dict[Plan, list[ItemWindow]] = {}
        for part in parts:
            by_plan.setdefault(self._plan_for(part[0].request), []).append(part)
        for plan, group in by_plan.items():
            # Unless the graph proves otherwise, batch mates or padding could change an item's result.
            budget = 0 if plan.lowered.batch is None else 2 * self.task.batch_tokens * threads
            may_pad = "attention_mask" in plan.lowered.graph.inputs and not plan.lowered.packing.depends_on_length
            for batch in batching.batches([item.token_count(place) for item, place in group], budget, may_pad):
                self._compute_batch(plan, [group[index] for index in batch], threads)

    def _plan_for(self, request: Request) -> Plan:
        if request.token_output is None and not request.reads_masked:
            return self.plan
        outputs = {"tokens": request.token_output} if request.token_output else self.task.outputs()
        return self._engine.plan(outputs, reads_masked=request.reads_masked)

    def _compute_batch(self, plan: Plan, parts: Sequence[ItemWindow], threads: int) -> None:
        graph, windows = plan.lowered.graph, [item.windows[place] for item, place in parts]
        inputs = batching.pad(windows, graph, self.task.settings)
        if PROMPT_LENGTH in graph.inputs and not self.task.settings.chat:  # a template's system turn is pooled too
            length_of = functools.cache(self.task.tokenizer.prompt_length)
            inputs[PROMPT_LENGTH] = np.array([length_of(item.request.prompt) for item, _ in parts])
        try:
            kept = self.task.by_window(list(plan.run(inputs, threads).values()), parts, self._engine, threads)
        except OctavoError as error:
            if len(parts) == 1:
                parts[0][0].error = str(error)
            else:
                for part in parts:  # alone, so that only the item at fault fails
                    self._compute_batch(plan, [part], threads)
            return
        for (item, place), outputs in zip(parts, kept, strict=True):
            item.outputs[place] = tuple(outputs)  # which, unlike a list, the garbage collector stops visiting


def _chunks(estimates: Mapping[int, float], budget: int) -> list[list[int]]:
    """Indices in chunks of about `budget` tokens. The longest come first, so that the groups finish together."""
    chunks: list[list[int]] = []
    room = 0.0
    for index in sorted(estimates, key=estimates.__getitem__, reverse=True):
        if room <= 0:
            chunks.append([])
            room = budget
        chunks[-1].append(index)
        room -= estimates[index]
    return chunks
