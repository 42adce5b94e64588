"""The routes that describe the server."""

from __future__ import annotations

import dataclasses

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from octavo.model import entry_of
from octavo.server.generation_lane import GenerationLane
from octavo.server.replies import Refusal, reply
from octavo.server.service import service_of
from octavo.support.version import __version__
from octavo.tasks.task import Role

router = APIRouter(tags=["Status"])


@router.get("/", include_in_schema=False)
@router.get("/ping", include_in_schema=False)
@router.get("/health")
async def health(http: Request) -> Response:
    """200 if every model can answer. `/` and `/ping` are the same."""
    if not all(own.is_alive for served in service_of(http).served for own in served.threads):
        raise Refusal(503, "a model's thread has stopped", "unhealthy")
    return reply({"status": "ok"})


@router.get("/info")
async def info(http: Request) -> Response:
    """The models and the limits. The fields of text-embeddings-inference describe the first model."""
    service = service_of(http)
    limits, first = service.limits, service.served[0]
    labels, settings = first.model.labels or [], entry_of(first.model).settings
    details = (
        {"pooling": "splade" if first.task.role is Role.SPARSE else "+".join(settings.pooling if settings else ())}
        if first.task.embeds
        else {"id2label": dict(enumerate(labels)), "label2id": {label: index for index, label in enumerate(labels)}}
    )
    described = ("task", "dimension", "max_length", "labels", "prompts", "routes", "isa", "threads")
    return reply(
        {
            "model_id": first.name,
            "served_model_name": first.name,
            "model_dtype": first.model.recipe.base,
            "model_type": {(Role.EMBEDDER if first.task.embeds else first.task.role or Role.CLASSIFIER).value: details},
            "max_input_length": first.model.max_length,
            "max_batch_tokens": limits.batch_tokens * first.model.threads,
            "max_client_batch_size": limits.max_items,
            "max_concurrent_requests": limits.max_requests,
            "auto_truncate": True,
            "version": __version__,
            "limits": dataclasses.asdict(limits),
            "models": [
                {
                    "name": served.name,
                    **{key: getattr(served.model, key) for key in described},
                    "generates": isinstance(served.lane, GenerationLane),
                }
                for served in service.served
            ],
        }
    )


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    """For Prometheus."""
    return Response(generate_latest(service_of(http).metrics.registry), media_type=CONTENT_TYPE_LATEST)
