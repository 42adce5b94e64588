"""Offers a server with every task ten times the load that it holds, with clients that vanish, and checks it all.

Each answer must have the bits of `predict` or `generate`, or be a refusal. Memory must stay flat, and the server must
be as it was afterwards. It needs Linux.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import itertools
import random
import resource
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Coroutine, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import octavo
from benchmarks.models import cpu_description, print_markdown
from benchmarks.serving.soak_cases import Case, make_cases
from benchmarks.serving.soak_clients import BUSY, Clients
from benchmarks.serving.soak_models import write_models
from benchmarks.serving.soak_server import Sample, Server, serving

_OVERLOAD = 10  # of the clients that stay. Those that vanish come on top
_VANISHING_SHARE = 0.2
_RECENT_SECONDS = 10  # over which the rate of answers is followed
_LEAST_OFFERED = 0.95  # of the rate that was meant, or the clients could not keep up
_ROUNDS = 12  # of different requests of each kind
_STEADY_CLIENTS, _STEADY_SECONDS = 32, 60
_MOST_GROWTH = 0.03  # of private memory, from the run's second quarter to its last
_SETTLING_SECONDS = 10
_OPEN_FILES = 16_384


async def one_pass(port: int, cases: Sequence[Case]) -> list[str]:
    """What goes wrong when each request is sent once, by a few clients, to a server that has nothing else to do."""
    clients, upcoming = Clients(port, cases), iter(cases)

    async def client() -> None:
        for case in upcoming:
            await clients.stay(case)

    await asyncio.gather(*(client() for _ in range(_STEADY_CLIENTS)))
    clients.close()
    return [*clients.failures, *["an idle server refused a request"] * bool(clients.outcomes[BUSY])]


async def _held_rate(clients: Clients) -> float:
    """The requests a second that are answered when each client sends again at once."""
    began = time.monotonic()

    async def client() -> None:
        while time.monotonic() < began + _STEADY_SECONDS:
            await clients.stay(clients.any_case())

    await asyncio.gather(*(client() for _ in range(_STEADY_CLIENTS)))
    clients.close()
    return clients.outcomes.total() / (time.monotonic() - began)


class _Flood(NamedTuple):
    """What an overload came to. The first three are a second."""

    staying: float
    vanishing: float
    answered: float  # and not refused for want of room
    samples: list[Sample]  # one for each second


async def _flood(server: Server, clients: Clients, held: float, seconds: float) -> _Flood:
    """Starts clients at random times, and waits for none.

    Their rate never falls below ten times `held`. It rises if the server answers faster than that, as it does when a
    shared machine frees a CPU, so that the overload stays tenfold.
    """
    chance, running, samples = random.Random(0), set[asyncio.Task[None]](), list[Sample]()
    began, due, rate, staying, vanishing = time.monotonic(), 0.0, held, 0, 0
    answered = deque([0], _RECENT_SECONDS + 1)

    def start(client: Coroutine[None, None, None]) -> None:
        running.add(task := asyncio.create_task(client))
        task.add_done_callback(running.discard)

    while (now := time.monotonic() - began) < seconds:
        due += chance.expovariate(_OVERLOAD * rate)
        if due > now:
            await asyncio.sleep(due - now)
        start(clients.stay(clients.any_case()))
        staying += 1
        if chance.random() < _VANISHING_SHARE:
            start(clients.vanish())
            vanishing += 1
        if now > len(samples):
            samples.append(server.sample())
            answered.append(clients.outcomes.total() - clients.outcomes[BUSY])
            rate = max(held, (answered[-1] - answered[0]) / _RECENT_SECONDS)
            if len(samples) % 60 == 0:
                so_far = dict(clients.outcomes + clients.failures)
                print(f"{len(samples) // 60} min: {samples[-1]}, {so_far}", file=sys.stderr)
    await asyncio.gather(*running)
    clients.close()
    return _Flood(staying / seconds, vanishing / seconds, answered[-1] / seconds, samples)


def _quarters(values: Sequence[float]) -> list[float]:
    """The median of each."""
    edges = [len(values) * quarter // 4 for quarter in range(5)]
    return [statistics.median(values[first:end]) for first, end in itertools.pairwise(edges)]


def leaks(before: Sample, during: Sequence[Sample], after: Sample) -> Iterator[str]:
    """What grew. The first quarter is left out, since queues and caches fill in it."""
    _, early, _, late = _quarters([sample.private for sample in during])
    if late > early * (1 + _MOST_GROWTH):
        yield f"private memory grew from {early:.0f} MB to {late:.0f} MB"
    if (threads := max(sample.threads for sample in (*during, after))) > before.threads:
        yield f"{before.threads} threads became {threads}"
    if after.files > before.files:
        yield f"{before.files} open files became {after.files}"


async def _at_rest(server: Server) -> Sample:
    await asyncio.sleep(_SETTLING_SECONDS)
    return server.sample()


async def _soak(server: Server, cases: Sequence[Case], seconds: float) -> list[str]:
    """Prints the figures, and gives the failures."""
    if failures := await one_pass(server.port, cases):
        return failures
    steady, clients, warm = Clients(server.port, cases), Clients(server.port, cases), server.sample()
    began, held = time.monotonic(), await _held_rate(steady)
    busy = (server.sample().cpu_seconds - warm.cpu_seconds) / (time.monotonic() - began)
    print(f"it holds {held:.1f} requests a second, on {busy:.2f} CPUs", file=sys.stderr)
    before = await _at_rest(server)
    staying, vanishing, answered, during = await _flood(server, clients, held, seconds)
    overload = staying / max(held, answered)
    after, kinds = await _at_rest(server), {case.kind for case in cases}

    failures += [f"{count:,} of {failure}" for failure, count in (steady.failures + clients.failures).items()]
    failures += [*leaks(before, during, after), *(f"left over: {line}" for line in server.leftovers())]
    failures += [f"afterwards, {failure}" for failure in await one_pass(server.port, cases)]
    failures += [f"never answered under load: {kind}" for kind in sorted(kinds - clients.answered_kinds)]
    failures += [f"no client vanished {way}" for way in clients.ways if not clients.vanished[way]]
    if overload < _LEAST_OFFERED * _OVERLOAD:
        failures.append(f"the clients offered only {overload:.1f} times the load")

    def course(field: str) -> str:
        quarters = ", ".join(f"{value:.0f}" for value in _quarters([getattr(sample, field) for sample in during]))
        return f"{getattr(before, field):.0f}; {quarters}; {getattr(after, field):.0f}"

    flooded = (during[-1].cpu_seconds - during[0].cpu_seconds) / len(during)
    print_markdown(
        [f"{seconds / 60:g} minutes of {len(kinds)} kinds of request", cpu_description()],
        [
            ["requests a second that it holds: before, overloaded", f"{held:.1f}, {answered:.1f}"],
            ["offered by clients that stay", f"{staying:.1f}, or {overload:.1f} times the greater"],
            ["and by clients that mean to vanish", f"{vanishing:.1f}"],
            ["CPUs that the server had: holding, overloaded", f"{busy:.2f}, {flooded:.2f}"],
            *([outcome, f"{count:,}"] for outcome, count in clients.outcomes.most_common()),
            ["wrong, or failed in any other way", f"{clients.failures.total():,}"],
            *([f"vanished {way}", f"{clients.vanished[way]:,}"] for way in clients.ways),
            ["resident MB: before; in each quarter; after", course("resident")],
            ["private MB", course("private")],
            ["threads", course("threads")],
            ["open files", course("files")],
            ["peak resident MB", f"{max(sample.resident for sample in during):.0f}"],
        ],
    )
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of overload; memory needs a few to settle")
    parser.add_argument("--threads", type=int, default=1, help="the server's")
    arguments = parser.parse_args()
    if arguments.minutes < 0.1:
        parser.error("--minutes must be at least 0.1")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, most), most))
    with tempfile.TemporaryDirectory() as folder:
        files = write_models(Path(folder))
        cases = make_cases({name: octavo.load(file, arguments.threads) for name, file in files.items()}, _ROUNDS)
        gc.freeze()  # or each collection would go through all the expected answers, and hold up the clients
        with serving(files.values(), arguments.threads) as server:
            failures = asyncio.run(_soak(server, cases, 60 * arguments.minutes)) + server.stop()
    for failure in failures:
        print(f"failed: {failure}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
