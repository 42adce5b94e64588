"""Greedy and sampled decoding: one sequence, a token at a time."""

from __future__ import annotations

import math
import secrets
import struct
import zlib
from typing import TYPE_CHECKING

from octavo.generation.lookup import Lookup
from octavo.generation.search import STOP, Choice, Request, Search
from octavo.graph.ir import Array
from octavo.runtime import token_scores
from octavo.runtime.kv_cache import KvCache

if TYPE_CHECKING:
    from octavo.generation.grammar import Grammar


class Sampler(Search):
    """A draw depends on the seed, the prompt and its place alone. So a guess is right only if it is the token drawn."""

    def __init__(self, request: Request, grammar: Grammar | None) -> None:
        super().__init__(request)
        options, given = request.options, [*request.source, *request.prompt]
        self._grammar = grammar
        self._lookup = Lookup(given) if options.speculate else None
        self._scores_tokens = options.logprobs or options.top_logprobs > 0
        self._end_tokens, self._sampling = options.end_tokens, None
        if options.samples:
            # With the prompt, or one seed would draw every item of a job from the same end of its distribution.
            seed = secrets.randbits(64) if options.seed is None else options.seed
            seed = (seed ^ zlib.crc32(struct.pack(f"<{len(given)}q", *given)) << 32) % 2**64
            self._sampling = token_scores.Sampling(
                options.temperature, options.top_k, options.top_p, options.min_p, seed
            )

    def guess(self, most: int) -> list[int]:
        if self._lookup is None:
            return []
        return self._lookup.guess(min(most, self.request.end - len(self.sequences[0].tokens) - 1))

    def advance(self, logits: Array, guessed: list[int], cache: KvCache) -> None:
        request, sequence = self.request, self.sequences[0]
        for place in range(len(guessed) + 1):
            token = self._choose(logits[place])
            sequence.tokens.append(token)
            if token in self._end_tokens or len(sequence.tokens) >= request.end:
                self.finish_reason = request.reason_for(token, len(sequence.tokens))
            if self._grammar and not self.finish_reason:
                self._grammar.take(token)
                if not self._end_tokens and self._grammar.is_complete:
                    self.finish_reason = STOP
            if request.options.stop:
                self.write_text()
            if self._lookup:
                self._lookup.add(token)
            if self.finish_reason or place == len(guessed) or token != guessed[place]:
                return
            sequence.stored += 1

    def _choose(self, scores: Array) -> int:
        request, logits, normalizer = self.request, scores, 0.0
        if self._grammar or (self._scores_tokens and request.processors):
            logits = scores.copy()
        if self._scores_tokens:
            normalizer = token_scores.log_sum_exp(request.isa, logits)
        for process in request.processors:
            process(scores, self.sequences[0].tokens)
        if self._grammar:
            self._grammar.mask(scores, logits)
        if self._sampling:
            token = token_scores.draw_token(request.isa, scores, self._sampling, len(self.choices))
        elif not math.isfinite(best := scores.item(token := int(scores.argmax()))):
            raise token_scores.ScoresError("every token is ruled out" if best < 0 else "a score is not finite")
        self.choices.append(request.choice(token, logits, normalizer) if self._scores_tokens else Choice(token))
        return token
