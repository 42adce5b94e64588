"""What this process may use: instruction sets and CPUs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from octavo import _core
from octavo.errors import OctavoError, unknown

SYSTEM_ROOT = Path("/")


def usable_isas() -> list[str]:
    """Fastest first."""
    return [name for name, usable in _core.instruction_sets() if usable]


def choose_isa() -> str:
    usable, forced = usable_isas(), os.environ.get("OCTAVO_ISA")
    if not forced:
        return usable[0]
    if forced not in dict(_core.instruction_sets()):
        raise unknown("instruction set in OCTAVO_ISA", forced, usable)
    if forced not in usable:
        raise OctavoError(
            f"OCTAVO_ISA is {forced}, which this CPU lacks. Unset it, or choose from: {', '.join(usable)}."
        )
    return forced


def usable_cpus() -> int:
    """The affinity mask's CPUs, or fewer under a cgroup quota. Quotas round down, since more means throttling."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([allowed, *_quotas()])))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError):
        return ""


def _quotas() -> Iterator[float]:
    """The quota of our cgroup and of each one above it, in version 2 and version 1."""
    base = SYSTEM_ROOT / "sys/fs/cgroup"
    groups = {"/", *(line.split(":", 2)[-1] for line in _read(SYSTEM_ROOT / "proc/self/cgroup").splitlines())}
    for group in {above.relative_to("/") for own in groups for above in (Path("/", own), *Path("/", own).parents)}:
        limits = [_read(base / group / "cpu.max").split()]
        for controller in ("cpu", "cpu,cpuacct"):
            limits.append(
                [_read(base / controller / group / f"cpu.cfs_{part}_us").strip() for part in ("quota", "period")]
            )
        for limit in limits:
            if len(limit) == 2 and all(number.isdigit() and int(number) for number in limit):
                yield int(limit[0]) / int(limit[1])


def measure_int8_limit(isa: str, threads: int) -> float:
    """Multiply-adds a second of `vpdpbusd`, or of `vpmaddwd` on AVX2, by itself: the best of a few tries."""
    rounds = 2_000 if isa == "portable" else 20_000
    return max(_core.measure_limit(isa, threads, rounds) for _ in range(8))
