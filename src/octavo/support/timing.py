"""Times calls against each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

Key = TypeVar("Key")

_SETTLING_SECONDS = 0.15  # another runtime's workers spin for a while after its last call


def time_in_turns(
    calls: Mapping[Key, Callable[[], object]],
    rounds: int = 5,
    turn_seconds: float = 0.25,
    least_calls: int = 3,
    settling_seconds: float = _SETTLING_SECONDS,
) -> dict[Key, float]:
    """Seconds a call: the median over rounds of each turn's median. Taking turns spreads the machine's drift evenly."""
    turns: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            if len(calls) > 1:
                time.sleep(settling_seconds)
            call()
            times: list[float] = []
            deadline = time.perf_counter() + turn_seconds
            while len(times) < least_calls or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            turns[key].append(statistics.median(times))
    return {key: statistics.median(times) for key, times in turns.items()}


def speed_up(before: Callable[..., object], after: Callable[..., object], inputs: Sequence[Any], **turns: Any) -> float:
    """How many times as fast `after` runs the inputs as `before` does. `turns` are options of `time_in_turns`."""
    calls = {"before": lambda: list(map(before, inputs)), "after": lambda: list(map(after, inputs))}
    seconds = time_in_turns(calls, least_calls=1, **turns)
    return seconds["before"] / seconds["after"]
