"""The routes of Hugging Face's text-embeddings-inference, with its defaults."""

from __future__ import annotations

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, StrictInt

from octavo.errors import OctavoError, positive_integer
from octavo.server.batcher import TokenIds
from octavo.server.replies import reply
from octavo.server.service import Served, check_not_empty, service_of
from octavo.tasks.registry import tasks_with
from octavo.tasks.task import Role

router = APIRouter(tags=["text-embeddings-inference"])


class _Truncating(BaseModel):
    model: str | None = None
    truncate: bool | None = True
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = "right"

    def truncation(self) -> dict[str, Any]:
        return {"truncate": self.truncate, "truncation_side": (self.truncation_direction or "right").lower()}


class EmbedRequest(_Truncating):
    inputs: str | list[StrictInt] | list[str | list[StrictInt]]
    normalize: bool | None = True
    dimensions: StrictInt | None = None
    prompt_name: str | None = None


class RerankRequest(_Truncating):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False
    top_n: StrictInt | None = None


class PredictRequest(_Truncating):
    inputs: str | list[str] | list[list[str]]
    raw_scores: bool = False


@router.post("/embed")
async def embed(body: EmbedRequest, http: Request) -> Response:
    """A list of vectors, even for one text."""
    service, inputs = service_of(http), body.inputs
    listed: list[Any] = [inputs] if isinstance(inputs, str) or (inputs and isinstance(inputs[0], int)) else inputs
    items = [item if isinstance(item, str) else TokenIds(item) for item in listed]
    check_not_empty(items)
    answer = await service.predict(
        http,
        service.pick(http, body.model, tasks_with(Role.EMBEDDER)),
        items,
        normalize=body.normalize is not False,
        dimensions=body.dimensions,
        prompt_name=body.prompt_name,
        **body.truncation(),
    )
    return reply(answer.results)


@router.post("/rerank")
async def rerank(body: RerankRequest, http: Request) -> Response:
    """Each text's index and score, best first. A score is the sigmoid of the logit, unless `raw_scores` is set."""
    service, pairs = service_of(http), [(body.query, text) for text in body.texts]
    check_not_empty(pairs)
    kept = None if body.top_n is None else positive_integer("top_n", body.top_n)
    served, activation = (
        service.pick(http, body.model, tasks_with(Role.RERANKER)),
        "none" if body.raw_scores else "sigmoid",
    )
    answer = await service.predict(http, served, pairs, activation=activation, **body.truncation())
    ranking = [
        {"index": index, **result, **({"text": text} if body.return_text else {})}
        for index, (result, text) in enumerate(zip(answer.results, body.texts, strict=True))
    ]
    return reply(sorted(ranking, key=lambda entry: entry["score"], reverse=True)[:kept])


@router.post("/predict")
async def predict(body: PredictRequest, http: Request) -> Response:
    """Every label and its score, best first. `["a", "b"]` is one pair of texts, and `[["a"], ["b"]]` is a batch."""
    service, inputs = service_of(http), body.inputs
    is_batch = not isinstance(inputs, str) and (not inputs or isinstance(inputs[0], list))
    groups: list[Any] = list(inputs) if is_batch else [[inputs] if isinstance(inputs, str) else inputs]
    if any(len(group) > 2 for group in groups):
        raise OctavoError('an input is one text or a pair. Send a batch as [["first"], ["second"], ["third"]].')
    check_not_empty(groups)
    served = service.pick(http, body.model, tasks_with(Role.CLASSIFIER, Role.RERANKER))
    items = [tuple(group) if len(group) == 2 else group[0] for group in groups]
    labels = await class_scores(http, served, items, "none" if body.raw_scores else None, **body.truncation())
    return reply(labels if is_batch else labels[0])


async def class_scores(
    http: Request, served: Served, items: list[Any], activation: str | None, **options: Any
) -> list[list[dict[str, Any]]]:
    """All of each item's labels. A reranker counts as a classifier with one."""
    service, model = service_of(http), served.model
    if served.task.role is not Role.RERANKER:
        return (await service.predict(http, served, items, top_k=None, activation=activation, **options)).results
    answer = await service.predict(http, served, items, activation=activation or "sigmoid", **options)
    return [[{"label": (model.labels or [""])[0], **result}] for result in answer.results]
