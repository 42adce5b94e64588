"""Merges a model's concurrent requests into batches, and runs them in several lanes.

Requests queue by their size, and each queue has lanes of its own, so a short query never waits for a long document.
A lane is a thread that asks for all the model's threads. The pool shares them among the lanes that have work.

A batch takes a window from each waiting request in turn, until it has its budget of tokens or nothing is left. So
an idle server starts at once, and a request waits for one batch of another and not for all of it. Items are
tokenized only as their turn comes.
"""

from __future__ import annotations

import bisect
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from octavo.errors import ItemError, OctavoError
from octavo.server.answer import Answer
from octavo.tasks.image_tasks import ImageItem
from octavo.tasks.predictor import ImagePredictor, TextPredictor
from octavo.tasks.task import Item, Request

Texts = tuple[str, str | None]
Work = Item | ImageItem

_QUEUE_LIMITS = (1_000, 8_000)  # the most characters in a request, for each queue but the last
_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 256  # about the work of one
_THREADS_PER_LANE = 8  # so that on a large machine one lane tokenizes while others compute


class TokenIds(list[int]):
    """An item that is token ids. A plain list of two would be a pair of texts."""


Given = Texts | TokenIds | bytes  # the last is an image's file


@dataclass
class _Job:
    parts: Iterator[tuple[Work, int]]
    size: int
    answer: Answer
    future: Future[Answer] = field(default_factory=Future)
    completed: list[Work] = field(default_factory=list)  # the items whose last window is in this batch

    def settle(self, error: Exception | None = None) -> None:
        with suppress(InvalidStateError):  # the client has just left
            self.future.set_exception(error) if error else self.future.set_result(self.answer)


class _Queue:
    """The jobs of one size that wait for a lane. A job is in one lane at a time, which keeps its results in order."""

    def __init__(self) -> None:
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self.idle_lanes = 0

    def add(self, jobs: Sequence[_Job]) -> None:
        with self._changed:
            self._jobs.extend(jobs)
            self._changed.notify(len(jobs))

    def take(self) -> _Job | None:
        with self._changed:
            return self._jobs.popleft() if self._jobs else None

    def wait(self) -> bool:
        """Waits for a job. False once the queue is closed."""
        with self._changed:
            self.idle_lanes += 1
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            self.idle_lanes -= 1
            return not self._is_closed

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


class Batcher:
    """Runs concurrent requests in shared batches. `on_batch` hears of each one's finished items and tokens."""

    def __init__(
        self, predictor: TextPredictor | ImagePredictor, threads: int, budget: int, on_batch: Callable[[int, int], None]
    ) -> None:
        self._predictor: Any = predictor  # each kind takes back only the work that it has started
        self._threads, self._budget, self._on_batch = threads, budget, on_batch
        self._least_cost = _TOKENS_PER_IMAGE if predictor.task.takes_images else 1
        self._queues = [_Queue() for _ in range(len(_QUEUE_LIMITS) + 1)]
        self._lanes_per_queue = max(1, threads // _THREADS_PER_LANE)
        self._lanes = [
            threading.Thread(target=self._serve, args=(queue,), name="octavo lane", daemon=True)
            for queue in self._queues * self._lanes_per_queue
        ]
        for lane in self._lanes:
            lane.start()

    @property
    def is_alive(self) -> bool:
        return all(lane.is_alive() for lane in self._lanes)

    def submit(
        self, items: Sequence[Given], request: Request | Mapping[str, Any], max_bytes: float = math.inf
    ) -> Future[Answer]:
        """Queues one item or more, with their checked options. Cancelling the future drops the work that is left."""
        job = _Job(self._parts(items, request), len(items), Answer(max_bytes))
        size = sum(map(_characters, items))
        if isinstance(request, Request):
            size = (size + len(request.prompt) * len(items)) * max(
                1, len(self._predictor.task.added_texts(request.options))
            )
        self._queues[bisect.bisect_left(_QUEUE_LIMITS, size)].add([job])
        return job.future

    def close(self) -> None:
        for queue in self._queues:
            queue.close()
        for lane in self._lanes:
            lane.join()

    def _parts(self, items: Sequence[Given], request: object) -> Iterator[tuple[Work, int]]:
        for index, given in enumerate(items):
            try:
                item = self._predictor.start(given, request)
            except OctavoError as error:
                raise ItemError(index, str(error)) from None
            yield from ((item, place) for place in range(len(item.outputs)))

    def _serve(self, queue: _Queue) -> None:
        unfinished: deque[_Job] = deque()
        while queue.wait():
            # Busy lanes share the threads, and so the budget, which keeps a batch's time the same.
            self._run_batch(queue, unfinished, self._budget / (self._lanes_per_queue - queue.idle_lanes))
            queue.add(unfinished)
            unfinished.clear()

    def _run_batch(self, queue: _Queue, jobs: deque[_Job], budget: float) -> None:
        """Runs one batch. It leaves in `jobs` those that may have more to do, with the next in turn at the front."""
        parts: list[tuple[Work, int]] = []
        served: dict[int, _Job] = {}
        tokens = cost = 0
        while cost < budget and (job := queue.take() or (jobs.popleft() if jobs else None)):
            try:
                part = None if job.future.done() else next(job.parts, None)
            except Exception as error:
                job.settle(error)
                continue
            if part is None:
                continue
            item, place = part
            parts.append(part)
            length = item.token_count(place)
            tokens, cost = tokens + length, cost + max(length, self._least_cost)
            job.answer.tokens += length
            if place == len(item.outputs) - 1:
                job.completed.append(item)
            served[id(job)] = job
            if len(job.answer.results) + len(job.completed) < job.size:
                jobs.append(job)
        if not parts:
            return
        try:
            self._predictor.compute(parts, self._threads)
        except Exception as error:  # not any one item's fault, and the thread must live on
            for job in served.values():
                job.settle(error)
            return
        self._on_batch(sum(len(job.completed) for job in served.values()), tokens)
        for job in served.values():
            self._collect(job)

    def _collect(self, job: _Job) -> None:
        items, job.completed, results = job.completed, [], job.answer.results
        try:
            for index, item in enumerate(items, len(results)):
                if item.error:
                    raise ItemError(index, item.error)
            if items:
                job.answer.add(self._predictor.finish(items))
        except Exception as error:
            job.settle(error)
        if len(results) == job.size:
            job.settle()


def _characters(item: Given) -> int:
    """An item's size before it is tokenized, in characters of English. Other scripts have more tokens for as many."""
    if isinstance(item, bytes):
        return _CHARACTERS_PER_TOKEN * _TOKENS_PER_IMAGE
    if not isinstance(item, tuple):
        return _CHARACTERS_PER_TOKEN * len(item)
    return sum(len(text) if text.isascii() else 2 * len(text) for text in item if text)
