"""Tokenizes, truncates and makes windows.

The `tokenizers` object is never reconfigured, so any number of threads can share it, and it is only given one
text at a time, so it starts no threads of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers

from octavo.errors import OctavoError, first_line
from octavo.text_settings import TextSettings


def parse_tokenizer(settings: TextSettings) -> Any:
    try:
        return tokenizers.Tokenizer.from_str(settings.tokenizer)
    except Exception as error:
        raise OctavoError(f"the model's tokenizer cannot be read: {first_line(error)}") from error


@dataclass(slots=True)
class Window:
    """One sequence for the model. `places` says which of the item's tokens it holds."""

    ids: list[int]
    type_ids: list[int]
    places: Sequence[int]


class Tokens:
    """All of an item's tokens, special ones included, however many they are."""

    def __init__(self, encoding: Any) -> None:
        self.encoding = encoding
        self.ids: list[int] = encoding.ids
        self._type_ids: list[int] = encoding.type_ids

    def whole(self) -> Window:
        return Window(self.ids, self._type_ids, range(len(self.ids)))

    def parts(self) -> tuple[list[int], list[int], list[int]]:
        """The places of the special tokens, the first text and the second."""
        parts: tuple[list[int], list[int], list[int]] = ([], [], [])
        for place, sequence in enumerate(self.encoding.sequence_ids):
            parts[0 if sequence is None else sequence + 1].append(place)
        return parts

    def window(self, *parts: Sequence[int]) -> Window:
        places = sorted(place for part in parts for place in part)
        return Window([self.ids[place] for place in places], [self._type_ids[place] for place in places], places)

    def truncated(self, limit: int | None, from_left: bool) -> Window:
        """Cuts the longer text first, as transformers does."""
        if limit is None or len(self.ids) <= limit:
            return self.whole()
        special, *texts = self.parts()
        room = room_for_text(limit, special)
        shorter, longer = sorted(texts, key=len)
        kept = min(len(shorter), room // 2)

        def cut(places: list[int], count: int) -> list[int]:
            return places[max(0, len(places) - count) :] if from_left else places[:count]

        return self.window(special, cut(shorter, kept), cut(longer, room - kept))

    def sliding(self, fixed: Sequence[int], moving: Sequence[int], room: int, overlap: int) -> list[Window]:
        """Windows that each hold the `fixed` places and up to `room` of the `moving` ones, and together hold all."""
        overlap = min(overlap, room // 2)
        starts = range(0, max(1, len(moving) - overlap), room - overlap)
        return [self.window(fixed, moving[start : start + room]) for start in starts]


def room_for_text(limit: int, special: Sequence[int]) -> int:
    if limit <= len(special):
        raise OctavoError(f"max_length is {limit}, which leaves no room beside the {len(special)} special tokens")
    return limit - len(special)


class TextTokenizer:
    def __init__(self, settings: TextSettings) -> None:
        self.backend = parse_tokenizer(settings)

    def encode(self, text: str, pair: str | None = None) -> Tokens:
        try:
            return Tokens(self.backend.encode(text, pair))
        except Exception as error:
            raise OctavoError(f"the text cannot be tokenized. Is it valid Unicode? ({first_line(error)})") from None

    def prompt_length(self, prompt: str) -> int:
        """Counts a leading special token and not a trailing one, as sentence-transformers does."""
        special = self.encode(prompt).encoding.special_tokens_mask
        return len(special) - special[-1] if prompt and special else 0

    def join(self, tokens: list[str]) -> str:
        return " ".join(tokens) if self.backend.decoder is None else self.backend.decoder.decode(tokens)
