"""The fields that every route for an embedder takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from octavo.errors import OctavoError, unknown
from octavo.server.bodies import TruncatingBody

_FOR_DOCUMENTS = ("document", "passage", "corpus")
# The values of `input_type` in Cohere's, Voyage's and NVIDIA's APIs, and sentence-transformers' prompts for each.
_PROMPT_NAMES = {
    **dict.fromkeys(("query", "search_query"), ("query",)),
    **dict.fromkeys(("document", "search_document", "passage"), _FOR_DOCUMENTS),
}


class EmbeddingBody(TruncatingBody, kw_only=True):
    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: str | None = None

    def options(self, prompts: Mapping[str, str]) -> dict[str, Any]:
        """The options of `predict`, for a model with these prompts."""
        options = {"dimensions": self.dimensions, **self.truncation()}
        if self.input_type is None:
            return {**options, "prompt_name": self.prompt_name}
        if self.prompt_name is not None:
            raise OctavoError("give either input_type or prompt_name")
        if self.input_type not in _PROMPT_NAMES and self.input_type not in prompts:
            raise unknown("input_type", self.input_type[:80], {**_PROMPT_NAMES, **prompts})
        # Many models list an empty "document" beside the prompt that they really use.
        names = (self.input_type, *_PROMPT_NAMES.get(self.input_type, ()))
        return {**options, "prompt": next(filter(None, map(prompts.get, names)), "")}
