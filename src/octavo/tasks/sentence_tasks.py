"""The tasks that give one result for a whole text: classification, reranking and embedding."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from octavo.errors import OctavoError, positive_integer
from octavo.graph import sizes
from octavo.graph.ir import Array
from octavo.tasks.task import Item, Request, Task
from octavo.tasks.tokenizer import Tokens
from octavo.text_settings import EMBEDDING, UNNORMALIZED


class SentenceTask(Task):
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
            order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
            best = [
                {"label": self.settings.labels[index], "score": scores[index]}
                for index in order[: request.own.get("top_k", 1)]
            ]
            results.append(best if "top_k" in request.own else best[0])
        return results


class Rerank(TextClassification):
    needs_pair = True
    options = ("activation",)

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        return [{"score": scores[0]} for scores in self.class_scores(items, request)]


class Embedding(SentenceTask):
    options = ("dimensions", "normalize")

    def outputs(self) -> dict[str, str]:
        names = (EMBEDDING, UNNORMALIZED) if self.settings.normalized else (EMBEDDING,)
        return {name: self.graph.extra_outputs[name] for name in names}

    @property
    def dimension(self) -> int:
        return sizes.evaluate(self.graph.types[self.graph.extra_outputs[EMBEDDING]].shape[-1], {})

    def request(self, options: Mapping[str, Any]) -> Request:
        if (
            options.get("dimensions") is not None
            and positive_integer("dimensions", options["dimensions"]) > self.dimension
        ):
            raise OctavoError(f"dimensions is {options['dimensions']}, but the model's vectors have {self.dimension}")
        if options.get("normalize") not in (None, True, False):
            raise OctavoError(f"normalize must be true or false, not {options['normalize']!r:.40}")
        return super().request(options)

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        kept = request.own.get("dimensions") or self.dimension
        normalize = self.settings.normalized if request.own.get("normalize") is None else request.own["normalize"]
        vectors = [item.outputs[0][0 if normalize else -1][:kept].copy() for item in items]
        is_done = not normalize or (self.settings.normalized and kept == self.dimension)
        return vectors if is_done else list(map(_unit_length, vectors))


def _unit_length(vector: Array) -> Array:
    # An exact sum, since the order of NumPy's depends on the CPU.
    return vector / np.float32(max(math.sqrt(math.fsum(np.square(vector, dtype=np.float64).tolist())), 1e-12))
