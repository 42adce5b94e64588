"""Shares jobs among Python threads, for work that mostly runs with the GIL released."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

Job = TypeVar("Job")


def share_jobs(jobs: Iterable[Job], work: Callable[[Job, int], None], workers: int) -> None:
    """Calls `work(job, worker)` for each job. Worker 0 is the calling thread, which hears Ctrl-C.

    The first failure drops the jobs that are left, and is raised once the other workers have stopped.
    """
    waiting = deque(jobs)
    failures: list[BaseException] = []

    def serve(worker: int) -> None:
        while not failures:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            try:
                work(job, worker)
            except BaseException as error:
                failures.append(error)

    helpers = [threading.Thread(target=serve, args=(worker,)) for worker in range(1, workers)]
    try:
        for helper in helpers:
            helper.start()
        serve(0)
    finally:
        waiting.clear()
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    if failures:
        raise failures[0]
