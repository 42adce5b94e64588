"""Turns new tokens into text as they come. A piece never holds part of a character or of a stop string."""

from __future__ import annotations

import re
from collections.abc import Sequence

from octavo.tasks.tokenizer import TextTokenizer

_UNFINISHED = "\ufffd"
_MOST_CONTEXT = 16
# What loses its spaces under transformers' clean_up_tokenization_spaces, in order, and any unfinished start of those.
_CLEANED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_MAY_BE_CLEANED = re.compile(r" [ 'nrv]*\Z")


class TextStream:
    """The text of one answer, decoded as its tokens come.

    `context` is the prompt, if the text goes on from it. That decides whether the first token has a space.
    """

    def __init__(
        self, tokenizer: TextTokenizer, stops: Sequence[str], context: Sequence[int], cleans_spaces: bool = False
    ) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        self.has_stopped = False
        self._uncleaned = "" if cleans_spaces else None  # text whose spaces may yet go
        self._held = ""  # text that may be the start of a stop string
        # The window starts with tokens whose text is known, since a token's text depends on the one before it.
        self._window: list[int] = []
        self._known = ""
        for count in range(1, min(len(context), _MOST_CONTEXT) + 1):
            self._window = list(context[-count:])
            self._known = self._decode(self._window)
            if self._known and not self._known.startswith(_UNFINISHED):
                break
        if self._known.endswith(_UNFINISHED):  # ids that end inside a character, whose rest must not pass for known
            self._window, self._known = [], ""
        self._known_tokens = len(self._window)

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        if len(text) <= len(self._known) or text.endswith(_UNFINISHED):
            return ""
        new = text[len(self._known) :]
        del self._window[: self._known_tokens]
        self._known, self._known_tokens = self._decode(self._window), len(self._window)
        new = self._cleaned(new, is_last=False)
        return self._before_stops(new, is_last=False) if self._stops else new

    def finish(self) -> str:
        """All that was held back."""
        rest = self._decode(self._window)[len(self._known) :]
        return "" if self.has_stopped else self._before_stops(self._cleaned(rest, is_last=True), is_last=True)

    def _cleaned(self, new: str, is_last: bool) -> str:
        if self._uncleaned is None:
            return new
        text = self._uncleaned + new
        unsure = None if is_last else _MAY_BE_CLEANED.search(text)
        text, self._uncleaned = (text[: unsure.start()], unsure[0]) if unsure else (text, "")
        for spaced in _CLEANED:
            text = text.replace(spaced, spaced.strip())
        return text

    def _before_stops(self, new: str, is_last: bool) -> str:
        text = self._held + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        end = len(text) if is_last else first_unsure(text, self._stops)
        self._held = text[end:]
        return text[:end]


def first_unsure(text: str, markers: Sequence[str]) -> int:
    """Where the longest end of a text starts that more text could make into one of the markers."""
    starts = range(max(0, len(text) - max(map(len, markers))), len(text))
    return next((at for at in starts if any(marker.startswith(text[at:]) for marker in markers)), len(text))
