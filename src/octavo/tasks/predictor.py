"""Runs a task over a list of items, in order, keeping every thread busy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from octavo.errors import ItemError, OctavoError
from octavo.graph.ir import Graph
from octavo.runtime import Engine
from octavo.runtime.workers import share_jobs
from octavo.tasks import batching
from octavo.tasks.question_answering import QuestionAnswering
from octavo.tasks.scores import Scores
from octavo.tasks.sentence_tasks import Embedding, Rerank, TextClassification
from octavo.tasks.task import Item, Task
from octavo.tasks.token_tasks import FillMask, TokenClassification
from octavo.tasks.tokenizer import TextTokenizer
from octavo.text_settings import PROMPT_LENGTH, TextSettings

_TASKS: dict[str, type[Task]] = {
    "text-classification": TextClassification,
    "token-classification": TokenClassification,
    "question-answering": QuestionAnswering,
    "fill-mask": FillMask,
    "embedding": Embedding,
    "rerank": Rerank,
}
_CHARACTERS_PER_TOKEN = 4.5  # in English; it only sizes chunks, and batches are cut by real counts
_THREADS_PER_LANE = 8
_LEAST_CHUNKS_PER_LANE = 4

T = TypeVar("T")
Part = tuple[Item, int]  # one of an item's windows


def make_task(graph: Graph, settings: TextSettings, isa: str) -> Task:
    """Without a task, text is still tokenized as for a classifier."""
    return _TASKS[settings.task or "text-classification"](graph, settings, TextTokenizer(settings), Scores(isa))


class Predictor:
    """Splits items into chunks of similar length. With many, the threads form *lanes* that each take whole
    chunks, so that one lane tokenizes while another computes, and a lane's steps wait for fewer threads."""

    def __init__(self, engine: Engine, settings: TextSettings) -> None:
        self.task = make_task(engine.graph, settings, engine.isa)
        self._threads = engine.threads
        self._plan = engine.plan(self.task.outputs())
        lowered = self._plan.lowered
        # Unless the graph proves otherwise, batch mates or padding could change an item's result.
        self._may_batch = lowered.batch is not None
        self._may_pad = "attention_mask" in lowered.graph.inputs and not lowered.packing.depends_on_length

    def predict(self, items: Any, options: Mapping[str, Any], keep_errors: bool = False) -> list[Any]:
        """With `keep_errors`, a bad item's result is its ItemError, and the others still run."""
        if isinstance(items, str | bytes | Mapping) or not np.iterable(items):
            raise OctavoError(
                f"predict takes a list of items, not a {type(items).__name__}. For one item, pass [item]."
            )
        request, items = self.task.request(options), list(items)
        results: list[Any] = [None] * len(items)

        def fail(index: int, reason: str) -> None:
            results[index] = ItemError(index, reason)
            if not keep_errors:
                raise results[index] from None

        def each(indices: Iterable[int], work: Callable[[int], T]) -> dict[int, T]:
            done = {}
            for index in indices:
                try:
                    done[index] = work(index)
                except OctavoError as error:
                    fail(index, str(error))
            return done

        texts = each(range(len(items)), lambda index: self.task.texts(items[index]))
        estimates = {
            index: (len(request.prompt) + len(text) + len(pair or "")) / _CHARACTERS_PER_TOKEN + 2
            for index, (text, pair) in texts.items()
        }
        lanes = min(self._threads, max(2, self._threads // _THREADS_PER_LANE))
        if (
            sum(estimates.values()) < _LEAST_CHUNKS_PER_LANE * self.task.batch_tokens * self._threads
            or len(texts) < _LEAST_CHUNKS_PER_LANE * lanes
        ):
            lanes = 1

        def predict_chunk(chunk: list[int], lane: int) -> None:
            tokenized = each(chunk, lambda index: self.task.tokenize(*texts[index], request))
            parts = [(item, place) for item in tokenized.values() for place in range(len(item.windows))]
            self.compute(parts, threads=(self._threads + lane) // lanes)
            for index in chunk:
                if index in tokenized and (reason := tokenized[index].error):
                    del tokenized[index]
                    fail(index, reason)
            found = self.task.results(list(tokenized.values()), request) if tokenized else []
            for index, result in zip(tokenized, found, strict=True):
                results[index] = result

        share_jobs(_chunks(estimates, self.task.batch_tokens * (self._threads // lanes)), predict_chunk, lanes)
        return results

    def compute(self, parts: Sequence[Part], threads: int) -> None:
        """Fills in the outputs of these windows, whose items may come from different requests."""
        budget = 2 * self.task.batch_tokens * threads if self._may_batch else 0
        for batch in batching.batches([len(item.windows[place].ids) for item, place in parts], budget, self._may_pad):
            self._compute_batch([parts[index] for index in batch], threads)

    def _compute_batch(self, parts: Sequence[Part], threads: int) -> None:
        graph, windows = self._plan.lowered.graph, [item.windows[place] for item, place in parts]
        inputs = batching.pad(windows, graph, self.task.settings)
        if PROMPT_LENGTH in graph.inputs:
            length_of = functools.cache(self.task.tokenizer.prompt_length)
            inputs[PROMPT_LENGTH] = np.array([length_of(item.request.prompt) for item, _ in parts])
        try:
            arrays = self._plan.run(inputs, threads).values()
        except OctavoError as error:
            if len(parts) == 1:
                parts[0][0].error = str(error)
            else:
                for part in parts:  # alone, so that only the item at fault fails
                    self._compute_batch([part], threads)
            return
        for row, (item, place) in enumerate(parts):
            length = len(windows[row].ids) if self.task.per_token else None
            item.outputs[place] = [array[row, :length] for array in arrays]


def _chunks(estimates: Mapping[int, float], budget: int) -> list[list[int]]:
    """Longest first, so that lanes finish together."""
    chunks: list[list[int]] = []
    room = 0.0
    for index in sorted(estimates, key=estimates.__getitem__, reverse=True):
        if room <= 0:
            chunks.append([])
            room = budget
        chunks[-1].append(index)
        room -= estimates[index]
    return chunks
