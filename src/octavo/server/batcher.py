"""Merges concurrent requests into batches, on one thread for each model.

A batch takes a window from each waiting request in turn, until it has its budget of tokens or nothing is left. So
an idle server starts at once, and a small request waits for one batch of a large one and not for all of it. Items are
tokenized only as their turn comes.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from octavo.errors import ItemError, OctavoError
from octavo.server.answer import Answer
from octavo.tasks.predictor import TextPredictor
from octavo.tasks.task import Item, ItemWindow, Request

Texts = tuple[str, str | None]


class TokenIds(list[int]):
    """An item that is token ids. A plain list of two would be a pair of texts."""


@dataclass
class _Job:
    parts: Iterator[ItemWindow]
    size: int
    answer: Answer
    future: Future[Answer] = field(default_factory=Future)
    completed: list[Item] = field(default_factory=list)  # the items whose last window is in this batch

    def settle(self, error: Exception | None = None) -> None:
        with suppress(InvalidStateError):  # the client has just left
            self.future.set_exception(error) if error else self.future.set_result(self.answer)


class Batcher:
    """Runs concurrent requests in shared batches. `on_batch` hears of each one's finished items and tokens."""

    def __init__(
        self, predictor: TextPredictor, threads: int, budget: int, on_batch: Callable[[int, int], None]
    ) -> None:
        self._predictor, self._threads, self._budget, self._on_batch = predictor, threads, budget, on_batch
        self._arrivals: deque[_Job] = deque()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="octavo batcher", daemon=True)
        self._is_closed = False
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(
        self, items: Sequence[Texts | TokenIds], request: Request, max_bytes: float = math.inf
    ) -> Future[Answer]:
        """Queues one item or more. Cancelling the future drops the work that is left."""
        job = _Job(self._parts(items, request), len(items), Answer(max_bytes))
        self._arrivals.append(job)
        self._wake.set()
        return job.future

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def _parts(self, items: Sequence[Texts | TokenIds], request: Request) -> Iterator[ItemWindow]:
        task = self._predictor.task
        for index, given in enumerate(items):
            try:
                item = task.tokenize(*given, request) if isinstance(given, tuple) else task.from_ids(given, request)
            except OctavoError as error:
                raise ItemError(index, str(error)) from None
            yield from ((item, place) for place in range(len(item.windows)))

    def _serve(self) -> None:
        jobs: deque[_Job] = deque()
        while not self._is_closed:
            if not jobs and not self._arrivals:
                self._wake.wait()
            self._wake.clear()
            jobs.extend(self._arrivals.popleft() for _ in range(len(self._arrivals)))
            self._run_batch(jobs)

    def _run_batch(self, jobs: deque[_Job]) -> None:
        """Runs one batch. It leaves in `jobs` those that may have more to do, with the next in turn at the front."""
        parts: list[ItemWindow] = []
        served: dict[int, _Job] = {}
        tokens = 0
        while jobs and tokens < self._budget:
            job = jobs.popleft()
            try:
                part = None if job.future.done() else next(job.parts, None)
            except Exception as error:
                job.settle(error)
                continue
            if part is None:
                continue
            item, place = part
            parts.append(part)
            length = len(item.windows[place].ids)
            tokens += length
            job.answer.tokens += length
            if place == len(item.windows) - 1:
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
                job.answer.add(self._predictor.task.lazy_results(items, items[0].request))
        except Exception as error:
            job.settle(error)
        if len(results) == job.size:
            job.settle()
