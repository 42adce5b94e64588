"""The routes of Hugging Face's text-embeddings-inference, with its defaults."""

from __future__ import annotations

import math
from typing import Any

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response

from octavo.errors import OctavoError, positive_integer
from octavo.server.answer import Answer
from octavo.server.batcher import TokenIds
from octavo.server.bodies import TruncatingBody, as_type, described, misshapen, read_body
from octavo.server.embedding_fields import EmbeddingBody, check_items, dense_embedder
from octavo.server.service import Served, Service, check_not_empty, service_of
from octavo.tasks.registry import tasks_with
from octavo.tasks.task import Role

router = APIRouter(tags=["text-embeddings-inference"])


class InputsRequest(EmbeddingBody, kw_only=True):
    inputs: str | list[str | int | list[int] | dict[str, str]]

    default_side = "right"

    def items(self, service: Service) -> list[Any]:
        inputs = self.inputs
        if isinstance(inputs, str | bytes):
            inputs = [inputs]
        elif inputs and isinstance(inputs[0], int):
            inputs = [as_type("inputs", inputs, list[int])]
        service.check_count(inputs)
        if any(isinstance(item, int) for item in inputs):
            raise misshapen("inputs")
        return [TokenIds(item) if isinstance(item, list) else item for item in inputs]


class EmbedRequest(InputsRequest, kw_only=True):
    normalize: bool | None = True


class SparseRequest(InputsRequest, kw_only=True):
    max_active_dims: int | None = None


class Sentences(msgspec.Struct, forbid_unknown_fields=True):
    source_sentence: str
    sentences: list[str]


class SimilarityRequest(EmbeddingBody, kw_only=True):
    inputs: Sentences


class RerankRequest(TruncatingBody, kw_only=True):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False
    top_n: int | None = None

    default_side = "right"


class PredictRequest(TruncatingBody, kw_only=True):
    inputs: str | list[str | list[str]]
    raw_scores: bool = False

    default_side = "right"


@router.post("/embed", openapi_extra=described(EmbedRequest))
async def embed(http: Request) -> Response:
    """A list of vectors, even for one text. `inputs` is a text, a text's token ids, or a list of either.

    In a list, an image is `{"image": base64}`.
    """
    return await vectors(http, await read_body(http, EmbedRequest))


async def vectors(http: Request, body: EmbedRequest) -> Response:
    items = body.items(service := service_of(http))
    served = dense_embedder(http, body.model, items)
    options = {"normalize": body.normalize is not False, **body.options(served)}
    return await service.reply(await service.predict(http, served, items, **options))


@router.post("/embed_sparse", openapi_extra=described(SparseRequest))
async def embed_sparse(http: Request) -> Response:
    """For each text, a list of `{index, value}`."""
    return await sparse_vectors(http, await read_body(http, SparseRequest))


async def sparse_vectors(http: Request, body: SparseRequest) -> Response:
    check_items(items := body.items(service := service_of(http)))
    served = service.pick(http, body.model, tasks_with(Role.SPARSE))
    answer = await service.predict(http, served, items, max_active_dims=body.max_active_dims, **body.options(served))

    def pairs(vector: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"index": index, "value": value} for index, value in zip(*vector.values(), strict=True)]

    return await service.reply(answer, lambda found: list(map(pairs, found)))


@router.post("/embed_all", openapi_extra=described(InputsRequest))
async def embed_all(http: Request) -> Response:
    """For each text, a vector for each token: a multi-vector model's, or an embedder's before pooling."""
    return await token_vectors(http, await read_body(http, InputsRequest))


async def token_vectors(http: Request, body: InputsRequest) -> Response:
    check_items(items := body.items(service := service_of(http)))
    served = service.pick(http, body.model, [*tasks_with(Role.MULTI_VECTOR), *tasks_with(Role.EMBEDDER)])
    options = body.options(served) | ({"per_token": True} if served.task.role is Role.EMBEDDER else {})
    return await service.reply(await service.predict(http, served, items, **options))


@router.post("/similarity", openapi_extra=described(SimilarityRequest))
async def similarity(http: Request) -> Response:
    """The cosine of each sentence with the source. A prompt goes before all of them."""
    return await similarities(http, await read_body(http, SimilarityRequest))


async def similarities(http: Request, body: SimilarityRequest) -> Response:
    service, texts = service_of(http), [body.inputs.source_sentence, *body.inputs.sentences]
    served = service.pick(http, body.model, tasks_with(Role.EMBEDDER))
    answer = await service.predict(http, served, texts, normalize=True, **body.options(served))
    source = answer.results[0].astype(np.float64)
    return await service.reply(answer, lambda found: [math.fsum((source * other).tolist()) for other in found[1:]])


@router.post("/rerank", openapi_extra=described(RerankRequest))
async def rerank(http: Request) -> Response:
    """Each text's index and score, best first. A score is the sigmoid of the logit, unless `raw_scores` is set."""
    return await ranking(http, await read_body(http, RerankRequest))


async def ranking(http: Request, body: RerankRequest) -> Response:
    service = service_of(http)
    service.check_count(body.texts)
    pairs = [(body.query, text) for text in body.texts]
    check_not_empty(pairs)
    kept = None if body.top_n is None else positive_integer("top_n", body.top_n)
    served = service.pick(http, body.model, tasks_with(Role.RERANKER))
    activation = "none" if body.raw_scores else "sigmoid"
    answer = await service.predict(http, served, pairs, activation=activation, **body.truncation_options())
    ranks = [
        {"index": index, **result, **({"text": text} if body.return_text else {})}
        for index, (result, text) in enumerate(zip(answer.results, body.texts, strict=True))
    ]
    return await service.reply(answer, lambda _: sorted(ranks, key=lambda rank: rank["score"], reverse=True)[:kept])


@router.post("/predict", openapi_extra=described(PredictRequest))
async def predict(http: Request) -> Response:
    """Every label and its score, best first. `["a", "b"]` is one pair of texts, and `[["a"], ["b"]]` is a batch."""
    service, body = service_of(http), await read_body(http, PredictRequest)
    inputs = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = not inputs or isinstance(inputs[0], list)
    groups = as_type("inputs", inputs if is_batch else [inputs], list[list[str]])
    service.check_count(groups)
    if any(len(group) > 2 for group in groups):
        raise OctavoError('an input is one text or a pair. Send a batch as [["first"], ["second"], ["third"]].')
    check_not_empty(groups)
    served = service.pick(http, body.model, tasks_with(Role.CLASSIFIER, Role.RERANKER))
    items = [tuple(group) if len(group) == 2 else group[0] for group in groups]
    answer = await class_scores(http, served, items, "none" if body.raw_scores else None, **body.truncation_options())
    return await service.reply(answer, lambda labels: labels if is_batch else labels[0])


async def class_scores(
    http: Request, served: Served, items: list[Any], activation: str | None = None, top_k: Any = None, **options: Any
) -> Answer:
    """Each item's labels, best first. A reranker counts as a classifier with one."""
    service, model = service_of(http), served.model
    if served.task.role is not Role.RERANKER:
        return await service.predict(http, served, items, top_k=top_k, activation=activation, **options)
    if top_k is not None:
        positive_integer("top_k", top_k)
    answer = await service.predict(http, served, items, activation=activation or "sigmoid", **options)
    answer.results = [[{"label": (model.labels or [""])[0], **result}] for result in answer.results]
    return answer
