"""Holds a sequence to a JSON schema, through llguidance."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import llguidance
import numpy as np

from octavo.errors import OctavoError, blaming, first_line
from octavo.graph.ir import Array
from octavo.tasks.tokenizer import TextTokenizer

# One spelling only. Given a choice of white space, a small model may never write anything else.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


Vocabulary = llguidance.LLTokenizer


def read_vocabulary(tokenizer: TextTokenizer, size: int, end_token: int | None) -> Vocabulary:
    """The bytes of all the tokens. That takes a moment, so a model keeps it."""
    size = max(size, tokenizer.backend.get_vocab_size())
    with blaming("a schema needs a tokenizer that has bytes, and llguidance cannot read this one", ValueError):
        return Vocabulary(tokenizer.backend.to_str(), n_vocab=size, eos_token=end_token)


class Grammar:
    """One sequence's place in its schema."""

    def __init__(self, vocabulary: Vocabulary, schema: Mapping[str, Any], end_tokens: tuple[int, ...]) -> None:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_SPACING)
        except (ValueError, TypeError) as error:
            raise OctavoError(f"the JSON schema cannot be followed: {first_line(error)}") from None
        self._matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        self._end_tokens = list(end_tokens)
        self._check()

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def mask(self, scores: Array, unprocessed: Array) -> None:
        """Rules out each token that the schema does not allow next. If the processors left no other, they give way."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(scores), bitorder="little").view(np.bool_)
        allowed[self._end_tokens] = self._matcher.is_accepting()
        np.putmask(scores, ~allowed, -np.inf)
        if scores.max() == -np.inf:
            np.putmask(scores, allowed, unprocessed)

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OctavoError(f"the JSON schema cannot be followed: {self._matcher.get_error().splitlines()[0][:300]}")
