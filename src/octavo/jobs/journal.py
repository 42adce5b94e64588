"""The results so far, kept on disk so that a job that was killed can go on.

A journal is a run of entries: a length, a CRC-32 and a chunk's results in MessagePack. One that was cut short by the
kill is dropped. Its name is a digest of all that decides the results, so no other job can take it for its own.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import msgspec
import numpy as np

from octavo.jobs.scoring import Failure

_HEADER = struct.Struct("<QI")
_WIDTH = struct.Struct("<I")  # before a matrix's values
_VECTOR, _FAILURE, _MATRIX = 1, 2, 3


def pack(results: Sequence[Any]) -> bytes:
    def packed(result: Any) -> Any:
        if isinstance(result, Failure):
            return msgspec.msgpack.Ext(_FAILURE, result.reason.encode("utf-8", "backslashreplace"))
        if isinstance(result, np.ndarray) and result.ndim == 2:
            return msgspec.msgpack.Ext(_MATRIX, _WIDTH.pack(result.shape[1]) + result.tobytes())
        return msgspec.msgpack.Ext(_VECTOR, result.tobytes()) if isinstance(result, np.ndarray) else result

    return msgspec.msgpack.encode(list(map(packed, results)))


def unpack(data: bytes) -> list[Any]:
    def unpacked(code: int, content: memoryview) -> Any:
        if code == _MATRIX:
            return np.frombuffer(content[_WIDTH.size :], np.float32).reshape(-1, *_WIDTH.unpack_from(content))
        return np.frombuffer(content, np.float32) if code == _VECTOR else Failure(bytes(content).decode())

    return msgspec.msgpack.decode(data, ext_hook=unpacked)


class Journal:
    """An append-only log of finished results, from which a job resumes. `file` is open to read and to append."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def replay(self) -> Iterator[list[Any]]:
        """Yields the entries that were written whole. Read them all before appending."""
        size, end = self._file.seek(0, 2), self._file.seek(0)
        while len(header := self._file.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if not 0 < length <= size or zlib.crc32(data := self._file.read(length)) != checksum:
                break
            end = self._file.tell()
            yield unpack(data)
        self._file.truncate(end)

    def append(self, results: Sequence[Any]) -> None:
        data = pack(results)
        self._file.write(_HEADER.pack(len(data), zlib.crc32(data)) + data)
        self._file.flush()
