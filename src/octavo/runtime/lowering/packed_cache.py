"""Keeps a model's packed weights in the weight cache, so that processes share them and need not pack them again.

A file has the matrices that one plan added, each on a cache line, then an index in JSON, the index's length, and a
CRC-32 of all that. Its name and its index say which model, instruction set and build of Octavo it is for.
"""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from octavo import _core
from octavo.support import cache

_CACHE_LINE = 64

# Any change to the code that lays weights out makes the files of earlier builds stale, with no number to remember to
# raise. It is read at import, since an upgrade may replace these files under a running process.
_LAYOUT_CODE = Path(_core.__file__), *sorted(Path(__file__).parent.glob("weight*.py"))
LAYOUT = zlib.crc32(b"".join(path.read_bytes() for path in _LAYOUT_CODE))

Packed = dict[str, list[_core.PackedWeights]]  # by key; a grouped convolution has several


class _Matrix(msgspec.Struct, array_like=True):
    format: str
    columns: int
    depth: int
    multiply_adds: int
    start: int
    end: int


class _Index(msgspec.Struct):
    owner: str
    matrices: dict[str, list[_Matrix]]


def _is_sound(data: cache.Bytes) -> bool:
    return zlib.crc32(data[:-4].data) == int.from_bytes(data[-4:].data, "little")


def _index_of(data: cache.Bytes) -> _Index | None:
    length = int.from_bytes(data[-8:-4].data, "little")
    try:
        return msgspec.json.decode(data[-8 - length : -8].data, type=_Index)
    except ValueError:
        return None


class PackedCache:
    """The packed weights of the model file with this checksum. Each file that it maps is appended to `in_use`."""

    def __init__(self, checksum: str, isa: str, in_use: list[cache.MappedFile]) -> None:
        self._owner, self._isa, self._in_use = f"{checksum}.{isa}.{LAYOUT:08x}", isa, in_use

    def find(self, keys: Collection[str]) -> Packed:
        """Those of these keys that the cache has, and any others in the same files."""
        found: Packed = {}
        names = [file.path.name for file in cache.listing() if file.path.match(f"{self._owner}.*.packed")]
        for name in sorted(names):  # so that all processes choose alike
            if missing := set(keys) - found.keys():
                found = self._read(name, missing) | found
        return found

    def add(self, packed: Mapping[str, list[_core.PackedWeights]]) -> Packed:
        """Stores these weights, and returns their shared copies. Nothing, if the cache cannot take them."""
        index, parts, size = _Index(self._owner, {}), list[bytes | memoryview](), 0
        for key in sorted(packed):
            for weights in packed[key]:
                end = size + weights.data.size
                matrix = _Matrix(weights.format, weights.columns, weights.depth, weights.multiply_adds, size, end)
                index.matrices.setdefault(key, []).append(matrix)
                parts += [weights.data.data, bytes(-end % _CACHE_LINE)]
                size = end + -end % _CACHE_LINE
        text, crc = msgspec.json.encode(index), 0
        parts += [text, len(text).to_bytes(4, "little")]
        for part in parts:
            crc = zlib.crc32(part, crc)
        name = f"{self._owner}.{hashlib.sha256(text).hexdigest()[:16]}.packed"
        cache.add(name, size + len(text) + 8, [*parts, crc.to_bytes(4, "little")])
        return self._read(name, packed.keys())

    def _read(self, name: str, wanted: Collection[str]) -> Packed:
        file = cache.find(name, _is_sound)
        if file is None:
            return {}
        index = _index_of(file.data)
        if index is not None and index.owner == self._owner and index.matrices.keys().isdisjoint(wanted):
            return {}
        if index is None or index.owner != self._owner or not _is_sound(file.data):
            cache.discard(file.path)
            return {}
        self._in_use.append(file)

        def adopt(matrix: _Matrix) -> _core.PackedWeights:
            data = file.data[matrix.start : matrix.end]
            return _core.PackedWeights(
                self._isa, matrix.format, matrix.columns, matrix.depth, matrix.multiply_adds, data
            )

        return {key: list(map(adopt, matrices)) for key, matrices in index.matrices.items()}
