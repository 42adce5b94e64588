"""A client that falls silent does not keep its connection, and a busy server still takes new ones."""

import asyncio
import contextlib
import socket
import threading

import pytest
import uvicorn

from octavo.server.listening import _copies, _Protocol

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
def test_silence_before_its_headers_end(connection, sent):
    client, start_server = connection
    client.sendall(sent)
    start_server()
    assert client.recv(100) == b""


def test_silence_in_a_body_that_was_refused(connection):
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


def test_clients_that_wait_are_accepted_together_and_not_one_in_each_turn_of_the_loop():
    uvloop, clients, accepted = pytest.importorskip("uvloop"), 50, []

    class Counting(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport)

    async def accept_for_a_few_turns(listener):
        servers = [await asyncio.get_running_loop().create_server(Counting, sock=one) for one in _copies(listener)]
        with contextlib.ExitStack() as waiting:
            for _ in range(clients):
                waiting.enter_context(socket.create_connection(listener.getsockname()))
            for _ in range(10):
                await asyncio.sleep(0)
        for opened in (*servers, *accepted):
            opened.close()

    uvloop.run(accept_for_a_few_turns(socket.create_server(("127.0.0.1", 0))))
    assert len(accepted) == clients
