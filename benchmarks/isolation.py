"""Gives each engine a process of its own, which is paused outside its turns.

In one process, the engines' thread pools and OpenMP runtimes get in each other's way, and some run at half speed.
"""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from concurrent.futures import wait
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any

_SPARE_GB = 2.0  # an engine that leaves the machine less than this is ended
_WATCH_SECONDS = 0.2

_held: list[Any] = []  # in an engine's process, what it loaded


class EngineFailed(Exception):
    """Its process has ended, and the message says why."""


class Isolated:
    """The process starts on first use, and again after a failure."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._process: int | None = None
        self.is_loaded = False

    def load(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._run(_load, make, *arguments)
        self.is_loaded = True

    def unload(self) -> None:
        if self.is_loaded:
            self.is_loaded = False
            self._run(_unload)

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """`work(what was loaded, *arguments)`."""
        return self._run(_call, work, *arguments)

    def close(self) -> None:
        if self._pool:
            self._signal(signal.SIGKILL)
            self._pool.shutdown()
        self._pool, self._process, self.is_loaded = None, None, False

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._pool:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=faulthandler.enable)
            self._process = self._pool.submit(os.getpid).result()
        self._signal(signal.SIGCONT)
        try:
            result = self._watch(self._pool, function, *arguments)
        except EngineFailed:
            self.close()
            raise
        self._signal(signal.SIGSTOP)
        return result

    def _watch(self, pool: ProcessPoolExecutor, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            future = pool.submit(function, *arguments)
            while not wait([future], _WATCH_SECONDS).done and _gigabytes("meminfo", "MemAvailable") > _SPARE_GB:
                pass
            if future.done():
                return future.result()
        except BrokenProcessPool:
            raise EngineFailed("its process died") from None
        except Exception as error:
            traceback.print_exc()
            raise EngineFailed(f"it failed with {type(error).__name__}") from error
        raise EngineFailed(f"it ran out of memory, at {_gigabytes(f'{self._process}/status', 'VmRSS'):.1f} GB")

    def _signal(self, number: int) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):  # the pool reports a process that has died
                os.kill(self._process, number)


def _gigabytes(file: str, field: str) -> float:
    line = next(line for line in Path("/proc", file).read_text().splitlines() if line.startswith(f"{field}:"))
    return int(line.split()[1]) / 2**20


def _unload() -> None:
    _held.clear()


def _load(make: Callable[..., Any], *arguments: Any) -> None:
    _held.clear()
    _held.append(make(*arguments))


def _call(work: Callable[..., Any], *arguments: Any) -> Any:
    return work(_held[0], *arguments)
