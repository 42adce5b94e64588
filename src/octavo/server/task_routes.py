"""The routes for every task: Octavo's own, and the one that `huggingface_hub.InferenceClient` posts to."""

from __future__ import annotations

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from octavo.errors import OctavoError, unknown
from octavo.server import tei_routes
from octavo.server.bodies import (
    Body,
    TruncatingBody,
    as_body,
    as_type,
    described,
    flattened,
    read_body,
    read_fields,
    read_image,
)
from octavo.server.service import Served, service_of
from octavo.tasks.image_tasks import ImageClassification, ImageEmbedding
from octavo.tasks.registry import TASKS, tasks_with
from octavo.tasks.task import Role

router = APIRouter(tags=["Any task"])

_EMBEDDING_FIELDS = {"normalize", "dimensions", "prompt_name", "input_type"}
_EMBEDDERS = [*tasks_with(Role.EMBEDDER, Role.SPARSE, Role.MULTI_VECTOR), ImageEmbedding.name]
_MODEL_IN_PATH = {"parameters": [{"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}]}


class RunRequest(Body, kw_only=True):
    inputs: list[Any]
    options: dict[str, Any] = msgspec.field(default_factory=dict)

    is_closed = True


class InferenceRequest(TruncatingBody, kw_only=True):
    inputs: Any = None
    parameters: dict[str, Any] | None = None
    raw_scores: bool | None = False


@router.post("/run", openapi_extra=described(RunRequest))
async def run(http: Request) -> Response:
    """`model.predict(inputs, **options)`, for any task. An image is `{"image": base64}`.

    `model` is needed if several are served.
    """
    service, body = service_of(http), await read_body(http, RunRequest)
    if body.model is None and len(service.served) > 1:
        raise OctavoError(f"name the model, from: {', '.join(served.name for served in service.served)}")
    return await service.reply(await service.predict(http, service.pick(http, body.model), body.inputs, **body.options))


@router.post("/", openapi_extra=described(InferenceRequest))
@router.post("/models/{model:path}", openapi_extra=described(InferenceRequest) | _MODEL_IN_PATH)
async def infer(http: Request) -> Response:
    """As Hugging Face's Inference API. With no model in the path, it goes to one whose task suits the body."""
    if (image := await read_image(http)) is not None:
        return await _for_image(http, image)
    given = await read_fields(http)
    fields = flattened(given, others=[name for task in TASKS.values() for name in task.inference_parameters or ()])
    name = fields["model"] = http.path_params.get("model") or as_type("model", fields.get("model"), str | None)
    if "query" in given:
        return await tei_routes.ranking(http, as_body(fields, tei_routes.RerankRequest))
    if isinstance(fields.get("inputs"), dict) and "source_sentence" in fields["inputs"]:
        return await tei_routes.similarities(http, as_body(fields, tei_routes.SimilarityRequest))
    served = _pick(http, name, given)
    fields["model"] = served.name
    if served.task.role is Role.SPARSE:
        return await tei_routes.sparse_vectors(http, as_body(fields, tei_routes.SparseRequest))
    if served.task.role is Role.MULTI_VECTOR:
        return await tei_routes.token_vectors(http, as_body(fields, tei_routes.InputsRequest))
    if served.task.embeds:
        return await tei_routes.vectors(http, as_body(fields, tei_routes.EmbedRequest))
    return await _results(http, served, fields)


async def _for_image(http: Request, image: bytes) -> Response:
    """For a body that is an image's file, and so has no parameters."""
    tasks = [ImageClassification.name, ImageEmbedding.name, *tasks_with(Role.EMBEDDER)]
    served = service_of(http).pick(http, http.path_params.get("model"), tasks, for_images=True)
    if served.task.embeds:
        return await tei_routes.vectors(http, tei_routes.EmbedRequest(inputs=image, model=served.name))  # type: ignore[arg-type]
    return await _results(http, served, {"inputs": image})


async def _results(http: Request, served: Served, fields: dict[str, Any]) -> Response:
    service, known, implied = service_of(http), served.task.inference_parameters or {}, served.task.implied_parameters
    body = as_body(fields, InferenceRequest, [*known, *implied])
    options = {**served.task.inference_options, **({} if served.task.takes_images else body.truncation_options())}
    if body.raw_scores:
        options["activation"] = "none"
    for key in (*known, *implied):
        if fields.get(key) not in (None, implied.get(key)):
            if key not in known:
                raise unknown(f"parameter for {served.model.task}", key, known)
            options[known[key]] = fields[key]
    is_batch = isinstance(body.inputs, list)
    items = body.inputs if is_batch else [body.inputs]
    if served.task.role in (Role.CLASSIFIER, Role.RERANKER):
        return await service.reply(await tei_routes.class_scores(http, served, items, **options))
    answer = await service.predict(http, served, items, **options)
    return await service.reply(answer, lambda results: results if is_batch else results[0])


def _pick(http: Request, name: str | None, body: dict[str, Any]) -> Served:
    service, tasks = service_of(http), _tasks_for(body)
    present = {served.model.task for served in service.served}
    # The client's embedding calls are the only ones that never have parameters.
    embedders = [task for task in _EMBEDDERS if task in present and task in tasks]
    if name is None and body.get("parameters") is None and embedders:
        tasks = embedders
    if name is None and len(suited := [task for task in tasks if task in present and task not in _EMBEDDERS]) > 1:
        raise OctavoError(f"this request could be for any of {', '.join(suited)}. Post it to /models/NAME.")
    return service.pick(http, name, tasks)


def _tasks_for(body: dict[str, Any]) -> list[str]:
    """The tasks that the body suits equally, and last the embedders, which it goes to if no model does those."""
    inputs = body.get("inputs")
    first = inputs[0] if isinstance(inputs, list) and inputs else inputs
    offered = {task: known for task in TASKS.values() if (known := task.inference_parameters) is not None}
    if isinstance(first, dict):
        pairs = {task.name: task.fields[0] for task in offered if task.fields[1]}
        named = [name for name, field in pairs.items() if field != "text" and field in first]
        if "image" not in first:
            return named or [name for name, field in pairs.items() if field == "text"]
    if _EMBEDDING_FIELDS & body.keys():
        return _EMBEDDERS
    given = {name for name, value in (body.get("parameters") or {}).items() if value is not None}
    singles = {
        task.name: known
        for task, known in offered.items()
        if not (task.needs_pair or task.public_name) and task.sample_options.keys() <= {*given, *body}
    }
    suited = [name for name, known in singles.items() if given <= known.keys()]
    return [*(suited or singles), *_EMBEDDERS]
