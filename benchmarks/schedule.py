"""A model, and no measurement, of how calls would run on 16 and 64 cores. Parts are the models' names.

One thread runs each call as it would be split for the team that it would get, and times every task. The team's sharing
and stealing are then played out on those times, with a measured barrier that grows with the logarithm of the team's
size. Memory bandwidth, traffic between caches and slower clocks are left out, so real machines will be slower.
"""

from __future__ import annotations

import heapq
import math
import re
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.models import Setup, cpu_description, print_markdown, setup_from_arguments
from octavo import _core
from octavo.graph.ir import Array
from octavo.inspection.bench import bind_shape
from octavo.runtime import Engine, Plan
from octavo.runtime.machine import Machine
from octavo.runtime.signature import made_up_inputs
from octavo.support import system

_SHAPES = {
    "minilm": ("1x16", "1x128", "8x128"),
    "squad": ("1x16", "1x128"),
    "modernbert": ("1x256",),
    "resnet": ("1x3x224x224",),
    "vit": ("1x3x224x224",),
}
_CORES = (16, 64)
_TURNS = 5
_STEPS_SHOWN = 3


@dataclass(frozen=True)
class Step:
    kind: str
    seats: int
    alone: float  # the caller's seconds outside its rounds
    rounds: list[list[float]]  # the seconds of each task between two barriers

    @property
    def work(self) -> float:
        return self.alone + sum(map(sum, self.rounds))

    def seconds(self, barrier: float) -> float:
        """Its time on a team, given the barrier of two threads."""
        spans = (span(tasks, self.seats, barrier) + barrier * math.log2(self.seats) for tasks in self.rounds)
        return self.alone + sum(spans)


def span(tasks: Sequence[float], seats: int, steal: float) -> float:
    """When the last task ends. A seat runs its own share, and then the ends of the next seats', at `steal` each."""
    dealt = min(seats, len(tasks))
    shares = [deque(tasks[len(tasks) * seat // dealt : len(tasks) * (seat + 1) // dealt]) for seat in range(dealt)]
    free, now = [(0.0, seat) for seat in range(dealt)], 0.0
    while free:
        now, seat = heapq.heappop(free)
        if shares[seat]:
            heapq.heappush(free, (now + shares[seat].popleft(), seat))
        elif other := next(filter(None, shares[seat:] + shares[:seat]), None):
            heapq.heappush(free, (now + steal + other.pop(), seat))
    return now


def _timed(plan: Plan, inputs: Mapping[str, Array], threads: int) -> float:
    began = time.perf_counter()
    plan.run(inputs, threads)
    return time.perf_counter() - began


def _rehearsed(plan: Plan, inputs: Mapping[str, Array], threads: int) -> list[Step]:
    """A call's steps, and then its time outside them. A batch that runs in groups repeats the plan's steps."""
    whole: list[float] = []
    planned, steps, first = plan.lowered.steps, [], 0
    for done, seconds, seats, rounds in _core.rehearse(lambda: whole.append(_timed(plan, inputs, threads))):
        kind = planned[first].kind if done == first + 1 else "chain of row steps"
        steps.append(Step(kind, seats, seconds - sum(map(sum, rounds)), rounds))
        first = done % len(planned)
    return [*steps, Step("Python", steps[0].seats, whole[0] - sum(step.work for step in steps), [])]


def _median(tries: Sequence[Step]) -> Step:
    """Task by task, since one interruption would otherwise hold up a whole team."""
    rounds = [np.median(tasks, axis=0).tolist() for tasks in zip(*(step.rounds for step in tries), strict=True)]
    return Step(tries[0].kind, tries[0].seats, statistics.median(step.alone for step in tries), rounds)


def _idlest(steps: Sequence[Step], barrier: float) -> list[list[str]]:
    """The kinds of step that lose the most time to idle threads."""
    kinds: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        kinds[re.sub(r" [\d ]+->[\d |]+", "", step.kind)].append(step)
    taken = {kind: sum(step.seconds(barrier) for step in alike) for kind, alike in kinds.items()}
    busy = {kind: sum(step.work / step.seats for step in alike) for kind, alike in kinds.items()}
    rows = []
    for kind in sorted(kinds, key=lambda kind: busy[kind] - taken[kind])[:_STEPS_SHOWN]:
        counts = sorted({max(map(len, step.rounds), default=1) for step in kinds[kind]})
        tasks = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
        shares = (taken[kind] / sum(taken.values()), busy[kind] / taken[kind])
        rows.append([kind.replace("|", "and"), str(steps[0].seats), tasks, *(f"{share:.0%}" for share in shares)])
    return rows


def _model(plan: Plan, inputs: Mapping[str, Array], barrier: float) -> tuple[list[str], list[list[str]]]:
    """One row of times, and the idlest steps on the most cores."""
    plan.run(inputs, 2)
    real: dict[int, list[float]] = {1: [], 2: []}
    tries: dict[int, list[list[Step]]] = {cores: [] for cores in (2, *_CORES)}
    for _ in range(_TURNS):
        for threads, times in real.items():
            times.append(_timed(plan, inputs, threads))
        for cores, calls in tries.items():
            calls.append(_rehearsed(plan, inputs, cores))
    one, two = map(statistics.median, real.values())
    row = [f"{1000 * one:.1f}", f"{1000 * two:.1f}"]
    for cores, calls in tries.items():
        steps = list(map(_median, zip(*calls, strict=True)))
        seconds = sum(step.seconds(barrier) for step in steps)
        note = f"{seconds / two - 1:+.0%}" if cores == 2 else f"{one / seconds:.0f}x on {steps[0].seats}"
        row.append(f"{1000 * seconds:.2f} ({note})")
    return row, _idlest(steps, barrier)


def model_schedules(setup: Setup) -> None:
    barrier = statistics.median(_core.measure_barrier(2, 2000) for _ in range(9))
    print(f"{cpu_description()}. A barrier of two threads takes {1e6 * barrier:.2f} µs.\n")
    machine = Machine(max(_CORES), max(_CORES), system.memory_bytes())
    times, idle = [], []
    for name in filter(setup.wants, _SHAPES):
        model = setup.octavo(name)
        plan = Engine(model.graph, setup.threads, machine=machine).plan()
        for shape in _SHAPES[name]:
            row, idlest = _model(plan, made_up_inputs(plan.lowered.graph, bind_shape(model, shape)), barrier)
            times.append([f"{name} {shape}", *row])
            idle += [[f"{name} {shape}", *step] for step in idlest]
    modelled = [f"{cores} cores, modelled" for cores in (2, *_CORES)]
    print_markdown(["ms", "1 thread, measured", "2, measured", *modelled], times)
    print_markdown([f"{max(_CORES)} cores, modelled", "idlest steps", "threads", "tasks", "of the time", "busy"], idle)


if __name__ == "__main__":
    model_schedules(setup_from_arguments(__doc__))
