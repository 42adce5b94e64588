"""Scores text with a causal language model, in one forward pass for each window."""

from __future__ import annotations

import bisect
import decimal
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.ir import Array, Graph, Limits
from octavo.runtime import Engine
from octavo.tasks.task import Item, ItemWindow, Request, TextTask
from octavo.tasks.tokenizer import Tokens, Window

_LOGITS_AT_ONCE = 1 << 22


def perplexity(log_probability: float, tokens: int) -> float | None:
    """The perplexity, computed in decimal, since the last bit of the C library's exp depends on the system."""
    return float(decimal.Context(prec=20, traps=[]).exp(decimal.Decimal(-log_probability / tokens))) if tokens else None


class LanguageModeling(TextTask):
    """Scores each token given those before it. The first token and the prompt are only context.

    The plan stops before the head, which then takes a few tokens at a time, since their logits span the vocabulary.
    """

    name = "language-modeling"
    result_columns = {"log_probability": float, "tokens": int, "perplexity": float}
    output_ranks = (3,)
    heads = ("ForCausalLM", "LMHeadModel")
    per_token = is_causal = True

    @classmethod
    def fits_outputs(cls, graph: Graph) -> bool:
        if not super().fits_outputs(graph):
            return False
        _, tokens, vocabulary = graph.types[next(iter(graph.outputs.values()))].shape
        return str(tokens) in graph.limits and isinstance(vocabulary, int)

    @functools.cached_property
    def _logits(self) -> str:
        return next(iter(self.graph.outputs.values()))

    @functools.cached_property
    def _features(self) -> str:
        """The input of the last linear layer, if only functions of one token follow. Otherwise the logits."""
        value = self._logits
        while (node := self.graph.producers.get(value)) and node.op in ("linear", "elementwise"):
            computed = {name for name in node.operands if name not in self.graph.stored}
            if len(computed) != 1 or any(cast.mixes_vectors for cast in node.casts.values()):
                break
            (value,) = computed
            if node.op == "linear":
                return value
        return self._logits

    @property
    def _lengths(self) -> Limits:
        return self.graph.limits[str(self.graph.types[self._logits].shape[1])]

    def outputs(self) -> dict[str, str]:
        return {"features": self._features}

    def windows(self, tokens: Tokens, request: Request) -> Sequence[Window]:
        """Windows that overlap by half. Each starts with the special tokens that the text does."""
        if request.max_length is None or len(tokens.ids) <= request.max_length:
            return [tokens.whole()]
        _, text, _ = tokens.parts()
        leading = text[0] if text else len(tokens.ids)
        room = request.max_length - leading
        if room < 2:
            raise OctavoError(f"max_length is {request.max_length}, which leaves no room for a token and its context")
        return tokens.sliding(range(leading), range(leading, len(tokens.ids)), room, room // 2)

    def _first_scored(self, item: Item, place: int) -> int:
        """The index of a window's first token that is not the text's first, the prompt's, or an earlier window's."""
        first = item.windows[place - 1].places[-1] + 1 if place else 1
        if item.request.prompt:
            first = max(first, item.tokens.first_past(len(item.request.prompt)))
        return bisect.bisect_left(item.windows[place].places, first)

    def by_window(
        self, arrays: Sequence[Array], batch: Sequence[ItemWindow], engine: Engine, threads: int
    ) -> list[Sequence[Array]]:
        """The log-probabilities of the tokens that each window scores."""
        wanted = [item.windows[place].ids[self._first_scored(item, place) :] for item, place in batch]
        ends = [len(item.windows[place].ids) - 1 for item, place in batch]
        rows = np.concatenate(
            [features[end - len(ids) : end] for features, ids, end in zip(arrays[0], wanted, ends, strict=True)]
        )
        ids = np.fromiter(itertools.chain(*wanted), np.int64)
        found = np.empty(len(ids), np.float32)
        step = max(1, _LOGITS_AT_ONCE // sizes.evaluate(self.graph.types[self._logits].shape[-1], {}))
        step = self._lengths.nearest(step)
        for first in range(0, len(ids), step):
            block = slice(first, first + step)
            logits = self._head(rows[block], engine, threads)
            found[block] = self.scores.log_probabilities(logits, ids[block], threads)
        return [[scores] for scores in np.split(found, np.cumsum(list(map(len, wanted)))[:-1])]

    def _head(self, rows: Array, engine: Engine, threads: int) -> Array:
        if self._features == self._logits:
            return rows
        # As one sequence, within the lengths that the model takes.
        padded = np.pad(rows, ((0, max(0, self._lengths.least - len(rows))), (0, 0)))
        plan = engine.plan({"logits": self._logits}, [self._features])
        return plan.run({self._features: padded[None]}, threads)["logits"][0, : len(rows)]

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        results = []
        for item in items:
            count = sum(len(scores) for (scores,) in item.outputs)
            total = math.fsum(score for (scores,) in item.outputs for score in scores.tolist())
            results.append({"log_probability": total, "tokens": count, "perplexity": perplexity(total, count)})
        return results
