"""The tasks that give one result for a whole text: classification, reranking and embedding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from octavo.tasks.answers import Embedder, best_labels
from octavo.tasks.task import Item, Request, TextTask
from octavo.tasks.tokenizer import Tokens


class SentenceTask(TextTask):
    def encode(self, text: str, pair: str | None, request: Request) -> Tokens:
        if request.max_length is None or not request.truncate:
            return super().encode(text, pair, request)
        return self.tokenizer.encode_enough(request.prompt + text, pair, request.max_length, request.truncates_left)


class TextClassification(SentenceTask):
    fields = ("text", "text_pair")
    options: ClassVar[tuple[str, ...]] = ("top_k", "activation")

    def class_scores(self, items: Sequence[Item], request: Request) -> list[list[float]]:
        logits = np.stack([item.outputs[0][0] for item in items])
        return self.scores(request.own.get("activation") or self.settings.activation, logits).tolist()

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        results: list[Any] = []
        for scores in self.class_scores(items, request):
            best = best_labels(scores, self.settings.labels, request.own.get("top_k", 1))
            results.append(best if "top_k" in request.own else best[0])
        return results


class Rerank(TextClassification):
    needs_pair = True
    options = ("activation",)

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        return [{"score": scores[0]} for scores in self.class_scores(items, request)]


class Embedding(Embedder, SentenceTask):
    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        return self.vectors([item.outputs[0] for item in items], request.own)
