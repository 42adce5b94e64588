"""All that Python must ask of the operating system. Where Linux's answer is missing, there is a fallback."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import io
import os
import platform
import re
import signal
import socket
import struct
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
# On Windows, Ctrl-Break is the one signal that another program can send to just one process.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]

# Windows keeps the name of a file that is removed while it is open or mapped, or refuses to remove it.
OPEN_FILES_KEEP_NAMES = sys.platform == "win32"


class Cpu(NamedTuple):
    """A logical CPU, with its physical core, last-level cache and memory node, each named by its lowest CPU."""

    number: int
    core: int
    cache: int
    node: int


def usable_cpus() -> int:
    """How many CPUs to use: the affinity mask's, or a cgroup's quota, rounded down since more means throttling."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [_read(group / "cpu.max").split() for group in _cgroups("")]
    limits += [[_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")] for group in _cgroups("cpu")]
    quotas = [int(pair[0]) // int(pair[1]) for pair in limits if len(pair) == 2 and all(map(_is_count, pair))]
    return max(1, min([allowed, *quotas]))


def topology() -> tuple[Cpu, ...]:
    """The CPUs of the affinity mask. There are none if the system does not say how they are related."""
    return _topology(ROOT, frozenset(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()


@functools.cache
def cpu_name() -> str:
    """Enough to tell one model of CPU from another."""
    if sys.platform == "win32":
        return os.environ.get("PROCESSOR_IDENTIFIER", "")  # `platform` would start WMI, which is slow
    first_cpu = _read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    return (
        " ".join(re.findall(r"^(?:cpu family|model|model name|CPU part)\s*: (.*)", first_cpu, re.M))
        or platform.machine()
    )


def memory_bytes() -> int:
    """The memory to count on: the machine's, or less under a cgroup limit."""
    limits = [_read(group / "memory.max") for group in _cgroups("")]
    limits += [_read(group / "memory.limit_in_bytes") for group in _cgroups("memory")]
    return min([_installed_memory(), *map(int, filter(_is_count, limits))])


def trim_heap() -> None:
    """Gives freed memory back to the system. glibc would keep hundreds of megabytes of it, between arrays that stay."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def open_to_map(path: Path) -> int:
    """A descriptor to read a file by, which lets others rename it. A pipe in its place does not block."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        share_all = 7  # FILE_SHARE_READ, _WRITE and _DELETE. os.open leaves out the last
        handle = _winapi.CreateFile(str(path), _winapi.GENERIC_READ, share_all, 0, _winapi.OPEN_EXISTING, 0, 0)
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def move_over(source: Path, target: Path) -> None:
    """Renames a file or a folder over a file or an empty folder, as POSIX does.

    Windows refuses if the target is a folder or read-only, or while either is open, as it is to a virus scanner.
    """
    if sys.platform == "win32":
        if target.is_dir():
            target.rmdir()
        elif target.exists():
            target.chmod(0o666)
        for _ in range(20):
            with contextlib.suppress(PermissionError):
                return os.replace(source, target)
            time.sleep(0.1)
        raise PermissionError(errno.EACCES, "another program has it open, or it is protected")
    os.replace(source, target)


def remove(path: Path) -> None:
    """Removes a file, which on Windows must not be read-only."""
    if sys.platform == "win32":
        path.chmod(0o666)
    path.unlink()


def is_broken_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)


def use_usual_encoding(stream: io.TextIOWrapper) -> None:
    """Gives a standard stream on Windows UTF-8 in place of the old code page, unless the user has chosen."""
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        stream.reconfigure(encoding="utf-8", errors=stream.errors)


def claim_port(listener: socket.socket) -> None:
    """Lets a server start again on its port at once, but never beside another, as SO_REUSEADDR would on Windows."""
    if sys.platform == "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
    else:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def limit_unread_time(listener: socket.socket, seconds: int) -> None:
    """Has Linux drop each connection of this listener whose peer takes none of what is sent for so long."""
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)


@functools.lru_cache(1)
def _topology(root: Path, allowed: frozenset[int]) -> tuple[Cpu, ...]:
    folder = root / "sys/devices/system"

    def groups(file: str) -> dict[int, int]:
        """The lowest CPU that each one's file lists. One read serves all that it lists."""
        lowest: dict[int, int] = {}
        for cpu in allowed:
            if cpu not in lowest and (listed := _cpu_list(folder / f"cpu/cpu{cpu}" / file)):
                lowest |= dict.fromkeys(listed, min(listed))
        return lowest

    cores, caches = groups("topology/thread_siblings_list"), groups("cache/index3/shared_cpu_list")
    if not allowed <= cores.keys():
        return ()
    nodes = {cpu: min(listed) for listed in map(_cpu_list, folder.glob("node/node*/cpulist")) for cpu in listed}
    return tuple(Cpu(cpu, cores[cpu], caches.get(cpu, 0), nodes.get(cpu, 0)) for cpu in sorted(allowed))


def _cpu_list(path: Path) -> list[int]:
    """Reads a list such as "0-3,8". Anything else is an empty one."""
    spans = [span.split("-") for span in _read(path).split(",")]
    if not all(end.isdecimal() for span in spans for end in span):
        return []
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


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
