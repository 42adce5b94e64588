"""Extractive question answering, over contexts of any length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from octavo.errors import positive_integer
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Graph, Origin
from octavo.tasks.task import Item, Request, TextTask
from octavo.tasks.tokenizer import Tokens, Window, room_for_text

# What SQuAD models are trained and scored with.
_WINDOW, _OVERLAP, _LONGEST_ANSWER = 384, 128, 30


@dataclass
class _Span:
    """A window's best answer. `first` and `last` index `inside`, the window's tokens that are the context's."""

    logit: float
    first: int
    last: int
    inside: list[int]
    window: Window
    logits: Sequence[Array]  # of each token as a start, and as an end


class QuestionAnswering(TextTask):
    name = "question-answering"
    fields = ("question", "context")
    options = ("max_answer_tokens",)
    result_columns = {"answer": str, "start": int, "end": int, "score": float}
    output_ranks = (2, 2)
    heads = ("ForQuestionAnswering",)
    needs_pair = per_token = gives_logits = True
    argmax_is_answer = False
    summary_options = {}
    decision_field = "answer"
    inference_parameters = {"max_answer_len": "max_answer_tokens", "max_seq_len": "max_length"}
    implied_parameters = {"top_k": 1}

    @classmethod
    def adapted(cls, graph: Graph) -> Graph:
        """Splits logits that come as one [batch, tokens, 2] tensor."""
        logits = next(iter(graph.outputs.values()))
        if graph.types[logits].shape[2:] != (2,):
            return graph
        builder = Builder.extending(graph)
        builder.stand_for("logits", Origin())
        parts = [builder.reshape(builder.slice(logits, 2, place, 1), builder.shape(logits)[:2]) for place in (0, 1)]
        return builder.successor_to(graph, outputs=dict(zip(("start_logits", "end_logits"), parts, strict=True)))

    @classmethod
    def summary(cls, result: Any) -> str:
        return result["answer"]

    def request(self, options: Mapping[str, Any]) -> Request:
        request = super().request(options)
        longest = options.get("max_answer_tokens")
        limits = {
            "window": request.max_length if options.get("max_length") else min(request.max_length or _WINDOW, _WINDOW),
            "longest": _LONGEST_ANSWER if longest is None else positive_integer("max_answer_tokens", longest),
        }
        return replace(request, options=limits)

    def windows(self, tokens: Tokens, request: Request) -> Sequence[Window]:
        if len(tokens.ids) <= request.options["window"]:
            return [tokens.whole()]
        special, question, context = tokens.parts()
        room = room_for_text(request.options["window"], special)
        question = question[: max(room // 2, room - len(context))]
        return tokens.sliding([*special, *question], context, max(1, room - len(question)), _OVERLAP)

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        return [self._answer(item, request.options["longest"]) for item in items]

    def _answer(self, item: Item, longest: int) -> dict[str, Any]:
        """The span of any window with the highest sum of logits. Its score is its probability in that window."""
        best = max(_best_spans(item, longest), key=lambda span: span.logit, default=None)
        if best is None:
            return {"answer": "", "start": 0, "end": 0, "score": 0.0}
        # The first token competes too: it is where models point when a window has no answer.
        chances = self.scores("softmax", np.stack(best.logits)[:, [*best.inside, 0]])
        first, last = (best.window.places[best.inside[index]] for index in (best.first, best.last))
        context, start, end = item.pair or "", item.tokens.span(first)[0], item.tokens.span(last)[1]
        start = end - len(context[start:end].lstrip())  # some tokenizers count the space before a word
        return {
            "answer": context[start:end],
            "start": start,
            "end": end,
            "score": float(chances[0, best.first]) * float(chances[1, best.last]),
        }


def _best_spans(item: Item, longest: int) -> Iterator[_Span]:
    _, _, context = item.tokens.parts()
    for window, (starts, ends) in zip(item.windows, item.outputs, strict=True):
        if inside := [index for index, place in enumerate(window.places) if place in context]:
            width = min(longest, len(inside))
            later_ends = np.concatenate([ends[inside], np.full(width - 1, -np.inf, np.float32)])
            sums = starts[inside][:, None] + np.lib.stride_tricks.sliding_window_view(later_ends, width)
            first, extra = divmod(int(sums.argmax()), width)
            yield _Span(sums[first, extra], first, min(first + extra, len(inside) - 1), inside, window, (starts, ends))
