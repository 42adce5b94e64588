"""Turns bytes into text: UTF-8, UTF-16, UTF-32 or Windows-1252.

Bytes that mean nothing become lone surrogates, so that the reader can blame the row that holds them and go on.
"""

from __future__ import annotations

import codecs
import io
import re
import warnings
from collections.abc import Iterator
from typing import IO

from octavo.errors import DataWarning, OctavoError

DAMAGED = "it is not text in UTF-8, UTF-16 or Windows-1252. Save the file as UTF-8."

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNMARKED_UTF16 = {"utf-16-le": re.compile(rb"(?:[^\0]\0){2}"), "utf-16-be": re.compile(rb"(?:\0[^\0]){2}")}
_NO_TEXT = re.compile("[\0\ud800-\udfff]")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_WELL_FORMED = re.compile("[^\0-\x7f\udc80-\udcff]")
# Western words have an accent here and there. Cyrillic, Greek or Chinese in an old code page is one long run of them.
_FOREIGN_CODE_PAGE = re.compile(rb"(?=[\x80-\xff]*[\xc0-\xff])([\x80-\xff])(?!\1{3})[\x80-\xff]{4}")


def is_damaged(text: str) -> bool:
    return "\0" in text or (not text.isascii() and _NO_TEXT.search(text) is not None)


class Text:
    """A stream's lines, with their endings. The stream is the caller's to close."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.name = name
        buffered = stream if hasattr(stream, "peek") else io.BufferedReader(stream)  # type: ignore[type-var]
        start = buffered.peek(4)[:4]
        encodings = [encoding for mark, encoding in _MARKS.items() if start.startswith(mark)]
        encodings += [encoding for encoding, pattern in _UNMARKED_UTF16.items() if pattern.match(start)]
        self._encoding = encodings[0] if encodings else "utf-8"
        errors = "surrogateescape" if self._encoding.startswith("utf-8") else "surrogatepass"
        self._text = io.TextIOWrapper(buffered, self._encoding, errors, newline="")
        self._utf8_lines = self._windows_lines = 0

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
        """A line that is not UTF-8 is Windows-1252, unless what came before it says that it is damaged UTF-8."""
        strays = len(_STRAY_BYTE.findall(line))
        if not strays:
            self._utf8_lines += 1
            return line
        raw = line.encode("utf-8", "surrogateescape")
        is_mostly_utf8 = self._utf8_lines > self._windows_lines or len(_WELL_FORMED.findall(line)) > strays
        if is_mostly_utf8 or _FOREIGN_CODE_PAGE.search(raw):
            return line
        if not self._windows_lines:
            warnings.warn(f"{self.name} is not UTF-8, so it is read as Windows-1252", DataWarning, stacklevel=1)
        self._windows_lines += 1
        return raw.decode("cp1252", "surrogateescape")

    def release(self) -> None:
        if not self._text.closed:
            self._text.detach()
