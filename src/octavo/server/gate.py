"""Checks a request's key and size, and that there is room for it, before its body is read."""

from __future__ import annotations

import asyncio
import hmac
import time
from collections.abc import Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.server.limits import Limits
from octavo.server.metrics import Metrics
from octavo.server.replies import Refusal, overloaded, refuse
from octavo.server.request_log import RequestLog

CLIENT_LEFT = 499
DOCS_FILES = "/docs/files"  # the script and the style of the OpenAPI page
# Probes and scrapers have no key, and these hold nobody's text, and of the models only their names.
_OPEN_PATHS = ("/health", "/ping", "/metrics", "/docs", "/openapi.json")
_BODY_SECONDS = 30  # a client that stalls must not hold its place for ever


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        limits: Limits,
        api_key: str | None,
        metrics: Metrics,
        routes: Collection[str],
        log: RequestLog | None,
    ) -> None:
        self._app, self._limits, self._metrics, self._routes = app, limits, metrics, routes
        self._log = log
        self._key = None if api_key is None else api_key.encode()
        self._requests = self._bytes = 0
        metrics.open_requests.set_function(lambda: self._requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, headers, began, status = scope["path"], dict(scope["headers"]), time.perf_counter(), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            is_page = scope["method"] == "GET" and (path == "/" or path.startswith(f"{DOCS_FILES}/"))
            if path not in _OPEN_PATHS and not is_page:
                self._check_key(headers.get(b"authorization", b""))
            if scope["method"] == "POST":
                await self._admit(int(headers.get(b"content-length", 0)), scope, receive, send_and_note)
            else:
                await self._app(scope, receive, send_and_note)
        except Refusal as refusal:
            await refuse(path, refusal)(scope, receive, send_and_note)
        finally:
            # A client must not be able to add labels, or to write in the log.
            route = path if path in self._routes else "/models/NAME" if path.startswith("/models/") else "other"
            seconds = time.perf_counter() - began
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(seconds)
            if self._log:
                self._log.add(scope, route, status, seconds)

    def _check_key(self, authorization: bytes) -> None:
        scheme, _, given = authorization.partition(b" ")
        if self._key is not None and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._key)
        ):
            raise Refusal(401, "the API key is missing or wrong. Send: Authorization: Bearer KEY", "invalid_api_key")

    def _check_room(self, body_bytes: int, more_bytes: int) -> None:
        if body_bytes > self._limits.max_body_bytes:
            raise Refusal(
                413, f"the body is over the limit of {self._limits.max_body_bytes:,} bytes. Send fewer items."
            )
        if self._bytes + more_bytes > self._limits.max_queued_bytes:
            raise overloaded()

    async def _admit(self, declared: int, scope: Scope, receive: Receive, send: Send) -> None:
        body, is_replayed = bytearray(), False

        async def read_body() -> None:
            while True:
                message = await receive()
                if message["type"] != "http.request":
                    raise Refusal(CLIENT_LEFT, "the client left")
                part = message.get("body", b"")
                self._check_room(len(body) + len(part), len(part))
                self._bytes += len(part)
                body.extend(part)
                if not message.get("more_body"):
                    return

        async def replay() -> Message:
            nonlocal is_replayed
            if is_replayed:
                return await receive()
            is_replayed = True
            return {"type": "http.request", "body": bytes(body)}

        self._check_room(declared, declared)
        if self._requests >= self._limits.max_requests:
            raise overloaded()
        self._requests += 1
        try:
            try:
                await asyncio.wait_for(read_body(), _BODY_SECONDS)
            except asyncio.TimeoutError:
                raise Refusal(408, f"the body took over {_BODY_SECONDS} seconds to arrive") from None
            await self._app(scope, replay, send)
        finally:
            self._requests -= 1
            self._bytes -= len(body)
