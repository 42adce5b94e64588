"""The engines that race on one model. A heat times each briefly, and a final times those that could be fastest."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import octavo
from benchmarks.isolation import EngineFailed, Isolated
from benchmarks.models import Setup
from benchmarks.peers import PEERS, build_peers
from benchmarks.peers.peer import USUAL, Runner
from benchmarks.peers.source import Batch, Source
from benchmarks.results import OCTAVO

_TURN_SECONDS = 0.15
_SETTLING_SECONDS = 0.1  # the workers of one setting spin for a while, in the process that they share with the next
_LONG_CALL_SECONDS = 1.5  # such a call varies little, and gains little from an earlier one
_MOST_FINALISTS = 3
_MARGIN, _LONG_CALL_MARGIN = 1.4, 1.15  # how much slower than the heat's winner a finalist may be
_FINAL_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 8, 3, 9
_LONG_ROUND_SECONDS = 30  # one such round averages the machine's drift by itself

Processes = Mapping[str, Isolated]


@dataclass(frozen=True)
class Loaded:
    """What an engine's process holds."""

    source: Source
    runners: Mapping[str, Runner]
    model: octavo.Model | None = None


class Entrant(NamedTuple):
    engine: str
    setting: str = USUAL
    batch_size: int | None = None

    def describe(self) -> str:
        return ", ".join(filter(None, [self.setting, f"batches of {self.batch_size}" if self.batch_size else ""]))


class Trial(NamedTuple):
    entrant: Entrant
    seconds: float
    output: Any


Work = Callable[[Loaded, Entrant, Any], Any]


@contextlib.contextmanager
def engine_processes() -> Iterator[Processes]:
    processes: dict[str, Isolated] = defaultdict(Isolated)
    try:
        yield processes
    finally:
        for process in processes.values():
            process.close()


class Field:
    """Octavo runs the given `file`, or else its usual one."""

    def __init__(self, source: Source, processes: Processes, warm_up: Batch, file: Path | None = None) -> None:
        self._name, self._setup, self._processes, self._warm_up = source.name, source.setup, processes, warm_up
        for process in processes.values():
            process.unload()
        peers, self.absent = build_peers(source)
        self._file = file or source.setup.usual_octavo_file(source.name)
        self.engines = [*peers, OCTAVO]

    def entrants(self, engines: Iterable[str]) -> list[Entrant]:
        """Each engine with each of its settings."""
        found = []
        for engine in list(engines):
            with self._reporting_failure(engine):
                found += [Entrant(engine, setting) for setting in self.call(engine, _settings)]
        return found

    def call(self, engine: str, work: Callable[..., Any], *arguments: Any) -> Any:
        process = self._processes[engine]
        if not process.is_loaded:
            process.load(_load, engine, self._name, self._setup, self._warm_up, self._file)
        return process.call(work, *arguments)

    def retire(self, engine: str, reason: str) -> None:
        self.engines.remove(engine)
        self.absent[engine] = reason
        self._processes[engine].unload()

    def heat(self, entrants: Iterable[Entrant], work: Work, data: Any) -> dict[str, Trial]:
        """Each engine's fastest entrant, the fastest first."""
        trials = []
        for entrant in entrants:
            if entrant.engine in self.engines:
                with self._reporting_failure(entrant.engine):
                    trials.append(self.call(entrant.engine, _trial, entrant, work, data))
        best: dict[str, Trial] = {}
        for trial in sorted(trials, key=lambda trial: trial.seconds):
            if trial.entrant.engine in self.engines:
                best.setdefault(trial.entrant.engine, trial)
        return best

    def final(self, heat: Mapping[str, Trial], work: Work, data: Any) -> dict[str, float]:
        """Octavo's and the finalists' times. If another peer's heat beats them, the final is run again with it."""
        chosen = finalists(heat)
        seconds = self._take_turns([*chosen, heat[OCTAVO]], work, data)
        best = min((seconds[engine] for engine in seconds if engine != OCTAVO), default=math.inf)
        others = [trial for engine, trial in heat.items() if engine not in seconds and trial.seconds < best]
        return self._take_turns([*chosen, *others, heat[OCTAVO]], work, data) if others else seconds

    def _take_turns(self, trials: list[Trial], work: Work, data: Any) -> dict[str, float]:
        """Seconds a call: the median over rounds of each turn's median. Turns spread the machine's drift evenly."""
        round_seconds = sum(max(trial.seconds, _TURN_SECONDS) for trial in trials)
        rounds = min(max(round(_FINAL_SECONDS / round_seconds), _LEAST_ROUNDS), _MOST_ROUNDS)
        turns = defaultdict(list)
        for _ in range(rounds if round_seconds < _LONG_ROUND_SECONDS else 1):
            for entrant in (trial.entrant for trial in trials if trial.entrant.engine in self.engines):
                with self._reporting_failure(entrant.engine):
                    turns[entrant.engine].append(self.call(entrant.engine, _turn, entrant, work, data))
        return {engine: statistics.median(seconds) for engine, seconds in turns.items()}

    @contextlib.contextmanager
    def _reporting_failure(self, engine: str) -> Iterator[None]:
        try:
            yield
        except EngineFailed as failure:
            if engine == OCTAVO:
                raise SystemExit(f"Octavo could not race on {self._name}: {failure}.") from None
            self.retire(engine, str(failure))


def finalists(heat: Mapping[str, Trial]) -> list[Trial]:
    """The peers that could be the fastest."""
    peers = [trial for engine, trial in heat.items() if engine != OCTAVO][:_MOST_FINALISTS]
    least, margin = (2, _MARGIN) if peers[0].seconds < _LONG_CALL_SECONDS else (1, _LONG_CALL_MARGIN)
    return peers[:least] + [trial for trial in peers[least:] if trial.seconds <= margin * peers[0].seconds]


def _load(engine: str, name: str, setup: Setup, warm_up: Batch, file: Path) -> Loaded:
    source = Source(name, setup)
    if engine == OCTAVO:
        model = octavo.load(file, setup.threads)
        loaded = Loaded(source, {USUAL: lambda batch: list(model.run(batch).values())}, model)
    else:
        loaded = Loaded(source, PEERS[engine].load(source))
    for run in loaded.runners.values():
        run(warm_up)
    return loaded


def _settings(loaded: Loaded) -> list[str]:
    return list(loaded.runners)


def _trial(loaded: Loaded, entrant: Entrant, work: Work, data: Any) -> Trial:
    if len(loaded.runners) > 1:
        time.sleep(_SETTLING_SECONDS)
    start = time.perf_counter()
    output = work(loaded, entrant, data)
    seconds = time.perf_counter() - start
    if seconds < _LONG_CALL_SECONDS:
        seconds = min(seconds, _turn(loaded, entrant, work, data))
    return Trial(entrant, seconds, output)


def _turn(loaded: Loaded, entrant: Entrant, work: Work, data: Any) -> float:
    """The first call only warms the caches, unless it fills the turn."""
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        work(loaded, entrant, data)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)
