"""All that Python must ask of the operating system. Where Linux's answer is missing, there is a fallback."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from pathlib import Path

ROOT = Path("/")


def usable_cpus() -> int:
    """How many CPUs to use: the affinity mask's, or a cgroup's quota, rounded down since more means throttling."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [limit.split() for limit in _cgroup_files("", "cpu.max")]
    for controller in ("cpu", "cpu,cpuacct"):
        limits += map(
            list, zip(*(_cgroup_files(controller, f"cpu.cfs_{part}_us") for part in ("quota", "period")), strict=True)
        )
    quotas = [int(pair[0]) // int(pair[1]) for pair in limits if len(pair) == 2 and all(map(_is_count, pair))]
    return max(1, min([allowed, *quotas]))


def memory_bytes() -> int:
    """The memory to count on: the machine's, or less under a cgroup limit."""
    limits = [*_cgroup_files("", "memory.max"), *_cgroup_files("memory", "memory.limit_in_bytes")]
    return min([_installed_memory(), *map(int, filter(_is_count, limits))])


def _installed_memory() -> int:
    if sys.platform == "win32":
        status = ctypes.create_string_buffer(struct.pack("I", 64), 64)  # a MEMORYSTATUSEX
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return struct.unpack_from("Q", status, 8)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _is_count(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return ""


def _cgroup_files(controller: str, name: str) -> list[str]:
    """One file's text in our cgroup and in each one above it. Version 2 has no folders for controllers."""
    ours = {"/", *(line.split(":", 2)[-1] for line in _read(ROOT / "proc/self/cgroup").splitlines())}
    groups = {above.relative_to("/") for group in ours for above in (Path("/", group), *Path("/", group).parents)}
    return [_read(ROOT / "sys/fs/cgroup" / controller / group / name) for group in sorted(groups)]
