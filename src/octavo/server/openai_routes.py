"""OpenAI's embeddings API."""

from __future__ import annotations

import base64
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from octavo.server.bodies import described, misshapen, read_body
from octavo.server.embedding_fields import EmbeddingBody, dense_embedder
from octavo.server.replies import Refusal, reply
from octavo.server.service import service_of

router = APIRouter(tags=["OpenAI"])


class EmbeddingsRequest(EmbeddingBody, kw_only=True):
    input: str | list[str | int | list[int] | dict[str, str]]
    encoding_format: Literal["float", "base64"] | None = None


@router.post("/v1/embeddings", openapi_extra=described(EmbeddingsRequest))
@router.post("/embeddings", include_in_schema=False)
async def embeddings(http: Request) -> Response:
    """Vectors of unit length. An image is `{"image": base64}` in the list."""
    service, body = service_of(http), await read_body(http, EmbeddingsRequest)
    texts = [body.input] if isinstance(body.input, str) else body.input
    if texts and not isinstance(texts[0], str | dict):
        raise Refusal(
            400,
            "the input is token ids, which may be from OpenAI's vocabulary and mean nothing to this model. Send text. "
            "In LangChain, set check_embedding_ctx_length=False.",
        )
    service.check_count(texts)
    if not all(isinstance(text, str | dict) for text in texts):
        raise misshapen("input")
    served = dense_embedder(http, body.model, texts)
    answer = await service.predict(http, served, texts, normalize=True, **body.options(served))

    def content(vectors: list[Any]) -> dict[str, Any]:
        if body.encoding_format == "base64":
            vectors = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(vectors)],
            "model": served.name,
            "usage": {"prompt_tokens": answer.tokens, "total_tokens": answer.tokens},
        }

    return await service.reply(answer, content)


@router.get("/v1/models")
async def models(http: Request) -> Response:
    """The names that `model` takes."""
    names = [served.name for served in service_of(http).served]
    return reply(
        {
            "object": "list",
            "data": [{"id": name, "object": "model", "created": 0, "owned_by": "octavo"} for name in names],
        }
    )
