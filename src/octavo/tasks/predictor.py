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
from octavo.tasks.image_tasks import ImageTask
from octavo.tasks.results import Results
from octavo.tasks.task import ItemWindow, Task, TextTask

_CHARACTERS_PER_TOKEN = 4.5  # in English; it only sizes chunks, and batches are cut by real counts
_THREADS_PER_GROUP = 8
_LEAST_CHUNKS_PER_GROUP = 4
_IMAGES_PER_BATCH = 4
_LEAST_IMAGE_BATCHES_PER_GROUP = 2

T = TypeVar("T", bound=Task)


class Predictor(ABC, Generic[T]):
    def __init__(self, engine: Engine, task: T) -> None:
        self.task, self._engine, self._threads = task, engine, engine.threads

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan that computes what the task reads. It is lowered on first use."""
        return self._engine.plan(self.task.outputs())

    def predict(self, items: Any, options: Mapping[str, Any], keep_errors: bool = False) -> list[Any]:
        """A result for each item. With `keep_errors`, a bad item's is its ItemError, and the others still run."""
        results = Results(items, keep_errors)
        self._fill(results, options)
        return results.found

    @abstractmethod
    def _fill(self, results: Results, options: Mapping[str, Any]) -> None: ...

    def _share(self, chunks: Sequence[Sequence[int]], work: Callable[[Sequence[int], int], None], groups: int) -> None:
        """Calls `work(chunk, threads)` for each chunk, with the threads split evenly among the groups."""
        share_jobs(chunks, lambda chunk, group: work(chunk, (self._threads + group) // groups), groups)


class ImagePredictor(Predictor[ImageTask]):
    def _fill(self, results: Results, options: Mapping[str, Any]) -> None:
        checked, indices = self.task.checked_options(options), range(len(results.items))
        # Unless the graph proves otherwise, batch mates could change an image's result.
        size = 1 if self.plan.lowered.batch is None else _IMAGES_PER_BATCH
        batches = [indices[first : first + size] for first in indices[::size]]

        def predict_batch(batch: Sequence[int], threads: int) -> None:
            pixels = results.each(batch, lambda index: self.task.pixels(results.items[index]))
            if pixels:
                outputs = self.plan.run(self.task.inputs(list(pixels.values())), threads)
                results.fill(pixels, self.task.results(list(outputs.values()), checked))

        self._share(batches, predict_batch, max(1, min(self._threads, len(batches) // _LEAST_IMAGE_BATCHES_PER_GROUP)))


class TextPredictor(Predictor[TextTask]):
    def _fill(self, results: Results, options: Mapping[str, Any]) -> None:
        request = self.task.request(options)
        texts = results.each(range(len(results.items)), lambda index: self.task.texts(results.items[index]))
        estimates = {
            index: (len(request.prompt) + len(text) + len(pair or "")) / _CHARACTERS_PER_TOKEN + 2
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

    def compute(self, parts: Sequence[ItemWindow], threads: int) -> None:
        """Fills in the outputs of these windows, whose items may come from different requests."""
        lowered = self.plan.lowered
        # Unless the graph proves otherwise, batch mates or padding could change an item's result.
        budget = 0 if lowered.batch is None else 2 * self.task.batch_tokens * threads
        may_pad = "attention_mask" in lowered.graph.inputs and not lowered.packing.depends_on_length
        for batch in batching.batches([len(item.windows[place].ids) for item, place in parts], budget, may_pad):
            self._compute_batch([parts[index] for index in batch], threads)

    def _compute_batch(self, parts: Sequence[ItemWindow], threads: int) -> None:
        graph, windows = self.plan.lowered.graph, [item.windows[place] for item, place in parts]
        inputs = batching.pad(windows, graph, self.task.settings)
        if PROMPT_LENGTH in graph.inputs and not self.task.settings.chat:  # a template's system turn is pooled too
            length_of = functools.cache(self.task.tokenizer.prompt_length)
            inputs[PROMPT_LENGTH] = np.array([length_of(item.request.prompt) for item, _ in parts])
        try:
            kept = self.task.by_window(list(self.plan.run(inputs, threads).values()), parts, self._engine, threads)
        except OctavoError as error:
            if len(parts) == 1:
                parts[0][0].error = str(error)
            else:
                for part in parts:  # alone, so that only the item at fault fails
                    self._compute_batch([part], threads)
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
