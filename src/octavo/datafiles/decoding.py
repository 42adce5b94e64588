"""Turns bytes into text: UTF-8, UTF-16, UTF-32 or Windows-1252.

Bytes that mean nothing become lone surrogates, so that the reader can blame the row that holds them and go on.
"""

from __future__ import annotations

import io
import json
import re
import warnings
from collections.abc import Iterator
from typing import IO

from octavo.errors import DataWarning, OctavoError

DAMAGED = "it has a NUL, or bytes that are not text in the file's encoding. Save the file as UTF-8."

_NO_TEXT = re.compile("[\0\ud800-\udfff]")


def is_damaged(text: str) -> bool:
    return "\0" in text or (not text.isascii() and _NO_TEXT.search(text) is not None)


class Text:
    """A stream's lines, with their endings. The stream is the caller's to close."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.name = name
        buffered = stream if hasattr(stream, "peek") else io.BufferedReader(stream)  # type: ignore[type-var]
        self._encoding = json.detect_encoding(buffered.peek(4)[:4])
        errors = "surrogateescape" if self._encoding.startswith("utf-8") else "surrogatepass"
        self._text = io.TextIOWrapper(buffered, self._encoding, errors, newline="")
        self._is_windows: bool | None = None  # the first line that is not ASCII decides

    def __iter__(self) -> Iterator[str]:
        return iter(self.line, "")

    def line(self, most: int = -1) -> str:
        """The next line, or its next `most` characters. Empty at the end."""
        try:
            line = self._text.readline(most)
        except UnicodeError:
            raise OctavoError(f"{self.name} is not valid {self._encoding.upper()}. Save it as UTF-8.") from None
        if line.isascii():
            return line
        line = line.removeprefix("\ufeff")  # joining files leaves their marks in the middle
        return (self._mended(line) if self._encoding == "utf-8" else line) or self.line(most)

    def _mended(self, line: str) -> str:
        has_strays = _NO_TEXT.search(line) is not None
        if has_strays and self._is_windows is not False:
            line = line.encode("utf-8", "surrogateescape").decode("cp1252", "surrogateescape")
            if self._is_windows is None:
                message = f"{self.name} is not UTF-8, so it is read as Windows-1252, which gives {line.strip()[:80]!r}"
                warnings.warn(message, DataWarning, stacklevel=1)
        if self._is_windows is None:
            self._is_windows = has_strays
        return line

    def release(self) -> None:
        if not self._text.closed:
            self._text.detach()
