"""The weight cache: a folder of read-only files that processes map, and so share.

A file is written under a temporary name and renamed, and is never changed after that. So there are no locks: a reader
sees a whole file or none, and deleting one does not disturb those who have it mapped. Its reader checks its contents.
Whatever goes wrong in the folder, the caller is only told that the file is not there, and works in memory.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import re
import secrets
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import platformdirs
from numpy.typing import NDArray

from octavo.errors import OctavoError
from octavo.support import system

Bytes: TypeAlias = NDArray[np.uint8]

TUNING = ".tuning"  # ends the name of a file that is for this CPU, and for no one model

_DEFAULT_GIGABYTES = "20"
_LEAST_MAPPED_BYTES = 1 << 20  # a smaller file is read instead, since watching it would slow its model's short calls
_ABANDONED_SECONDS = 3600  # a partial file that has not grown for this long has lost its writer
_PARTIAL = ".partial"
_HUGE_PAGE = 2 << 20
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.[\w.]+")  # each starts with a checksum, usually its model's


def root() -> Path:
    return Path(os.environ.get("OCTAVO_CACHE") or platformdirs.user_cache_dir("octavo")).absolute()


def folder() -> Path:
    return root() / "weights"


def limit_bytes() -> int:
    """The most that the folder may hold. Zero turns the cache off."""
    given = os.environ.get("OCTAVO_CACHE_GB") or _DEFAULT_GIGABYTES
    with contextlib.suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return round(float(given) * 1e9)
    raise OctavoError(f"OCTAVO_CACHE_GB must be a number of gigabytes, or 0 for no cache, not {given!r:.40}")


class MappedFile:
    """A cache file's bytes. `is_sound` checks them again, should the file be written to while it is mapped."""

    def __init__(self, path: Path, is_sound: Callable[[Bytes], bool]) -> None:
        self.path, self._is_sound = path, is_sound
        self._descriptor = system.open_to_map(path)
        close = weakref.finalize(self, os.close, self._descriptor)
        self._seen = os.fstat(self._descriptor)
        self._pages = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self.is_shared = len(self._pages) >= _LEAST_MAPPED_BYTES
        if self.is_shared:
            self._advise("MADV_HUGEPAGE")
        else:
            self._pages = mmap.mmap(-1, len(self._pages))
            self._pages.write(os.read(self._descriptor, len(self._pages)))
            close()
        self.data: Bytes = np.frombuffer(self._pages, np.uint8)
        self.data.flags.writeable = False

    def starts_with(self, parts: Iterable[bytes]) -> bool:
        self._pages.seek(0)
        return all(self._pages.read(len(part)) == part for part in parts)

    def release_pages(self) -> None:
        """Takes the pages out of this process's resident memory. They come back when they are next read."""
        if self.is_shared:
            self._advise("MADV_DONTNEED")

    def check_unchanged(self) -> None:
        """Raises if another program has overwritten or cut the file in place, which a mapping would show."""
        if not self.is_shared:
            return
        now = os.fstat(self._descriptor)
        if now.st_mtime_ns == self._seen.st_mtime_ns and now.st_size == self._seen.st_size:
            return
        if now.st_size != self._seen.st_size or not self._is_sound(self.data):
            raise OctavoError(f"the cache file {self.path} was overwritten while in use. Load the model again.")
        self._seen = now

    def _advise(self, advice: str) -> None:
        with contextlib.suppress(AttributeError, OSError):  # not every system knows each
            self._pages.madvise(getattr(mmap, advice))


class Listed(NamedTuple):
    path: Path
    size: int
    used: float  # when it was last opened or written, in seconds since the epoch


_in_use: weakref.WeakValueDictionary[Path, MappedFile] = weakref.WeakValueDictionary()


def listing() -> list[Listed]:
    """The cache's files, least recently used first."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            with contextlib.suppress(OSError):  # another process has just removed it
                if _OUR_NAMES.fullmatch(path.name):
                    status = path.stat()
                    found.append(Listed(path, status.st_size, max(status.st_atime, status.st_mtime)))
    return sorted(found, key=lambda file: file.used)


def find(name: str, is_sound: Callable[[Bytes], bool]) -> MappedFile | None:
    """Maps a file, which the caller must then check."""
    path = folder() / name
    if not limit_bytes():
        return None
    try:
        mapped = _in_use[path] = MappedFile(path, is_sound)
    except ValueError:  # it is empty
        discard(path)
        return None
    except OSError:
        return None
    with contextlib.suppress(OSError):  # many file systems do not keep the time of access themselves
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    return mapped


def add(name: str, size: int, parts: Iterable[bytes | memoryview]) -> None:
    """Writes a file of about `size` bytes, if there is room. Of several writers, the first to finish is kept."""
    target = folder() / name
    partial = _partial_for(target)
    try:
        with contextlib.suppress(OSError):
            if not _make_room(size):
                return
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it will hold copies of private models
            # The page cache keeps a file on huge pages only if it is written in whole, aligned ones.
            with partial.open("xb", buffering=0) as file:
                for block in _in_blocks(parts, _HUGE_PAGE):
                    if file.write(block) != len(block):
                        return
            partial.chmod(0o444)
            if not target.exists():
                partial.replace(target)
    finally:
        discard(partial)


def discard(path: Path) -> bool:
    """Removes a file if it can, and says whether its name is free.

    Where a mapped file keeps its name, it is renamed first. If it stays, it goes as an abandoned one.
    """
    with contextlib.suppress(OSError):
        is_renamed = system.OPEN_FILES_KEEP_NAMES and path.parent == folder() and path.suffix != _PARTIAL
        system.remove(path.rename(_partial_for(path)) if is_renamed else path)
    return not os.path.lexists(path)


def _make_room(size: int) -> bool:
    """Removes the least recently used files, but none that this process uses, until `size` more bytes fit."""
    files = [file for file in listing() if not (_is_abandoned(file) and discard(file.path))]
    spare = [file for file in files if file.path not in _in_use]
    excess = sum(file.size for file in files) + size - limit_bytes()
    if excess > sum(file.size for file in spare):
        return False
    for file in spare:
        if excess > 0 and discard(file.path):
            excess -= file.size
    return excess <= 0


def _partial_for(path: Path) -> Path:
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}{_PARTIAL}")


def _is_abandoned(file: Listed) -> bool:
    return file.path.suffix == _PARTIAL and time.time() - file.used > _ABANDONED_SECONDS


def _in_blocks(parts: Iterable[bytes | memoryview], size: int) -> Iterable[bytes | bytearray | memoryview]:
    """The same bytes, in pieces of `size` and a shorter last one."""
    block = bytearray()
    for whole in parts:
        part = memoryview(whole)
        while len(block) + len(part) >= size:
            taken, part = part[: size - len(block)], part[size - len(block) :]
            yield block + taken if block else taken
            block.clear()
        block += part
    yield block
