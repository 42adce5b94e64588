"""What this process may use of its machine, and how much of that a call is worth."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from octavo import _core
from octavo.support import system

# The least work for each thread in an average step, in multiply-adds: microseconds, or several barriers.
_WORK_PER_THREAD = 400_000
# A core's second thread adds little arithmetic, and as much to a barrier as any other.
_MORE_FOR_SIBLINGS = 8


@dataclass(frozen=True)
class Machine:
    cpus: int
    cores: int  # physical ones, and no more than `cpus`
    memory: int

    def team_size(self, work: int, steps: int, threads: int) -> int:
        """How many of `threads` a call should take. Asking for two, or for more than there are CPUs, gets them all."""
        if threads <= 2 or threads > self.cpus:
            return threads
        worthwhile = work // (max(steps, 1) * _WORK_PER_THREAD)
        if worthwhile > self.cores:
            worthwhile = max(self.cores, worthwhile // _MORE_FOR_SIBLINGS)
        return max(2, min(threads, worthwhile))


def this_machine() -> Machine:
    """Asks the system, and tells the pool of threads too."""
    cpus, topology = system.usable_cpus(), system.topology()
    cores = len({cpu.core for cpu in topology})
    has_choice = cores < len(topology) or len({(cpu.cache, cpu.node) for cpu in topology}) > 1
    _place_threads_on(topology if has_choice and os.environ.get("OCTAVO_PLACE_THREADS") != "0" else ())
    return Machine(cpus, min(cpus, cores or cpus), system.memory_bytes())


@functools.lru_cache(1)  # so only a change is passed on
def _place_threads_on(topology: tuple[system.Cpu, ...]) -> None:
    _core.set_topology(topology)
