"""Runs a text task over a list of items, in order, keeping every thread busy."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.ir import Graph
from octavo.runtime import Engine, Plan
from octavo.runtime.workers import share_jobs
from octavo.storage.task_settings import PROMPT_LENGTH, TaskSettings
from octavo.tasks import batching
from octavo.tasks.language_modeling import LanguageModeling
from octavo.tasks.question_answering import QuestionAnswering
from octavo.tasks.results import Results
from octavo.tasks.scores import Scores
from octavo.tasks.sentence_tasks import Embedding, Rerank, TextClassification
from octavo.tasks.task import Part, TextTask
from octavo.tasks.token_tasks import FillMask, TokenClassification

_TASKS: dict[str, type[TextTask]] = {
    "text-classification": TextClassification,
    "token-classification": TokenClassification,
    "question-answering": QuestionAnswering,
    "fill-mask": FillMask,
    "embedding": Embedding,
    "rerank": Rerank,
    "language-modeling": LanguageModeling,
}
_CHARACTERS_PER_TOKEN = 4.5  # in English; it only sizes chunks, and batches are cut by real counts
_THREADS_PER_LANE = 8
_LEAST_CHUNKS_PER_LANE = 4


def make_task(graph: Graph, settings: TaskSettings, isa: str) -> TextTask:
    """Without a task, text is still tokenized as for a classifier."""
    return _TASKS[settings.task or "text-classification"](graph, settings, Scores(isa))


class Predictor:
    """Splits items into chunks of similar length. With many, the threads form *lanes* that each take whole
    chunks, so that one lane tokenizes while another computes, and a lane's steps wait for fewer threads."""

    def __init__(self, engine: Engine, settings: TaskSettings) -> None:
        self.task = make_task(engine.graph, settings, engine.isa)
        self._engine, self._threads = engine, engine.threads

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan that computes what the task reads. It is lowered on first use."""
        return self._engine.plan(self.task.outputs())

    def predict(self, items: Any, options: Mapping[str, Any], keep_errors: bool = False) -> list[Any]:
        """With `keep_errors`, a bad item's result is its ItemError, and the others still run."""
        results, request = Results(items, keep_errors), self.task.request(options)
        texts = results.each(range(len(results.items)), lambda index: self.task.texts(results.items[index]))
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
            tokenized = results.each(chunk, lambda index: self.task.tokenize(*texts[index], request))
            parts = [(item, place) for item in tokenized.values() for place in range(len(item.windows))]
            self.compute(parts, threads=(self._threads + lane) // lanes)
            for index in chunk:
                if index in tokenized and (reason := tokenized[index].error):
                    del tokenized[index]
                    results.fail(index, reason)
            if tokenized:
                results.fill(tokenized, self.task.results(list(tokenized.values()), request))

        share_jobs(_chunks(estimates, self.task.batch_tokens * (self._threads // lanes)), predict_chunk, lanes)
        return results.found

    def compute(self, parts: Sequence[Part], threads: int) -> None:
        """Fills in the outputs of these windows, whose items may come from different requests."""
        lowered = self.plan.lowered
        # Unless the graph proves otherwise, batch mates or padding could change an item's result.
        budget = 0 if lowered.batch is None else 2 * self.task.batch_tokens * threads
        may_pad = "attention_mask" in lowered.graph.inputs and not lowered.packing.depends_on_length
        for batch in batching.batches([len(item.windows[place].ids) for item, place in parts], budget, may_pad):
            self._compute_batch([parts[index] for index in batch], threads)

    def _compute_batch(self, parts: Sequence[Part], threads: int) -> None:
        graph, windows = self.plan.lowered.graph, [item.windows[place] for item, place in parts]
        inputs = batching.pad(windows, graph, self.task.settings)
        if PROMPT_LENGTH in graph.inputs:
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
            item.outputs[place] = outputs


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
