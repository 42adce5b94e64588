"""What the scheduler runs for one prompt, and what it has produced so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.errors import OctavoError
from octavo.generation.options import Options
from octavo.generation.processors import Processor
from octavo.generation.text_stream import TextStream
from octavo.graph.ir import Array
from octavo.runtime import token_scores
from octavo.runtime.kv_cache import KvCache, Sequence

STOP, LENGTH = "stop", "length"


class Choice(NamedTuple):
    """A new token. If they were asked for, the model's own log-probability of it, and its likeliest tokens."""

    token: int
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Request:
    """A prompt with all that decides its answer."""

    prompt: list[int]  # the decoder's first tokens
    source: list[int]  # the encoder's, if there is one
    end: int  # the most tokens, with the prompt
    options: Options
    processors: list[Processor]
    new_text: Callable[[], TextStream] | None
    isa: str

    def choice(self, token: int, logits: Array | None, normalizer: float) -> Choice:
        """A token with its log-probabilities.

        `logits` are the model's, before any processor, or None if none are wanted.
        """
        if logits is None:
            return Choice(token)
        count = self.options.top_logprobs
        likeliest = [one for one, _ in token_scores.top_tokens(logits, count)] if count else []
        own, *others = (logits[[token, *likeliest]] - logits.dtype.type(normalizer)).tolist()
        return Choice(token, own, tuple(zip(likeliest, others, strict=True)))

    def reason_for(self, last: int, length: int) -> str | None:
        """Why a sequence ends with this token, if it does. An end token that the length forced is no real end."""
        if last in self.options.end_tokens and not (length >= self.end and self.options.forced_ends):
            return STOP
        return LENGTH if length >= self.end else None


class Search:
    """The tokens of one request so far.

    The scheduler's thread adds to `choices` and `pieces`, and then sets `is_done`. Any thread may read them.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.sequences = [Sequence(request.prompt)]  # those that are still growing
        self.source = Sequence(request.source) if request.source else None
        self.choices: list[Choice] = []
        self.pieces: list[str] = []  # of the text
        self.finish_reason: str | None = None
        self.error: OctavoError | None = None
        self.is_done = self.is_cancelled = False
        self.reused_tokens: int | None = None  # of the prompt, which the cache had
        self.on_progress: Callable[[], object] | None = None  # called on the scheduler's thread
        self._text = request.new_text and request.new_text()
        self._written = 0  # the choices whose text is in `pieces`

    def guess(self, most: int) -> list[int]:
        """Tokens that may come next, which the same step then checks."""
        return []

    def advance(self, logits: Array, guessed: list[int], cache: KvCache) -> None:
        """Takes a row of logits for each sequence and guess, which it may change. Sets `finish_reason` at the end."""
        raise NotImplementedError

    def release(self, cache: KvCache) -> None:
        """Gives up its pages. Unless it is done, it will get the same tokens when it runs again."""
        for sequence in filter(None, (*self.sequences, self.source)):
            cache.release(sequence)

    def write_text(self) -> None:
        """Brings `pieces` up to date. A stop string ends the search."""
        if (text := self._text) is None:
            return
        self.pieces += filter(None, text_of(text, self.choices[self._written :], self.request))
        self._written = len(self.choices)
        if self.finish_reason and (rest := text.finish()):
            self.pieces.append(rest)
        if text.has_stopped:
            self.finish_reason = STOP
        if self.finish_reason:
            self._text = None

    def result(self) -> dict[str, Any]:
        if self.error:
            raise self.error
        options = self.request.options
        result: dict[str, Any] = {
            "text": "".join(self.pieces) if self.request.new_text else None,
            "token_ids": [choice.token for choice in self.choices],
            "finish_reason": self.finish_reason,
        }
        if options.logprobs:
            result["logprobs"] = [choice.logprob for choice in self.choices]
        if options.top_logprobs:
            result["top_logprobs"] = [list(map(list, choice.likeliest)) for choice in self.choices]
        return result


def text_of(text: TextStream, choices: Iterable[Choice], request: Request) -> list[str]:
    end_tokens = request.options.end_tokens
    return [text.add(one.token) for one in choices if one.token not in end_tokens and not text.has_stopped]
