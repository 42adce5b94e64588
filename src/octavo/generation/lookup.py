"""Speculation by lookup: guesses that a text goes on as it did where its last tokens last stood."""

from __future__ import annotations

import sys
from collections.abc import Iterable

# For a match of so many tokens, how many to guess. A wrong guess costs a row, and a longer match is seldom wrong.
_GUESSES = ((2, 1), (3, 3), (5, 7))


class Lookup:
    """Keeps each token as a character, so that `str.rfind` does the searching."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._text = ""
        for token in tokens:
            self.add(token)

    def add(self, token: int) -> None:
        self._text += chr(min(token, sys.maxunicode))

    def guess(self, most: int) -> list[int]:
        text, found = self._text, ""
        for length, count in _GUESSES:
            start = text.rfind(text[-length:], 0, -1)
            if start < 0:
                break
            found = (text[start + length : start + length + count] * count)[:count]  # a short loop goes round again
        return list(map(ord, found[:most]))
