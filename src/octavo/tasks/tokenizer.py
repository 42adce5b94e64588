"""Tokenizes, truncates and makes windows.

The `tokenizers` object is never reconfigured, so any number of threads can share it, and it is only given one
text at a time, so it starts no threads of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from octavo.errors import OctavoError
from octavo.storage.task_settings import TaskSettings
from octavo.storage.tokenizer import in_tokenizer, parse_tokenizer

_SPARE_TOKENS = 128  # more than a cut word can become
_CHARACTERS_TO_TRY = 8  # for each token
_CANNOT_DECODE = "the tokenizer cannot turn tokens back into text"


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
        """The one window that fits the limit. It cuts the longer text first, as transformers does."""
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
    def __init__(self, settings: TaskSettings) -> None:
        self.backend = parse_tokenizer(settings)

    def encode(self, text: str, pair: str | None = None) -> Tokens:
        return Tokens(
            in_tokenizer("the tokenizer fails on the text. Is it valid Unicode?", self.backend.encode, text, pair)
        )

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        return in_tokenizer(_CANNOT_DECODE, self.backend.decode, ids, skip_special_tokens)

    def encode_enough(self, text: str, pair: str | None, limit: int, from_left: bool) -> Tokens:
        """Tokens that truncate to `limit` as those of the whole texts would, without reading all of a very long one.

        Cutting a text changes only the tokens near the cut, which truncation then drops.
        """
        texts = [text] if pair is None else [text, pair]
        longer = max(range(len(texts)), key=lambda index: len(texts[index]))
        whole, kept = texts[longer], _CHARACTERS_TO_TRY * (limit + _SPARE_TOKENS)
        while 2 * kept < len(whole):
            texts[longer] = whole[-kept:] if from_left else whole[:kept]
            tokens = self.encode(*texts)
            counts = list(map(len, tokens.parts()[1:]))
            if counts[longer] > max(limit, counts[1 - longer]) + _SPARE_TOKENS:
                return tokens
            kept *= 4
        return self.encode(text, pair)

    def from_ids(self, ids: list[int]) -> Tokens:
        """Tokens from a client's ids, special ones included. Truncation keeps a special token at either end."""
        size = self.backend.get_vocab_size()
        if outside := [token for token in ids if not 0 <= token < size]:
            raise OctavoError(f"the token id {outside[0]} is outside the vocabulary of {size}")
        special = self.encode("").ids
        sequences = [None if place in (0, len(ids) - 1) and token in special else 0 for place, token in enumerate(ids)]
        return Tokens(SimpleNamespace(ids=ids, type_ids=[0] * len(ids), sequence_ids=sequences))

    def prompt_length(self, prompt: str) -> int:
        """A prompt's tokens, with a leading special token and no trailing one, as sentence-transformers counts."""
        special = self.encode(prompt).encoding.special_tokens_mask
        return len(special) - special[-1] if prompt and special else 0

    def join(self, tokens: list[str]) -> str:
        decoder = self.backend.decoder
        return " ".join(tokens) if decoder is None else in_tokenizer(_CANNOT_DECODE, decoder.decode, tokens)
