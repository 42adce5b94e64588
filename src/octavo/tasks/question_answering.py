"""Extractive question answering, over contexts of any length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.errors import positive_integer
from octavo.tasks.task import Item, Request, TextTask
from octavo.tasks.tokenizer import Tokens, Window, room_for_text

# What SQuAD models are trained and scored with.
_WINDOW, _OVERLAP, _LONGEST_ANSWER = 384, 128, 30


class QuestionAnswering(TextTask):
    fields = ("question", "context")
    needs_pair = True
    per_token = True
    options = ("max_answer_tokens",)

    def outputs(self) -> dict[str, str]:
        return dict(list(self.graph.outputs.items())[:2])

    def request(self, options: Mapping[str, Any]) -> Request:
        request = super().request(options)
        longest = options.get("max_answer_tokens")
        own = {
            "window": request.max_length if options.get("max_length") else min(request.max_length or _WINDOW, _WINDOW),
            "longest": _LONGEST_ANSWER if longest is None else positive_integer("max_answer_tokens", longest),
        }
        return replace(request, own=own)

    def windows(self, tokens: Tokens, request: Request) -> list[Window]:
        if len(tokens.ids) <= request.own["window"]:
            return [tokens.whole()]
        special, question, context = tokens.parts()
        room = room_for_text(request.own["window"], special)
        question = question[: max(room // 2, room - len(context))]
        return tokens.sliding([*special, *question], context, max(1, room - len(question)), _OVERLAP)

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        return [self._answer(item, request.own["longest"]) for item in items]

    def _answer(self, item: Item, longest: int) -> dict[str, Any]:
        """The span of any window with the highest sum of logits. Its score is its probability in that window."""
        context, sequences = item.pair or "", item.tokens.encoding.sequence_ids
        spans = []
        for window, (starts, ends) in zip(item.windows, item.outputs, strict=True):
            inside = [index for index, place in enumerate(window.places) if sequences[place] == 1]
            if not inside:
                return {"answer": "", "start": 0, "end": 0, "score": 0.0}
            width = min(longest, len(inside))
            later_ends = np.concatenate([ends[inside], np.full(width - 1, -np.inf, np.float32)])
            sums = starts[inside][:, None] + np.lib.stride_tricks.sliding_window_view(later_ends, width)
            first, extra = divmod(int(sums.argmax()), width)
            spans.append(
                (
                    sums[first, extra],
                    first,
                    min(first + extra, len(inside) - 1),
                    inside,
                    window,
                    np.stack([starts, ends]),
                )
            )
        _, first, last, inside, window, logits = max(spans, key=lambda span: span[0])

        # The first token competes too: it is where models point when a window has no answer.
        chances = self.scores("softmax", logits[:, [*inside, 0]])
        offsets = item.tokens.encoding.offsets
        start, end = offsets[window.places[inside[first]]][0], offsets[window.places[inside[last]]][1]
        start = end - len(context[start:end].lstrip())  # some tokenizers count the space before a word
        return {
            "answer": context[start:end],
            "start": start,
            "end": end,
            "score": float(chances[0, first]) * float(chances[1, last]),
        }
