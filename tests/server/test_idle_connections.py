"""A client that falls silent, and never closes, does not keep its connection."""

import asyncio
import socket
import threading

import pytest
import uvicorn

from octavo.server.listening import _Protocol

HEAD = b"POST /%s HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n"
IDLE_SECONDS = 0.2


async def app(scope, receive, send):
    """Answers before the body has come, as the gate does when it refuses, or else after a long time of work."""
    if scope["path"] == "/slow":
        await asyncio.sleep(3 * IDLE_SECONDS)
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


@pytest.fixture
def connection():
    config = uvicorn.Config(app, http=_Protocol, timeout_keep_alive=IDLE_SECONDS, lifespan="off", log_config=None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        with socket.create_connection(listener.getsockname(), timeout=20) as connection:
            yield connection, thread.start
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("sent", [b"", HEAD[:25]], ids=["nothing", "half of the headers"])
def test_before_its_headers_end(connection, sent):
    client, start_server = connection
    client.sendall(sent)
    start_server()
    assert client.recv(100) == b""


def test_in_a_body_that_was_refused(connection):
    client, start_server = connection
    client.sendall(HEAD % b"")
    start_server()
    assert client.recv(1000).startswith(b"HTTP/1.1 204")
    client.sendall(b"{")
    assert client.recv(100) == b""


def test_one_that_waits_for_its_answer_is_kept(connection):
    client, start_server = connection
    client.sendall(HEAD % b"slow" + b"{}")
    start_server()
    assert client.recv(1000).startswith(b"HTTP/1.1 204")
