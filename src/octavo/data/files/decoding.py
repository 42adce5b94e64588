"""Turns bytes into text, in the encoding that the user names, or else in Unicode or Windows-1252.

Bytes that mean nothing become lone surrogates, so that the reader can blame the row that holds them and go on.
"""

from __future__ import annotations

import codecs
import io
import json
import re
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import IO

from octavo.errors import DataWarning, OctavoError, first_line

_ADVICE = "Name its encoding with --encoding."
DAMAGED = f"it has a NUL, or bytes that are not text in the encoding that the file is read in. {_ADVICE}"

_AHEAD = 1 << 16  # characters
_NO_TEXT = re.compile("[\0\ud800-\udfff]")


def is_damaged(text: str) -> bool:
    return "\0" in text or (not text.isascii() and _NO_TEXT.search(text) is not None)


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise OctavoError(
            f"unknown encoding {encoding!r}. Give one of Python's, such as utf-8, cp1251, cp932, gbk or latin-1."
        ) from None


class Text:
    """A stream's lines, with their endings. The stream is the caller's to close."""

    def __init__(self, stream: IO[bytes], name: str, encoding: str | None) -> None:
        self.name = name
        buffered = stream if hasattr(stream, "peek") else io.BufferedReader(stream)  # type: ignore[type-var]
        self._encoding = encoding or json.detect_encoding(buffered.peek(4)[:4])
        is_wide = codecs.lookup(self._encoding).name.startswith(("utf-16", "utf-32"))
        errors = "surrogatepass" if is_wide else "surrogateescape"
        self._text = io.TextIOWrapper(buffered, self._encoding, errors, newline="")
        self._may_be_windows, self._is_windows = not encoding and self._encoding == "utf-8", False
        self._given_back: deque[str] = deque()

    def __iter__(self) -> Iterator[str]:
        return iter(self.line, "")

    def line(self, most: int = -1) -> str:
        """The next line, or its next `most` characters. Empty at the end."""
        line = self._given_back.popleft() if self._given_back else self._read(most)
        while most < 0 and line and not line.endswith(("\n", "\r")) and (rest := self.line(_AHEAD)):
            line += rest  # it was read ahead in pieces
        return line

    def give_back(self, lines: Sequence[str]) -> None:
        self._given_back.extendleft(filter(None, reversed(lines)))

    def _read(self, most: int) -> str:
        try:
            line = self._text.readline(most)
        except UnicodeError as error:
            reason = getattr(error, "reason", None) or first_line(error)
            raise OctavoError(f"{self.name} is not valid {self._encoding.upper()} ({reason}). {_ADVICE}") from None
        if self._may_be_windows and not line.isascii():
            self._choose_encoding(line, most)
        return self._decoded(line)

    def _decoded(self, line: str) -> str:
        if self._is_windows:
            return line.encode("utf-8", "surrogateescape").decode("cp1252", "surrogateescape")
        return line.lstrip("\ufeff")  # joining files leaves their marks in the middle

    def _choose_encoding(self, first: str, most: int) -> None:
        """Picks UTF-8 or Windows-1252 by several lines beyond ASCII, since one may be damaged, or UTF-8 by chance."""
        ahead, size = [], 0
        while size < _AHEAD and (line := self._text.readline(most)):
            ahead.append(line)
            size += len(line)
        strays = [bool(_NO_TEXT.search(line)) for line in (first, *ahead) if not line.isascii()]
        self._may_be_windows, self._is_windows = False, 2 * sum(strays) > len(strays)
        self.give_back(list(map(self._decoded, ahead)))
        if self._is_windows:
            message = f"{self.name} is not UTF-8, so it is read as Windows-1252, which may garble it. {_ADVICE}"
            warnings.warn(message, DataWarning, stacklevel=1)

    def release(self) -> None:
        if not self._text.closed:
            self._text.detach()
