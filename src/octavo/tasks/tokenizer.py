"""Tokenizes, truncates and makes windows.

The `tokenizers` object is never reconfigured, so any number of threads can share it, and it is only given one
text at a time, so it starts no threads of its own. Its calls hold the GIL, so those on a long text are made a token
or a run at a time.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

from octavo.errors import OctavoError
from octavo.storage.task_settings import TaskSettings
from octavo.storage.tokenizer import in_tokenizer, parse_tokenizer
from octavo.tasks.token_counts import SPARE_TOKENS, with_more_tokens

T = TypeVar("T")

TRUNCATIONS = ("longest_first", "only_first", "only_second")

_CHARACTERS_TO_TRY = 8  # for each token
_LONG_TEXT = 10_000  # characters, which take some milliseconds to tokenize
_DECODED_AT_ONCE = 20_000
_CANNOT_ENCODE = "the tokenizer fails on the text. Is it valid Unicode?"
_CANNOT_DECODE = "the tokenizer cannot turn tokens back into text"


@dataclass(slots=True)
class Window:
    """One sequence for the model. `places` says which of the item's tokens it holds."""

    ids: list[int]
    type_ids: list[int]
    places: Sequence[int]
    masked: int = 0  # how many of its last tokens the attention mask hides


class Tokens:
    """All of an item's tokens, special ones included, however many they are."""

    is_partial = False  # whether the text was cut first, so that it has more tokens than these

    def __init__(self, encoding: Any) -> None:
        self.encoding = encoding
        self.ids: list[int] = encoding.ids
        self._type_ids: list[int] = encoding.type_ids
        self.suffix: Sequence[int] = ()  # the last ids of a chat template, which truncation keeps

    def whole(self) -> Window:
        return Window(self.ids, self._type_ids, range(len(self.ids)))

    def parts(self) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        """The places of the special tokens, the first text and the second."""
        sequences, special, texts = self.encoding.sequence_ids, list[int](), []
        for _ in range(sequences.count(None)):
            special.append(sequences.index(None, special[-1] + 1 if special else 0))
        for text in (0, 1):
            count = sequences.count(text)
            start = sequences.index(text) if count else 0
            texts.append(range(start, start + count))
        return special, texts[0], texts[1]

    def span(self, place: int) -> tuple[int, int]:
        """Where a token starts and ends in its text."""
        return self.encoding.token_to_chars(place) or (0, 0)

    def first_past(self, characters: int) -> int:
        """The place of the first token that ends after so many characters, or else the number of tokens."""
        if characters not in self._first_past:
            past = (place for place in range(len(self.ids)) if self.span(place)[1] > characters)
            self._first_past[characters] = next(past, len(self.ids))
        return self._first_past[characters]

    @functools.cached_property
    def _first_past(self) -> dict[int, int]:
        return {}

    @property
    def amount(self) -> str:
        """How many tokens the text has, for a message."""
        return f"{len(self.ids) - SPARE_TOKENS} tokens or more" if self.is_partial else f"{len(self.ids)} tokens"

    def window(self, *parts: Sequence[int]) -> Window:
        places = sorted(place for part in parts for place in part)
        return Window([self.ids[place] for place in places], [self._type_ids[place] for place in places], places)

    def truncated(self, limit: int | None, from_left: bool, strategy: str = "longest_first") -> Window:
        """The one window that fits the limit, by one of transformers' TRUNCATIONS."""
        if limit is None or len(self.ids) <= limit:
            return self.whole()
        special, *texts = self.parts()
        room = room_for_text(limit, special)
        if strategy == "longest_first":
            shorter, longer = sorted(texts, key=len)
            kept = min(len(shorter), room // 2)
        else:
            shorter, longer = texts if strategy == "only_second" else texts[::-1]
            if (kept := len(shorter)) >= room:
                raise OctavoError(f"the item is over the limit of {limit} tokens, and the model cuts {strategy} text")

        def cut(places: Sequence[int], count: int) -> Sequence[int]:
            return places[max(0, len(places) - count) :] if from_left else places[:count]

        window = self.window(special, cut(shorter, kept), cut(longer, room - kept))
        if suffix := self.suffix[-limit:]:
            window.ids[-len(suffix) :] = suffix
        return window

    def sliding(self, fixed: Sequence[int], moving: Sequence[int], room: int, overlap: int) -> Sequence[Window]:
        """Windows that each hold the `fixed` places and up to `room` of the `moving` ones, and together hold all."""
        overlap = min(overlap, room // 2)
        starts = range(0, max(1, len(moving) - overlap), room - overlap)
        return _LazyWindows(starts, lambda start: self.window(fixed, moving[start : start + room]))


class _LazyWindows(Sequence[Window]):
    """Windows that are made when they are asked for. Kept, a long text's would make each garbage collection long."""

    def __init__(self, starts: range, window_at: Callable[[int], Window]) -> None:
        self._starts, self._window_at = starts, window_at

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Window:  # type: ignore[override]
        return self._window_at(self._starts[index])


def room_for_text(limit: int, special: Sequence[int]) -> int:
    if limit <= len(special):
        raise OctavoError(f"max_length is {limit}, which leaves no room beside the {len(special)} special tokens")
    return limit - len(special)


class TextTokenizer:
    # Whether a long text goes to the library's batch call, which releases the GIL. That call may start a pool of
    # threads, which does not survive `fork`, so only the server sets this.
    releases_gil = False

    def __init__(self, settings: TaskSettings) -> None:
        self.backend = parse_tokenizer(settings)
        self._adds_special_tokens = settings.adds_special_tokens

    def without_special_tokens(self) -> TextTokenizer:
        """The same tokenizer, for a text that a chat template has given its special tokens."""
        plain = copy.copy(self)
        plain._adds_special_tokens = False
        return plain

    def encode(self, text: str, pair: str | None = None) -> Tokens:
        return Tokens(in_tokenizer(_CANNOT_ENCODE, self._encoding, text, pair))

    def _encoding(self, text: str, pair: str | None) -> Any:
        options = {"add_special_tokens": self._adds_special_tokens}
        if self.releases_gil and len(text) + len(pair or "") > _LONG_TEXT:
            return self.backend.encode_batch([text if pair is None else (text, pair)], **options)[0]
        return self.backend.encode(text, pair, **options)

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        return _decode_in_runs(lambda run: self.backend.decode(run, skip_special_tokens), ids)

    def encode_enough(self, text: str, pair: str | None, limit: int, from_left: bool) -> Tokens:
        """Tokens that truncate to `limit` as those of the whole texts would, without reading all of a very long one.

        Cutting a text changes only the tokens near the cut, which truncation then drops. But where a pair shares an odd
        number of places, the text with more tokens gets the last one, so it must still have more when both are cut.
        """
        texts = [text] if pair is None else [text, pair]
        sizes, longer = [_CHARACTERS_TO_TRY * (limit + SPARE_TOKENS)] * len(texts), None
        while cut := [index for index, whole in enumerate(texts) if len(whole) > 2 * sizes[index]]:
            kept = list(texts)
            for index in cut:
                kept[index] = texts[index][-sizes[index] :] if from_left else texts[index][: sizes[index]]
            tokens = self.encode(*kept)
            special, *parts = tokens.parts()
            too_short = [
                index
                for index in cut
                if len(parts[index]) <= limit + SPARE_TOKENS
                or (from_left and not _word_ends_between(tokens, kept[index], parts[index][0], parts[index][-limit]))
            ]
            if not too_short and pair is not None and (limit - len(special)) % 2:
                if len(cut) == 2 and longer is None:
                    longer = with_more_tokens(lambda part: len(self.encode(part).ids), texts)
                # Beside a whole text, a cut one is known to be the longer only once it has passed it.
                index, margin = (longer or 0, 0) if len(cut) == 2 else (cut[0], SPARE_TOKENS)
                if len(parts[index]) <= len(parts[1 - index]) + margin:
                    too_short = [index]
            if not too_short:
                tokens.is_partial = True
                return tokens
            for index in too_short:
                sizes[index] *= 4
        return self.encode(text, pair)

    def from_ids(self, ids: list[int]) -> Tokens:
        """Tokens from a client's ids, special ones included. Truncation keeps a special token at either end."""
        size = self.backend.get_vocab_size()
        if (outside := next((token for token in ids if not 0 <= token < size), None)) is not None:
            raise OctavoError(f"the token id {outside} is outside the vocabulary of {size}")
        special, sequences = self.encode("").ids, list[int | None]([0]) * len(ids)
        for place in (0, -1):
            if ids and ids[place] in special:
                sequences[place] = None
        return Tokens(SimpleNamespace(ids=ids, type_ids=[0] * len(ids), sequence_ids=sequences))

    def prompt_length(self, prompt: str) -> int:
        """A prompt's tokens, with a leading special token and no trailing one, as sentence-transformers counts."""
        ids = self.encode(prompt).ids if prompt else []
        added = self.backend.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(added and added.special)

    def join(self, tokens: list[str]) -> str:
        decoder = self.backend.decoder
        return " ".join(tokens) if decoder is None else _decode_in_runs(decoder.decode, tokens)


def _word_ends_between(tokens: Tokens, text: str, first: int, last: int) -> bool:
    """Whether a word ends between two places. One run of letters or digits splits by where it starts, however far."""
    before, word_at = text[: tokens.span(last)[0]], tokens.encoding.token_to_word
    return " " in before.strip() or (word_at(first) != word_at(last) and not before.isdigit())


def _decode_in_runs(decode: Callable[[list[T]], str], tokens: list[T]) -> str:
    """Decodes any number of tokens. A run starts with the last token of the one before, which decides the spacing."""

    def text_of(start: int, end: int) -> str:
        return in_tokenizer(_CANNOT_DECODE, decode, tokens[start:end])

    pieces, start, repeated = [], 0, ""
    while True:
        seams = ((place, text_of(place, place + 1)) for place in range(start + _DECODED_AT_ONCE, len(tokens)))
        # A seam is a token that gives text, and holds no part of a character that others complete.
        end, seam = next((found for found in seams if found[1] and "\ufffd" not in found[1]), (len(tokens), ""))
        pieces.append(text_of(start, end + 1)[len(repeated) :])
        if not seam:
            return "".join(pieces)
        start, repeated = end, seam
