"""The tasks that give one result for a whole text: classification and reranking."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.ir import Graph
from octavo.storage.task_settings import ChatFormat, TaskSettings
from octavo.tasks.answers import LABEL_FIELDS, best_labels
from octavo.tasks.columns import ColumnType, Records
from octavo.tasks.scores import Scores
from octavo.tasks.task import Item, Request, Role, TextTask
from octavo.tasks.tokenizer import Tokens

_UNLIKE_TEXTS = ("0", "1 2 3 4")  # what a template puts after both of these is its suffix


class SentenceTask(TextTask):
    """A task that reads one truncated sequence for each item, wrapped in the model's chat template if it has one."""

    def __init__(self, graph: Graph, settings: TaskSettings, scores: Scores) -> None:
        super().__init__(graph, settings, scores)
        if settings.chat:
            from octavo.tasks.chat_template import ChatTemplate  # here, since few models need Jinja

            self._template = ChatTemplate(settings.chat.template, settings.chat.variables)

    def encode(self, text: str, pair: str | None, request: Request) -> Tokens:
        chat = self.settings.chat
        if chat is None:
            pair = None if self.settings.drops_empty_pair and not pair else pair
            return self._enough_tokens(request.prompt + text, pair, request)
        tokens = self._enough_tokens(self._rendered(chat, text, pair, request), None, request)
        if chat.restores_suffix and len(tokens.ids) > (request.max_length or len(tokens.ids)):
            tokens.suffix = self._suffix(chat, request, pair is not None)
        return tokens

    def _rendered(self, chat: ChatFormat, text: str, pair: str | None, request: Request) -> str:
        """A template knows the route as `task`, unless that is saved with it."""
        route = {"task": request.route} if request.route and "task" not in chat.variables else {}
        return self._template.render(chat.messages(request.prompt, text, pair), **route)

    def _enough_tokens(self, text: str, pair: str | None, request: Request) -> Tokens:
        if request.max_length is None:
            return self.tokenizer.encode(text, pair)
        return self.tokenizer.encode_enough(text, pair, request.max_length, request.truncates_left)

    def _suffix(self, chat: ChatFormat, request: Request, has_pair: bool) -> list[int]:
        """The ids that the template ends with, whatever the text. A decoder's answer is read at the last of them."""
        first, second = (
            self.tokenizer.encode(self._rendered(chat, text, text if has_pair else None, request)).ids
            for text in _UNLIKE_TEXTS
        )
        from_the_end = enumerate(zip(reversed(first), reversed(second), strict=False))
        return first[len(first) - next((count for count, ids in from_the_end if ids[0] != ids[1]), 0) :]


class SequenceScorer(SentenceTask):
    """A task that reads a sequence classifier's logits."""

    fields = ("text", "text_pair")
    output_ranks = (2,)
    heads = ("ForSequenceClassification",)
    has_labels = True
    inference_parameters = {"top_k": "top_k", "function_to_apply": "activation"}

    def class_scores(self, items: Sequence[Item], request: Request) -> list[list[float]]:
        logits = np.stack([item.outputs[0][0] for item in items])
        return self.scores(request.options.get("activation") or self.settings.activation, logits).tolist()


class TextClassification(SequenceScorer):
    name = "text-classification"
    options = ("top_k", "activation")
    role = Role.CLASSIFIER
    has_problem_type = True
    decision_field = "label"

    def columns(self, options: Mapping[str, Any]) -> dict[str, ColumnType]:
        return {"labels": Records(LABEL_FIELDS)} if "top_k" in options else dict(LABEL_FIELDS)

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        results: list[Any] = []
        for scores in self.class_scores(items, request):
            best = best_labels(scores, self.settings.labels, request.options.get("top_k", 1))
            results.append(best if "top_k" in request.options else best[0])
        return results


class Rerank(SequenceScorer):
    name = "rerank"
    needs_pair = True
    options = ("activation",)
    result_columns = {"score": float}
    role = Role.RERANKER
    label_count = 1

    @classmethod
    def check_imported(cls, settings: TaskSettings) -> None:
        if len(settings.labels) != cls.label_count:
            raise OctavoError(
                f"a reranker gives one score, but this model has {len(settings.labels)} labels. "
                "Use text-classification."
            )

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        return [{"score": scores[0]} for scores in self.class_scores(items, request)]
