"""The race's results: their records, which are kept apart for each machine, and their tables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from benchmarks.models import Setup, cpu_description, print_markdown
from benchmarks.peers import PEERS, REFERENCE
from octavo.runtime.cpu import choose_isa

OCTAVO = "Octavo"


@dataclass(frozen=True)
class Result:
    """One workload. Each mapping is by engine."""

    workload: str
    seconds: dict[str, float]
    finalists: list[str]  # the peers that took turns with Octavo; the others' times are from the heat
    decibels: dict[str, float]
    settings: dict[str, str]
    absent: dict[str, str]  # why an engine has no time
    share_of_limit: float | None = None

    @property
    def best_peer(self) -> str:
        return min(self.finalists, key=self.seconds.__getitem__)

    @property
    def lead(self) -> float:
        return self.seconds[self.best_peer] / self.seconds[OCTAVO]


@dataclass(frozen=True)
class Race:
    title: str
    machine: str
    limit: float  # int8 multiply-adds a second
    results: list[Result]


def machine(setup: Setup) -> str:
    return f"{cpu_description()}, {choose_isa()}, {setup.threads} threads"


def results_folder(setup: Setup) -> Path:
    folder = setup.cache / "speed" / "-".join(re.findall(r"[a-z0-9]+", machine(setup).lower()))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def record(part: str, race: Race, setup: Setup) -> None:
    (results_folder(setup) / f"{part}.json").write_bytes(msgspec.json.format(msgspec.json.encode(race), indent=1))


def recorded(parts: Iterable[str], setup: Setup) -> list[Race]:
    """The latest race of each part that has been run on this machine."""
    paths = (results_folder(setup) / f"{part}.json" for part in parts)
    return [msgspec.json.decode(path.read_bytes(), type=Race) for path in paths if path.exists()]


def _cell(result: Result, engine: str) -> str:
    """Milliseconds, with ~ if from the heat, and in brackets the signal-to-noise in dB against PyTorch in float."""
    if engine not in result.seconds:
        return ""
    ms = 1000 * result.seconds[engine]
    mark = "" if engine == OCTAVO or engine in result.finalists else "~"
    has_decibels = engine != REFERENCE and engine in result.decibels
    return f"{mark}{ms:.{1 if ms < 100 else 0}f}" + (f" ({result.decibels[engine]:.0f})" if has_decibels else "")


def _notes(results: list[Result], remarks: Callable[[Result], Mapping[str, str]], form: str) -> list[str]:
    """A line for each remark on an engine, with the workloads that it holds for unless that is all of them."""
    workloads = defaultdict(list)
    for result in results:
        for engine, remark in remarks(result).items():
            workloads[engine, remark].append(result.workload)
    return [
        form.format(engine=engine, remark=remark, where="" if len(names) == len(results) else f" at {'; '.join(names)}")
        for (engine, remark), names in sorted(workloads.items())
        if remark
    ]


def print_race(race: Race) -> None:
    engines = [engine for engine in (*PEERS, OCTAVO) if any(engine in result.seconds for result in race.results)]
    rows = [
        [
            result.workload,
            *(_cell(result, engine) for engine in engines),
            f"{result.lead:.2f}x",
            f"{result.share_of_limit:.0%}" if result.share_of_limit else "",
        ]
        for result in race.results
    ]
    print_markdown([race.title, *engines, "lead", "of limit"], rows)
    settings = _notes(race.results, lambda result: result.settings, "- {engine}{where}: {remark}.")
    absences = _notes(race.results, lambda result: result.absent, "- {engine} has no time{where}: {remark}.")
    limit = f"- The int8 limit is {race.limit / 1e9:.0f} G multiply-adds a second."
    print(limit, *settings, *absences, "", sep="\n", flush=True)
