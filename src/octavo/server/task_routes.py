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

router = APIRouter(tags=["Any task"])

# For each task, InferenceClient's parameters and the options of `predict` that they are.
_PARAMETERS: dict[str | None, dict[str, str]] = {
    "text-classification": {"top_k": "top_k", "function_to_apply": "activation"},
    "token-classification": {"aggregation_strategy": "aggregation"},
    "question-answering": {"max_answer_len": "max_answer_tokens", "max_seq_len": "max_length"},
    "fill-mask": {"top_k": "top_k"},
}
_LABELLING = ("text-classification", "token-classification", "fill-mask")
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
        return await _similarities(http, service.pick(http, name, ["embedding"]), inputs)
    served = _pick(http, name, body)
    if served.model.task == "embedding":
        return await tei_routes.embed(tei_routes.EmbedRequest.model_validate(fields), http)

    known = _PARAMETERS.get(served.model.task, _PARAMETERS["text-classification"])
    given = {key: value for key, value in (body.parameters or {}).items() if value is not None}
    if served.model.task == "question-answering" and given.get("top_k") == 1:
        del given["top_k"]
    for key in given.keys() - known.keys():
        raise unknown(f"parameter for {served.model.task}", key, known)
    options, items = (
        {known[key]: value for key, value in given.items()},
        inputs if isinstance(inputs, list) else [inputs],
    )
    if served.model.task in ("text-classification", "rerank"):
        kept = positive_integer("top_k", options["top_k"]) if "top_k" in options else None
        scores = await tei_routes.class_scores(http, served, items, options.get("activation"))
        return reply([labels[:kept] for labels in scores])
    results = (await service.predict(http, served, items, **options)).results
    return reply(results if isinstance(inputs, list) else results[0])


def _pick(http: Request, name: str | None, body: InferenceRequest) -> Served:
    service, tasks = service_of(http), _tasks_for(body)
    present = {served.model.task for served in service.served}
    # The client's embedding calls are the only ones that never have parameters.
    if name is None and body.parameters is None and "embedding" in present.intersection(tasks):
        tasks = ("embedding",)
    if name is None and len(suited := [task for task in tasks[:-1] if task in present]) > 1:
        raise OctavoError(f"this request could be for any of {', '.join(suited)}. Post it to /models/NAME.")
    return service.pick(http, name, tasks)


def _tasks_for(body: InferenceRequest) -> tuple[str, ...]:
    """Those that the body suits equally, and last the one that it goes to if no model does those."""
    first = body.inputs[0] if isinstance(body.inputs, list) and body.inputs else body.inputs
    if isinstance(first, dict):
        return ("question-answering",) if "question" in first else ("text-classification", "rerank")
    if _EMBEDDING_FIELDS & (body.model_extra or {}).keys():
        return ("embedding",)
    suited = [task for task in _LABELLING if (body.parameters or {}).keys() <= _PARAMETERS[task].keys()]
    return (*(suited or _LABELLING), "embedding")


async def _similarities(http: Request, served: Served, inputs: dict[str, Any]) -> Response:
    if not isinstance(inputs.get("sentences"), list):
        raise OctavoError("source_sentence goes with a list of sentences")
    texts = [inputs["source_sentence"], *inputs["sentences"]]
    source, *others = (await service_of(http).predict(http, served, texts, normalize=True)).results
    return reply([math.fsum((source.astype(np.float64) * other).tolist()) for other in others])
