"""Writes and reads .octavo files. A file is untrusted: all of it is checked before any of it is used.

A model never runs from the user's own file, which `cp` or a download may overwrite in place: a mapping would then
show other weights, or crash. It maps the cache's copy, or without a cache reads the file into memory.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import json
import math
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from octavo.errors import OctavoError, first_line
from octavo.storage.contents import Contents
from octavo.storage.document import Pool, Tensors, deserialize, serialize
from octavo.storage.migrations import check_version
from octavo.storage.schema import VERSION
from octavo.support import cache
from octavo.support.atomic import replacing

_METADATA_KEY = "octavo"
_DTYPES = {"F32": "<f4", "I64": "<i8", "BOOL": "?", "U8": "u1"}
_MOST_HEADER_BYTES = 100_000_000  # as in safetensors
_CHUNK_BYTES = 2 << 20


class ModelFile(NamedTuple):
    """A file that has been read and checked. `copy` is the cache's, of which the constants are views."""

    contents: Contents
    pool: Pool
    checksum: str
    copy: cache.MappedFile | None
    size: int


class _Layout(msgspec.Struct):
    """A tensor's record in a safetensors header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Header(NamedTuple):
    version: int
    checksum: str
    document: object
    layouts: dict[str, _Layout]
    text: bytes  # all that comes before the tensors


def checksum(document: object, tensors: Tensors) -> str:
    listing = [[name, tensors[name].dtype.name, tensors[name].shape] for name in sorted(tensors)]
    digest = hashlib.sha256(json.dumps([document, listing], separators=(",", ":")).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _for_safetensors(contents: Contents) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    document, tensors = serialize(contents)
    envelope = {"version": VERSION, "checksum": checksum(document, tensors), "model": document}
    return tensors, {_METADATA_KEY: json.dumps(envelope, separators=(",", ":"))}


def to_bytes(contents: Contents) -> bytes:
    return safetensors.numpy.save(*_for_safetensors(contents))


def write(contents: Contents, path: str | os.PathLike[str]) -> None:
    tensors, metadata = _for_safetensors(contents)
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(tensors, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from error


def from_bytes(data: bytes, name: str) -> ModelFile:
    with _explaining(name):
        return _read(io.BytesIO(data), name)


def read(path: str | os.PathLike[str]) -> ModelFile:
    name = os.fspath(path)
    if not Path(name).is_file():
        raise OctavoError(f"there is no file {name!r}. Make one with: octavo compile MODEL -o FILE")
    with _explaining(name), open(name, "rb") as file:
        return _read(file, name)


def source_of(path: Path) -> str | None:
    """The name of the model in a file, from its header alone. None if that cannot be read."""
    with contextlib.suppress(OctavoError), _explaining(""), path.open("rb") as file:
        return str(msgspec.convert(_read_header(file, "").document, dict).get("source"))
    return None


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise OctavoError(f"out of memory while reading {name}") from None
    except OSError as error:
        raise OctavoError(f"cannot read {name}: {error.strerror or error}") from error
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise OctavoError(f"{name} is damaged, cut short or not an Octavo model ({first_line(error)})") from error


def _read(file: BinaryIO, name: str) -> ModelFile:
    header = _read_header(file, name)
    size = file.seek(0, os.SEEK_END)
    _check_layouts(header, size)
    copy = _cached_copy(file, size, header)
    if copy:
        data = copy.data
    else:
        file.seek(0)
        data = np.empty(size, np.uint8)
        file.readinto(data)  # type: ignore[attr-defined]
    # Hashing releases the GIL, so the graph is checked meanwhile. Damage is the better explanation of any fault there.
    verdict: list[bool] = []
    hashing = threading.Thread(target=lambda: verdict.append(_has_checksum(header, data)))
    hashing.start()
    try:
        contents, pool = deserialize(header.document, _tensors(header, data), header.version)
        return ModelFile(contents, pool, header.checksum, copy, size)
    except OctavoError as error:
        raise OctavoError(f"{name} is not a valid Octavo model: {error}") from None
    finally:
        hashing.join()
        if copy:
            copy.release_pages()
        if verdict != [True]:
            if copy:
                cache.discard(copy.path)
            raise OctavoError(f"{name} is damaged: its checksum does not match. Copy or compile it again.") from None


def _read_header(file: BinaryIO, name: str) -> _Header:
    length = int.from_bytes(text := file.read(8), "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError("it does not start with a safetensors header")
    text += file.read(length)
    fields = msgspec.json.decode(text[8:], type=dict[str, object])
    metadata = msgspec.convert(fields.pop("__metadata__", None), dict[str, str] | None) or {}
    envelope = json.loads(metadata.get(_METADATA_KEY, "null"))
    if not isinstance(envelope, dict) or type(envelope.get("version")) is not int:
        raise OctavoError(f"{name} is a safetensors file, but not an Octavo model, or its header is damaged")
    check_version(envelope["version"], name)
    if not re.fullmatch("[0-9a-f]{64}", str(envelope.get("checksum"))):  # it will be part of a path
        raise ValueError("its checksum is not a SHA-256")
    layouts = msgspec.convert(fields, dict[str, _Layout])
    return _Header(envelope["version"], str(envelope["checksum"]), envelope.get("model"), layouts, text)


def _check_layouts(header: _Header, size: int) -> None:
    """The tensors must lie back to back, and fill the file."""
    end = 0
    for name, layout in sorted(header.layouts.items(), key=lambda item: item[1].data_offsets):
        if layout.dtype not in _DTYPES:
            raise ValueError(f"the tensor {name!r} has the dtype {layout.dtype}")
        start, end = end, end + math.prod(layout.shape) * np.dtype(_DTYPES[layout.dtype]).itemsize
        if layout.data_offsets != (start, end) or not all(0 <= length < 2**62 for length in layout.shape):
            raise ValueError(f"the tensor {name!r} is not where its header says")
    if len(header.text) + end != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {len(header.text) + end:,}")


def _tensors(header: _Header, data: cache.Bytes) -> Tensors:
    def view(layout: _Layout) -> np.ndarray:
        start, end = (len(header.text) + offset for offset in layout.data_offsets)
        return np.require(data[start:end].view(_DTYPES[layout.dtype]).reshape(layout.shape), requirements="A")

    return {name: view(layout) for name, layout in header.layouts.items()}


def _has_checksum(header: _Header, data: cache.Bytes) -> bool:
    try:
        return checksum(header.document, _tensors(header, data)) == header.checksum
    except (ValueError, RecursionError):
        return False


def _cached_copy(file: BinaryIO, size: int, header: _Header) -> cache.MappedFile | None:
    """The cache's copy of the file, which is made if it is missing or differs in any byte."""
    name, is_sound = f"{header.checksum}.octavo", functools.partial(_has_checksum, header)

    def chunks() -> Iterator[bytes]:
        file.seek(0)
        return iter(lambda: file.read(_CHUNK_BYTES), b"")

    def equal_copy() -> cache.MappedFile | None:
        copy = cache.find(name, is_sound)
        if copy is None or (copy.data.size == size and copy.starts_with(chunks())):
            return copy
        cache.discard(copy.path)
        return None

    if copy := equal_copy():
        return copy
    cache.add(name, size, chunks())
    return equal_copy()
