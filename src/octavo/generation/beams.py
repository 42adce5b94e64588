"""Beam search, with the candidates, scores and stopping rules of transformers. Scores are float32, as there."""

from __future__ import annotations

import decimal
import functools
from typing import NamedTuple

import numpy as np

from octavo.generation.search import STOP, Choice, Request, Search, text_of
from octavo.graph.ir import Array
from octavo.runtime import token_scores
from octavo.runtime.kv_cache import KvCache, Sequence


class _Beam(NamedTuple):
    score: np.float32  # the sum of its log-probabilities, or once it has finished, that over its length's penalty
    choices: tuple[Choice, ...] = ()
    finish_reason: str | None = None


@functools.lru_cache(4096)
def _penalty(length: int, exponent: float) -> np.float32:
    """A length to the power of the penalty.

    It is computed in decimal, since the last bit of the C library's pow depends on the system.
    """
    return np.float32(decimal.Context(prec=20).power(length, decimal.Decimal(exponent)))


class BeamSearch(Search):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._width = request.options.num_beams
        self._candidates = max(2, 1 + len(request.options.end_tokens)) * self._width
        self._live, self._finished = [_Beam(np.float32(0))], list[_Beam]()

    def release(self, cache: KvCache) -> None:
        super().release(cache)
        # Its beams would no longer share their pages, so it starts again.
        self.sequences, self._live, self._finished = [Sequence(self.request.prompt)], [_Beam(np.float32(0))], []

    def advance(self, logits: Array, guessed: list[int], cache: KvCache) -> None:
        request, options = self.request, self.request.options
        kept = logits.copy() if options.logprobs or options.top_logprobs else None
        normalizers = [token_scores.log_sum_exp(request.isa, row) for row in logits]
        ranked = sorted(
            (-float(self._live[parent].score + np.float32(score)), parent, token)
            for parent, normalizer in enumerate(normalizers)
            for token, score in self._best_tokens(logits[parent], normalizer, self.sequences[parent])
        )
        length = len(self._live[0].choices) + 1
        live, grown = list[_Beam](), list[tuple[int, int]]()
        for rank, (loss, parent, token) in enumerate(ranked[: self._candidates]):
            choice = request.choice(token, None if kept is None else kept[parent], normalizers[parent])
            choices = (*self._live[parent].choices, choice)
            reason = STOP if self._has_stop_string(choices) else request.reason_for(token, len(request.prompt) + length)
            if reason is None:
                live.append(_Beam(np.float32(-loss), choices))
                grown.append((parent, token))
                if len(live) == self._width:
                    break
            elif rank < self._width:
                self._finished.append(
                    _Beam(np.float32(-loss) / _penalty(length, options.length_penalty), choices, reason)
                )
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[: self._width]
        self._live = live
        if live and self._may_improve(length):
            self._grow(grown, cache)
        elif not self._finished:
            raise token_scores.ScoresError("every token is ruled out")
        else:
            self.choices, self.finish_reason = list(self._finished[0].choices), self._finished[0].finish_reason

    def _best_tokens(self, scores: Array, normalizer: float, sequence: Sequence) -> list[tuple[int, float]]:
        scores -= np.float32(normalizer)
        for process in self.request.processors:
            process(scores, sequence.tokens)
        if self.request.options.renormalize_logits and scores.max() != -np.inf:
            scores -= np.float32(token_scores.log_sum_exp(self.request.isa, scores))
        return token_scores.top_tokens(scores, self._candidates)

    def _has_stop_string(self, choices: tuple[Choice, ...]) -> bool:
        if not (self.request.options.stop and self.request.new_text):
            return False
        text_of(text := self.request.new_text(), choices, self.request)
        return text.has_stopped

    def _may_improve(self, length: int) -> bool:
        options = self.request.options
        if len(self._finished) < self._width:
            return True
        if options.early_stopping == "never" and options.length_penalty > 0:
            length = self.request.end - len(self.request.prompt)
        best = self._live[0].score / _penalty(length, options.length_penalty)
        return options.early_stopping is not True and bool(best > self._finished[-1].score)

    def _grow(self, grown: list[tuple[int, int]], cache: KvCache) -> None:
        """A beam's first child takes its sequence over, and the others fork it."""
        parents, unclaimed = self.sequences, dict(enumerate(self.sequences))
        self.sequences = [
            unclaimed.pop(parent) if parent in unclaimed else cache.fork(parents[parent]) for parent, _ in grown
        ]
        for sequence, (_, token) in zip(self.sequences, grown, strict=True):
            sequence.tokens.append(token)
        for sequence in unclaimed.values():
            cache.release(sequence)
