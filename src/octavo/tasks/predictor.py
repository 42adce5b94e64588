"""Runs a task over a list of items, in order, keeping every thread busy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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
from octavo.tasks.task import Item, Request, Task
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


def make_task(graph: Graph, settings: TextSettings, isa: str) -> Task:
    """Without a task, text is still tokenized as for a classifier."""
    return _TASKS[settings.task or "text-classification"](graph, settings, TextTokenizer(settings), Scores(isa))


def _for_item(index: int, work: Callable[..., T], *arguments: Any) -> T:
    try:
        return work(*arguments)
    except OctavoError as error:
        raise ItemError(index, str(error)) from None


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

    def predict(self, items: Any, options: Mapping[str, Any]) -> list[Any]:
        if isinstance(items, str | bytes | Mapping) or not np.iterable(items):
            raise OctavoError(
                f"predict takes a list of items, not a {type(items).__name__}. For one item, pass [item]."
            )
        request = self.task.request(options)
        texts = [_for_item(index, self.task.texts, item) for index, item in enumerate(items)]
        results: list[Any] = [None] * len(texts)

        estimates = [
            (len(request.prompt) + len(text) + len(pair or "")) / _CHARACTERS_PER_TOKEN + 2 for text, pair in texts
        ]
        lanes = min(self._threads, max(2, self._threads // _THREADS_PER_LANE))
        if (
            sum(estimates) < _LEAST_CHUNKS_PER_LANE * self.task.batch_tokens * self._threads
            or len(texts) < _LEAST_CHUNKS_PER_LANE * lanes
        ):
            lanes = 1

        def predict_chunk(chunk: list[int], lane: int) -> None:
            tokenized = [_for_item(index, self.task.tokenize, *texts[index], request) for index in chunk]
            self._compute(tokenized, request, threads=(self._threads + lane) // lanes)
            for index, result in zip(chunk, self.task.results(tokenized, request), strict=True):
                results[index] = result

        share_jobs(_chunks(estimates, self.task.batch_tokens * (self._threads // lanes)), predict_chunk, lanes)
        return results

    def _compute(self, items: Sequence[Item], request: Request, threads: int) -> None:
        graph = self._plan.lowered.graph
        windows = [window for item in items for window in item.windows]
        outputs: list[Any] = [None] * len(windows)
        budget = 2 * self.task.batch_tokens * threads if self._may_batch else 0
        for batch in batching.batches([len(window.ids) for window in windows], budget, self._may_pad):
            inputs = batching.pad([windows[index] for index in batch], graph, self.task.settings)
            if PROMPT_LENGTH in graph.inputs:
                inputs[PROMPT_LENGTH] = np.full(len(batch), self.task.tokenizer.prompt_length(request.prompt))
            arrays = self._plan.run(inputs, threads).values()
            for row, index in enumerate(batch):
                length = len(windows[index].ids) if self.task.per_token else None
                outputs[index] = [array[row, :length] for array in arrays]
        rows = iter(outputs)
        for item in items:
            item.outputs = [next(rows) for _ in item.windows]


def _chunks(estimates: Sequence[float], budget: int) -> list[list[int]]:
    """Longest first, so that lanes finish together."""
    chunks: list[list[int]] = []
    room = 0.0
    for index in sorted(range(len(estimates)), key=estimates.__getitem__, reverse=True):
        if room <= 0:
            chunks.append([])
            room = budget
        chunks[-1].append(index)
        room -= estimates[index]
    return chunks
