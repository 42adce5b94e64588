"""Runs the server until it is told to stop."""

from __future__ import annotations

import contextlib
import signal
import socket
from collections.abc import Callable, Mapping

import uvicorn

from octavo.errors import OctavoError
from octavo.model import Model
from octavo.server.app import make_app
from octavo.server.limits import Limits
from octavo.server.service import Service

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection, so that they close first


def serve(
    models: Mapping[str, Model],
    host: str,
    port: int,
    limits: Limits,
    api_key: str | None,
    on_ready: Callable[[str], None],
) -> None:
    """Serves until SIGTERM or Ctrl-C, and then answers the requests that it has accepted before it returns."""
    with _listen(host, port) as listener, contextlib.closing(Service(models, limits)) as service:
        config = uvicorn.Config(
            make_app(service, api_key),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        server = uvicorn.Server(config)
        # These hold before uvicorn sets its own, and afterwards, when it raises the signal again.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        address, port = listener.getsockname()[:2]
        on_ready(f"http://{f'[{address}]' if ':' in address else address}:{port}")
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port < 65536:
        raise OctavoError(f"the port must be from 0 to 65535, not {port}")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY only if it is given the protocol
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OctavoError(f"cannot listen on {host}, port {port}: {reason}. Try another --host or --port.") from error
    return listener
