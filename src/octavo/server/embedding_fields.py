"""The fields that every route for an embedder takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from starlette.requests import Request

from octavo.errors import OctavoError, unknown
from octavo.server.bodies import TruncatingBody
from octavo.server.service import Served, check_not_empty, service_of
from octavo.storage.task_settings import DOCUMENT_PROMPTS
from octavo.tasks.image_tasks import ImageEmbedding
from octavo.tasks.registry import tasks_with
from octavo.tasks.task import Role

# The values of `input_type` in Cohere's, Voyage's and NVIDIA's APIs, and sentence-transformers' prompts for each.
_PROMPT_NAMES = {
    **dict.fromkeys(("query", "search_query"), ("query",)),
    **dict.fromkeys(("document", "search_document", "passage"), DOCUMENT_PROMPTS),
}


class EmbeddingBody(TruncatingBody, kw_only=True):
    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: str | None = None

    def options(self, served: Served) -> dict[str, Any]:
        """The options of `predict`."""
        options: dict[str, Any] = {} if self.dimensions is None else {"dimensions": self.dimensions}
        if served.task.takes_images:
            if self.prompt_name is not None:
                raise OctavoError(f"{served.name} takes images, and has no prompts")
            return options
        prompts, options = served.model.prompts, options | self.truncation_options()
        if self.input_type is None:
            return {**options, "prompt_name": self.prompt_name}
        if self.prompt_name is not None:
            raise OctavoError("give either input_type or prompt_name")
        if self.input_type not in _PROMPT_NAMES and self.input_type not in prompts:
            raise unknown("input_type", self.input_type[:80], {**_PROMPT_NAMES, **prompts})
        # Many models list an empty "document" beside the prompt that they really use.
        names = (self.input_type, *_PROMPT_NAMES.get(self.input_type, ()))
        route = next((name for name in names if name in served.model.routes), None)
        return {**options, "prompt": next(filter(None, map(prompts.get, names)), ""), "route": route}


def check_items(items: Sequence[Any]) -> None:
    """An item is a text, or as in Jina's API, an object with a `text` or an `image`. None may be empty."""
    if any(isinstance(item, dict) and list(item) not in (["text"], ["image"]) for item in items):
        raise OctavoError("an object in the input must have just a text or just an image")
    check_not_empty([list(item.values()) if isinstance(item, dict) else item for item in items])


def dense_embedder(http: Request, name: str | None, items: Sequence[Any]) -> Served:
    """The model for these items, which it checks."""
    check_items(items)
    images = [isinstance(item, bytes) or (isinstance(item, dict) and "image" in item) for item in items]
    tasks = [*tasks_with(Role.EMBEDDER), *([ImageEmbedding.name] if items and all(images) else ())]
    return service_of(http).pick(http, name, tasks, for_images=any(images))
