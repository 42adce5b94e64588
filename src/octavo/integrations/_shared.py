"""What the adapters have in common."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from octavo.errors import OctavoError
from octavo.loading import load
from octavo.model import Model, entry_of
from octavo.storage.task_settings import DOCUMENT_PROMPTS

Source = Model | str | os.PathLike[str]


def opened(source: Source, task: str, threads: int | None) -> Model:
    model = source if isinstance(source, Model) else load(source, threads)
    if model.task != task:
        raise OctavoError(f"this adapter needs a model whose task is {task}, not {model.task}")
    return model


class Embedder:
    """Embeds queries and documents. Its prompts default to the model's, by sentence-transformers' names for them."""

    def __init__(
        self, source: Source, query_prompt: str | None, document_prompt: str | None, threads: int | None, **options: Any
    ) -> None:
        self.model = opened(source, "embedding", threads)
        self._for_queries = self._prompt(query_prompt, ["query"], options)
        self._for_documents = self._prompt(document_prompt, DOCUMENT_PROMPTS, options)

    def _prompt(self, given: str | None, names: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
        if options.keys() & {"prompt", "prompt_name"}:
            raise OctavoError("give query_prompt and document_prompt, in place of prompt or prompt_name")
        saved = [self.model.prompts[name] for name in names if name in self.model.prompts]
        # Many models list an empty "document" beside the prompt that they really use.
        chosen = options | {"prompt": next(filter(None, saved), "" if saved else None) if given is None else given}
        if chosen["prompt"] is None:  # the route would bring its own
            chosen["prompt"] = self.model.prompts.get(entry_of(self.model).text_task.settings.default_prompt or "", "")
        if names[0] in self.model.routes:
            chosen.setdefault("route", names[0])
        self.model.predict([], **chosen)  # checks the options
        return chosen

    def query(self, text: str) -> list[float]:
        return self.model.predict([text], **self._for_queries)[0].tolist()

    def documents(self, texts: Sequence[str]) -> list[list[float]]:
        return [vector.tolist() for vector in self.model.predict(texts, **self._for_documents)]


class Reranker:
    def __init__(self, source: Source, threads: int | None, **options: Any) -> None:
        self.model, self._options = opened(source, "rerank", threads), options
        self.model.predict([], **options)  # checks the options

    def best(self, query: str, texts: Sequence[str], count: int | None) -> list[tuple[int, float]]:
        return [(entry["index"], entry["score"]) for entry in self.model.rank(query, texts, count, **self._options)]
