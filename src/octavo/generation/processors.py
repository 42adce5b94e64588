"""transformers' logits processors, in its order, and OpenAI's biases and penalties.

Each is exact arithmetic on single scores, so NumPy gives the same bits on every CPU.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence

import numpy as np

from octavo.generation.options import Options
from octavo.graph.ir import Array

Processor = Callable[[Array, "array[int]"], None]  # changes the next token's scores, given all the tokens so far

_NEVER = -np.inf


def processors_for(options: Options, first: int, end: int, source: Sequence[int], vocabulary: int) -> list[Processor]:
    """The processors of logits that these options call for. New tokens have the places from `first` to `end`."""

    def known(tokens: Sequence[int]) -> list[int]:
        return [token for token in tokens if token < vocabulary]

    end_tokens, forced_start = known(options.end_tokens), options.forced_bos_token_id
    shortest = options.min_length if options.min_new_tokens is None else first + options.min_new_tokens
    words = [word for word in options.bad_words_ids if len(word) > 1 or word[0] not in end_tokens]
    biased, biases = list(options.logit_bias), np.array(list(options.logit_bias.values()), np.float32)
    suppressed, suppressed_first = known(options.suppress_tokens), known(options.begin_suppress_tokens)
    beginning = first + (first == 1 and forced_start is not None)
    source_ids = np.array(source, np.int64)

    def bias(scores: Array, tokens: array[int]) -> None:
        scores[biased] += biases

    def penalize_repeats(scores: Array, tokens: array[int]) -> None:
        seen, penalty = np.array(tokens), np.float32(options.repetition_penalty)
        seen = seen[seen < vocabulary]
        before = scores[seen]
        scores[seen] = np.where(before < 0, before * penalty, before / penalty)

    def penalize_counts(scores: Array, tokens: array[int]) -> None:
        seen, counts = np.unique(np.array(tokens)[first:], return_counts=True)
        scores[seen] -= (counts * options.frequency_penalty + options.presence_penalty).astype(np.float32)

    def ban_own_ngrams(scores: Array, tokens: array[int]) -> None:
        scores[_continuations(np.array(tokens), tokens, options.no_repeat_ngram_size, vocabulary)] = _NEVER

    def ban_source_ngrams(scores: Array, tokens: array[int]) -> None:
        scores[_continuations(source_ids, tokens, options.encoder_no_repeat_ngram_size, vocabulary)] = _NEVER

    def ban_words(scores: Array, tokens: array[int]) -> None:
        for *start, last in words:
            if len(start) <= len(tokens) and tokens[len(tokens) - len(start) :].tolist() == start:
                scores[last] = _NEVER

    def delay_end(scores: Array, tokens: array[int]) -> None:
        if len(tokens) < shortest:
            scores[end_tokens] = _NEVER

    def force(scores: Array, tokens: array[int]) -> None:
        forced = list(options.forced_ends) if len(tokens) == end - 1 else []
        if forced := forced or ([forced_start] if len(tokens) == 1 and forced_start is not None else []):
            scores.fill(_NEVER)
            scores[forced] = 0

    def suppress(scores: Array, tokens: array[int]) -> None:
        scores[suppressed + suppressed_first * (len(tokens) == beginning)] = _NEVER

    needed: dict[Processor, object] = {
        bias: biased,
        penalize_repeats: options.repetition_penalty != 1,
        penalize_counts: options.frequency_penalty or options.presence_penalty,
        ban_own_ngrams: options.no_repeat_ngram_size,
        ban_source_ngrams: options.encoder_no_repeat_ngram_size,
        ban_words: words,
        delay_end: shortest > first and end_tokens,
        force: options.forced_ends or forced_start is not None,
        suppress: suppressed or suppressed_first,
    }
    return [processor for processor, is_needed in needed.items() if is_needed]


def _continuations(text: Array, tokens: array[int], size: int, vocabulary: int) -> Array:
    """The tokens that would make the end of `tokens` one of the n-grams of `text`."""
    count = len(text) - size + 1
    if count < 1 or len(tokens) < size - 1:
        return text[:0]
    matches = text[size - 1 :] < vocabulary
    for place, token in enumerate(tokens[len(tokens) - size + 1 :]):
        matches &= text[place : place + count] == token
    return text[size - 1 :][matches]
