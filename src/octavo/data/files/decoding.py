"""Turns bytes into text: UTF-8, UTF-16, UTF-32 or Windows-1252.

Bytes that mean nothing become lone surrogates, so that the reader can blame the row that holds them and go on.
"""

from __future__ import annotations

import io
import json
import re
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import IO

from octavo.errors import DataWarning, OctavoError

DAMAGED = "it has a NUL, or bytes that are not text in the file's encoding. Save the file as UTF-8."

_AHEAD = 1 << 16  # characters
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
        self._is_windows: bool | None = None if self._encoding == "utf-8" else False
        self._undecoded: deque[str] = deque()
        self._given_back: deque[str] = deque()

    def __iter__(self) -> Iterator[str]:
        return iter(self.line, "")

    def line(self, most: int = -1) -> str:
        """The next line, or its next `most` characters. Empty at the end."""
        line = self._given_back.popleft() if self._given_back else self._decoded(most)
        while most < 0 and line and not line.endswith(("\n", "\r")) and (rest := self.line(_AHEAD)):
            line += rest  # it was read ahead in pieces
        return line

    def _decoded(self, most: int) -> str:
        line = self._next(most)
        if line.isascii():
            return line
        if self._is_windows is None:
            self._choose_encoding(line, most)
        if self._is_windows:
            return line.encode("utf-8", "surrogateescape").decode("cp1252", "surrogateescape")
        return line.removeprefix("\ufeff") or self._decoded(most)  # joining files leaves their marks in the middle

    def give_back(self, lines: Sequence[str]) -> None:
        self._given_back.extendleft(filter(None, reversed(lines)))

    def _next(self, most: int) -> str:
        try:
            return self._undecoded.popleft() if self._undecoded else self._text.readline(most)
        except UnicodeError:
            raise OctavoError(f"{self.name} is not valid {self._encoding.upper()}. Save it as UTF-8.") from None

    def _choose_encoding(self, first: str, most: int) -> None:
        """Picks the encoding from several lines that are not ASCII, since one may be damaged, or UTF-8 by chance."""
        ahead, size = [], 0
        while size < _AHEAD and (line := self._next(most)):
            ahead.append(line)
            size += len(line)
        self._undecoded.extend(ahead)
        strays = [bool(_NO_TEXT.search(line)) for line in (first, *ahead) if not line.isascii()]
        self._is_windows = 2 * sum(strays) > len(strays)
        if self._is_windows:
            warnings.warn(f"{self.name} is not UTF-8, so it is read as Windows-1252", DataWarning, stacklevel=1)

    def release(self) -> None:
        if not self._text.closed:
            self._text.detach()
