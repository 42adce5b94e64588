"""All that Python must ask of the operating system. Where Linux's answer is missing, there is a fallback."""

from __future__ import annotations

import ctypes
import os
import socket
import struct
import sys
from pathlib import Path

ROOT = Path("/")


def usable_cpus() -> int:
    """How many CPUs to use: the affinity mask's, or a cgroup's quota, rounded down since more means throttling."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [_read(group / "cpu.max").split() for group in _cgroups("")]
    limits += [[_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")] for group in _cgroups("cpu")]
    quotas = [int(pair[0]) // int(pair[1]) for pair in limits if len(pair) == 2 and all(map(_is_count, pair))]
    return max(1, min([allowed, *quotas]))


def memory_bytes() -> int:
    """The memory to count on: the machine's, or less under a cgroup limit."""
    limits = [_read(group / "memory.max") for group in _cgroups("")]
    limits += [_read(group / "memory.limit_in_bytes") for group in _cgroups("memory")]
    return min([_installed_memory(), *map(int, filter(_is_count, limits))])


def limit_unread_time(listener: socket.socket, seconds: int) -> None:
    """Has Linux drop each connection of this listener whose peer takes none of what is sent for so long."""
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)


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


def _cgroups(controller: str) -> list[Path]:
    """The folders of our cgroup for one controller, and of each cgroup above it. Version 2's controller is "".

    In version 1 each hierarchy has its own path for us, and is mounted under its controllers' names, alone or joined.
    """
    mounts, ours = {controller}, Path()
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and controller in controllers.split(","):
            mounts.add(controllers)
            ours = Path(path.lstrip("/"))
    return [ROOT / "sys/fs/cgroup" / mount / group for mount in mounts for group in (ours, *ours.parents)]
