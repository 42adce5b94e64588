"""Gives each engine a process of its own, which is paused outside its turns.

In one process, the engines' thread pools and OpenMP runtimes get in each other's way, and some run at half speed.
"""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, TypeVar

from octavo.support.timing import time_in_turns

Key = TypeVar("Key")

_held: list[Any] = []  # in an engine's process, what it loaded last


class Isolated:
    def __init__(self, name: str) -> None:
        self._name = name
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=faulthandler.enable)
        self._process = self._pool.submit(os.getpid).result()

    def load(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._run(_load, make, *arguments)

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """`work(what was loaded, *arguments)`."""
        return self._run(_call, work, *arguments)

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        self._pool.shutdown()

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._signal(signal.SIGCONT)
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise SystemExit(f"The process of {self._name} died. If it crashed, its stack is above.") from None
        finally:
            self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):  # the pool reports a process that has died
            os.kill(self._process, number)


def _load(make: Callable[..., Any], *arguments: Any) -> None:
    _held.clear()
    _held.append(make(*arguments))


def _call(work: Callable[..., Any], *arguments: Any) -> Any:
    return work(_held[0], *arguments)


def _turn(loaded: Any, seconds: float, work: Callable[..., Any], *arguments: Any) -> float:
    return time_in_turns({"": lambda: work(loaded, *arguments)}, rounds=1, turn_seconds=seconds, least_calls=1)[""]


def time_isolated(calls: Mapping[Key, tuple[Any, ...]], rounds: int, turn_seconds: float) -> dict[Key, float]:
    """As `time_in_turns`. Each call is a process and what its `call` takes."""
    turns = [
        {key: process.call(_turn, turn_seconds, *call) for key, (process, *call) in calls.items()}
        for _ in range(rounds)
    ]
    return {key: statistics.median(turn[key] for turn in turns) for key in calls}
