"""A list that moves to a temporary file once it is large."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

from octavo.errors import OctavoError

T = TypeVar("T")

_MOST_HELD_BYTES = 16 << 20


class Spool(Generic[T]):
    """Items that are appended once and read in order any number of times, in constant memory."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_HELD_BYTES)  # noqa: SIM115
        self._end = 0
        weakref.finalize(self, self._file.close)

    def append(self, item: T) -> None:
        try:
            self._file.seek(self._end)
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise OctavoError(
                f"cannot keep calibration values in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room, or give less data."
            ) from error
        self._end = self._file.tell()

    def __iter__(self) -> Iterator[T]:
        place = 0
        while place < self._end:
            self._file.seek(place)
            item, place = pickle.load(self._file), self._file.tell()
            yield item
