"""The rerank API of Cohere, in both its versions, which Jina's shares."""

from __future__ import annotations

import uuid
from typing import Any

from fastapi import APIRouter, Request, Response

from octavo.errors import OctavoError, positive_integer
from octavo.model import entry_of
from octavo.server.bodies import TruncatingBody, described, read_body
from octavo.server.service import Served, check_not_empty, service_of
from octavo.tasks.registry import tasks_with
from octavo.tasks.task import Role

router = APIRouter(tags=["Cohere and Jina"])


class CohereRequest(TruncatingBody, kw_only=True):
    query: str
    documents: list[str | dict[str, Any]]
    top_n: int | None = None
    return_documents: bool | None = False
    max_tokens_per_doc: int | None = None
    rank_fields: list[str] | None = None
    max_chunks_per_doc: int | None = None
    truncation: bool | None = None  # Jina's name for `truncate`

    def texts(self) -> list[str]:
        if self.max_chunks_per_doc not in (None, 1):
            raise OctavoError("max_chunks_per_doc can only be 1, since a long document is truncated")
        field, *others = self.rank_fields or ["text"]
        if others:
            raise OctavoError("rank_fields can name only one field. Join several into one text.")
        if not self.rank_fields and any(isinstance(one, dict) and "image" in one for one in self.documents):
            raise OctavoError(
                "a reranker cannot see a document's image. Leave it out, or name the text in rank_fields."
            )
        texts = [document.get(field) if isinstance(document, dict) else document for document in self.documents]
        if not all(isinstance(text, str) for text in texts):
            raise OctavoError(f"each document must be a text, or an object with the text {field[:80]!r}")
        return texts  # type: ignore[return-value]


@router.post("/v1/rerank", openapi_extra=described(CohereRequest))
@router.post("/v2/rerank", openapi_extra=described(CohereRequest))
async def rerank_documents(http: Request) -> Response:
    """Each document's index and relevance, from 0 to 1, best first."""
    service, body = service_of(http), await read_body(http, CohereRequest)
    service.check_count(body.documents)
    texts, kept = body.texts(), None if body.top_n is None else positive_integer("top_n", body.top_n)
    check_not_empty([(body.query, text) for text in texts])
    served = service.pick(http, body.model, tasks_with(Role.RERANKER))
    if body.max_tokens_per_doc is not None:
        most = positive_integer("max_tokens_per_doc", body.max_tokens_per_doc)
        texts = await service.tokenizing(texts, lambda: _shortened(served, texts, most))
    options = body.truncation_options() | ({} if body.truncation is None else {"truncate": body.truncation})
    answer = await service.predict(
        http, served, [(body.query, text) for text in texts], activation="sigmoid", **options
    )

    def content(found: list[Any]) -> dict[str, Any]:
        results = [{"index": index, "relevance_score": one["score"]} for index, one in enumerate(found)]
        for result, document in zip(results, body.documents if body.return_documents else (), strict=False):
            result["document"] = document if isinstance(document, dict) else {"text": document}
        return {
            "id": str(uuid.uuid4()),
            "model": served.name,
            "results": sorted(results, key=lambda result: result["relevance_score"], reverse=True)[:kept],
            "meta": {"api_version": {"version": http.scope["path"][2]}, "tokens": {"input_tokens": answer.tokens}},
            "usage": {"total_tokens": answer.tokens},
        }

    return await service.reply(answer, content)


def _shortened(served: Served, texts: list[str], most: int) -> list[str]:
    """Each text up to the end of its first `most` tokens."""
    tokenizer = entry_of(served.model).text_task.tokenizer

    def shortened(text: str) -> str:
        tokens = tokenizer.encode_enough(text, None, most, from_left=False)
        _, places, _ = tokens.parts()
        return text if len(places) <= most else text[: tokens.span(places[most - 1])[1]]

    return list(map(shortened, texts))
