"""Runs the server until it is told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from types import FrameType

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from octavo.errors import OctavoError
from octavo.model import Model
from octavo.server.app import make_app
from octavo.server.limits import Limits
from octavo.server.request_log import RequestLog
from octavo.server.service import Service
from octavo.support import system

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection, so that they close first
_UNREAD_SECONDS = 30  # an answer that nobody reads must not stay in memory for ever
_HEADER_BYTES = 256_000
_ACCEPTS_A_TURN = 64


class _Protocol(HttpToolsProtocol):
    """Refuses headers that go on and on, which httptools would keep gathering on the event loop.

    It also closes a connection that falls silent. uvicorn waits only from an answer to the next byte, so a client that
    vanished before its headers ended, or in a body that was refused, would hold its socket for ever.
    """

    _header_bytes = 0  # received since the last headers ended, or the last part of a body came

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_if_silent()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too large.")
        self._close_if_silent()

    def _close_if_silent(self) -> None:
        if self.timeout_keep_alive_task is None and (self.cycle is None or self.cycle.response_complete):
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)


class _Server(uvicorn.Server):
    """Ends the process at a second signal, or `seconds` after the first, whatever its clients and threads are doing."""

    def __init__(self, config: uvicorn.Config, seconds: int) -> None:
        super().__init__(config)
        self.deadline = threading.Timer(min(seconds, threading.TIMEOUT_MAX), os._exit, [0])
        self.deadline.daemon = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            os._exit(0)
        self.should_exit = True
        self.deadline.start()


def serve(
    models: Mapping[str, Model],
    host: str,
    port: int,
    limits: Limits,
    api_key: str | None,
    on_ready: Callable[[str], None],
    logs: bool = True,
) -> None:
    """Serves until SIGTERM or Ctrl-C, and then answers the requests that it has accepted, within the limits' time."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # a pool of threads is no use for one text at a time
    with (
        _listen(host, port) as listener,
        contextlib.closing(Service(models, limits)) as service,
        contextlib.closing(RequestLog()) if logs else contextlib.nullcontext() as log,
    ):
        config = uvicorn.Config(
            make_app(service, api_key, log),
            log_level="warning",
            access_log=False,
            lifespan="off",
            http=_Protocol,
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        server = _Server(config, limits.shutdown_seconds)
        for number in system.STOP_SIGNALS:  # uvicorn sets these only while it runs
            signal.signal(number, server.handle_exit)
        address, port = listener.getsockname()[:2]
        on_ready(f"http://{f'[{address}]' if ':' in address else address}:{port}")
        server.run(_copies(listener))
    server.deadline.cancel()


def _copies(listener: socket.socket) -> list[socket.socket]:
    """The listener under many descriptors, since uvloop accepts one connection from each in a turn of its loop.

    A busy server has few turns a second. With one descriptor, new clients would time out, and never get their 429.
    """
    has_uvloop = importlib.util.find_spec("uvloop") is not None
    return [listener, *(listener.dup() for _ in range(_ACCEPTS_A_TURN - 1 if has_uvloop else 0))]


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port < 65536:
        raise OctavoError(f"the port must be from 0 to 65535, not {port}")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY only if it is given the protocol
        system.claim_port(listener)
        system.limit_unread_time(listener, _UNREAD_SECONDS)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OctavoError(f"cannot listen on {host}, port {port}: {reason}. Try another --host or --port.") from error
    return listener
