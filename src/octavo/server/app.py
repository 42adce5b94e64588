"""Puts the routes, the gate and the handling of errors together."""

from __future__ import annotations

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from octavo.errors import OctavoError
from octavo.server import (
    completion_routes,
    openai_routes,
    rerank_routes,
    status_routes,
    task_routes,
    tei_routes,
    tokenizer_routes,
)
from octavo.server.gate import DOCS_FILES, Gate
from octavo.server.replies import Refusal, invalid, refuse
from octavo.server.request_log import RequestLog
from octavo.server.service import Service
from octavo.support.version import __version__

_ROUTERS = [
    module.router
    for module in (
        openai_routes,
        completion_routes,
        tei_routes,
        tokenizer_routes,
        rerank_routes,
        task_routes,
        status_routes,
    )
]


def make_app(service: Service, api_key: str | None, log: RequestLog | None = None) -> FastAPI:
    app = FastAPIOffline(title="Octavo", version=__version__, redoc_url=None, static_url=DOCS_FILES)
    app.state.service = service
    for router in _ROUTERS:
        app.include_router(router)
    for kind in (Refusal, OctavoError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    routes = {getattr(route, "path", "") for router in _ROUTERS for route in router.routes} | {"/docs", "/openapi.json"}
    # By name, since older versions of Starlette put positional arguments in the app's place.
    app.add_middleware(Gate, limits=service.limits, api_key=api_key, metrics=service.metrics, routes=routes, log=log)
    if api_key is not None:  # gives the OpenAPI page its place for the key
        schema = app.openapi()
        schema.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}]
    return app


async def _explain(http: Request, error: Exception) -> Response:
    path = http.scope["path"]
    if isinstance(error, Refusal):
        refusal = error
    elif isinstance(error, OctavoError):
        refusal = invalid(path, str(error)[:2000])
    elif isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, error.detail)
    else:
        refusal = Refusal(500, "the server failed. Its log has the cause.")
    return refuse(path, refusal)
