"""Answers and errors, each in the shape that its API's clients expect."""

from __future__ import annotations

from typing import Any

from starlette.responses import Response

from octavo.support.json_text import to_json

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_TEI_TYPES = {429: "overloaded", 500: "backend"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.status, self.kind = status, kind


def reply(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def is_openai(path: str) -> bool:
    return path.startswith(("/v1/", "/embeddings"))


def _is_cohere(path: str) -> bool:
    return path in ("/v1/rerank", "/v2/rerank")


def invalid(path: str, message: str) -> Refusal:
    """The reply to a request that makes no sense. The APIs differ in its status."""
    return Refusal(400 if is_openai(path) or _is_cohere(path) else 422, message)


def overloaded() -> Refusal:
    return Refusal(429, "the server is overloaded. Try again shortly.")


def refuse(path: str, refusal: Refusal) -> Response:
    status, message = refusal.status, str(refusal)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    if _is_cohere(path):
        return reply({"message": message, "detail": message}, status, headers)  # the second is where Jina puts it
    if is_openai(path):
        kind = _OPENAI_TYPES.get(status, "invalid_request_error")
        return reply(
            {"error": {"message": message, "type": kind, "param": None, "code": refusal.kind}}, status, headers
        )
    return reply(
        {"error": message, "error_type": refusal.kind or _TEI_TYPES.get(status, "validation")}, status, headers
    )
