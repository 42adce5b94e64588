"""The routes for every task: Octavo's own, and the one that `huggingface_hub.InferenceClient` posts to."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from octavo.errors import OctavoError, positive_integer, unknown
from octavo.server import tei_routes
from octavo.server.replies import reply
from octavo.server.service import Served, service_of
from octavo.tasks.registry import TASKS, tasks_with
from octavo.tasks.task import Role

router = APIRouter(tags=["Any task"])

_EMBEDDING_FIELDS = {"normalize", "dimensions", "prompt_name"}


class RunRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    inputs: list[Any]
    model: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)


class InferenceRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    inputs: Any = None
    parameters: dict[str, Any] | None = None


@router.post("/run")
async def run(body: RunRequest, http: Request) -> Response:
    """`model.predict(inputs, **options)`, for any task. `model` is needed if several are served."""
    service = service_of(http)
    if body.model is None and len(service.served) > 1:
        raise OctavoError(f"name the model, from: {', '.join(served.name for served in service.served)}")
    return reply((await service.predict(http, service.pick(http, body.model), body.inputs, **body.options)).results)


@router.post("/")
@router.post("/models/{model:path}")
async def infer(body: InferenceRequest, http: Request) -> Response:
    """As Hugging Face's Inference API. With no model in the path, it goes to one whose task suits the body."""
    service, inputs, extra = service_of(http), body.inputs, body.model_extra or {}
    name = http.path_params.get("model") or extra.get("model")
    if not isinstance(name, str | None):
        raise OctavoError("model must be a name")
    fields = {**extra, **(body.parameters or {}), "inputs": inputs, "model": name}
    if "query" in extra:
        return await tei_routes.rerank(tei_routes.RerankRequest.model_validate(fields), http)
    if isinstance(inputs, dict) and "source_sentence" in inputs:
        return await _similarities(http, service.pick(http, name, tasks_with(Role.EMBEDDER)), inputs)
    served = _pick(http, name, body)
    if served.task.role is Role.EMBEDDER:
        return await tei_routes.embed(tei_routes.EmbedRequest.model_validate(fields), http)

    known, implied = served.task.inference_parameters or {}, served.task.implied_parameters
    options = {}
    for key, value in (body.parameters or {}).items():
        if value not in (None, implied.get(key)):
            if key not in known:
                raise unknown(f"parameter for {served.model.task}", key, known)
            options[known[key]] = value
    items = inputs if isinstance(inputs, list) else [inputs]
    if served.task.role in (Role.CLASSIFIER, Role.RERANKER):
        kept = positive_integer("top_k", options["top_k"]) if "top_k" in options else None
        scores = await tei_routes.class_scores(http, served, items, options.get("activation"))
        return reply([labels[:kept] for labels in scores])
    results = (await service.predict(http, served, items, **options)).results
    return reply(results if isinstance(inputs, list) else results[0])


def _pick(http: Request, name: str | None, body: InferenceRequest) -> Served:
    service, tasks = service_of(http), _tasks_for(body)
    present = {served.model.task for served in service.served}
    # The client's embedding calls are the only ones that never have parameters.
    embedders = [task for task in tasks_with(Role.EMBEDDER) if task in present and task in tasks]
    if name is None and body.parameters is None and embedders:
        tasks = embedders
    if name is None and len(suited := [task for task in tasks[:-1] if task in present]) > 1:
        raise OctavoError(f"this request could be for any of {', '.join(suited)}. Post it to /models/NAME.")
    return service.pick(http, name, tasks)


def _tasks_for(body: InferenceRequest) -> list[str]:
    """The tasks that the body suits equally, and last the one that it goes to if no model does those."""
    first = body.inputs[0] if isinstance(body.inputs, list) and body.inputs else body.inputs
    offered = {task: known for task in TASKS.values() if (known := task.inference_parameters) is not None}
    if isinstance(first, dict):
        pairs = {task.name: task.fields[0] for task in offered if task.fields[1]}
        named = [name for name, field in pairs.items() if field != "text" and field in first]
        return named or [name for name, field in pairs.items() if field == "text"]
    if _EMBEDDING_FIELDS & (body.model_extra or {}).keys():
        return tasks_with(Role.EMBEDDER)
    singles = {task.name: known for task, known in offered.items() if not task.needs_pair}
    suited = [name for name, known in singles.items() if (body.parameters or {}).keys() <= known.keys()]
    return [*(suited or singles), *tasks_with(Role.EMBEDDER)]


async def _similarities(http: Request, served: Served, inputs: dict[str, Any]) -> Response:
    if not isinstance(inputs.get("sentences"), list):
        raise OctavoError("source_sentence goes with a list of sentences")
    texts = [inputs["source_sentence"], *inputs["sentences"]]
    source, *others = (await service_of(http).predict(http, served, texts, normalize=True)).results
    return reply([math.fsum((source.astype(np.float64) * other).tolist()) for other in others])
