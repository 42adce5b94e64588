"""Limits, keys, clients that leave, and stopping."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from servers import serving

LONG = [tiny.TEXTS[-1]] * 2048


def begin(server, body, length=None):
    """Sends a request, and leaves its answer unread."""
    data, port = json.dumps(body).encode(), int(server.url.rpartition(":")[2])
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    head = f"POST /embed HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {length or len(data)}"
    connection.sendall(f"{head}\r\nConnection: close\r\n\r\n".encode() + data)
    return connection


def test_concurrent_requests_keep_their_bits_and_a_bad_one_fails_alone(embedder, embedder_file):
    bodies = [{"inputs": f"{text} {index}", "truncate": False} for index, text in enumerate(tiny.TEXTS * 40)]
    with serving(embedder_file) as server, ThreadPoolExecutor(16) as clients:
        responses = list(clients.map(lambda body: server.post("/embed", json=body), bodies))
    for body, response in zip(bodies, responses, strict=True):
        if body["inputs"].startswith(tiny.TEXTS[-1]):
            assert response.status_code == 422
        else:
            assert response.json() == [embedder.predict([body["inputs"]])[0].tolist()]


def test_limits_and_the_key(embedder_file):
    flags = ["--max-body-bytes", 1000, "--max-items", 3, "--max-requests", 1, "--api-key", "secret"]
    with serving(embedder_file, *flags) as server:
        assert server.get("/health").status_code == 200 and server.get("/info").status_code == 401
        assert server.get("/").status_code == server.get("/ping").status_code == 200
        assert server.post("/", json={"inputs": "a"}).status_code == 401
        assert "key" in server.get("/openapi.json").json()["components"]["securitySchemes"]
        assert server.post("/embed", json={"inputs": "a"}, headers={"Authorization": "Bearer secre"}).status_code == 401
        server.headers["Authorization"] = "Bearer secret"
        assert server.post("/embed", json={"inputs": ["a"] * 3}).status_code == 200
        assert server.post("/embed", json={"inputs": ["a"] * 4}).status_code == 422
        assert server.post("/embed", json={"inputs": "a" * 1000}).status_code == 413
        assert server.post("/embed", content=(b" " * 600 for _ in range(2))).status_code == 413
        with socket.create_connection((server.base_url.host, server.base_url.port), timeout=60) as connection:
            connection.sendall(b"GET /health HTTP/1.1\r\nPadding: ".ljust(256_001, b"a"))
            assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_full_server_says_429_and_recovers(embedder_file):
    with serving(embedder_file, "--max-requests", 1) as server:
        with begin(server, {}, length=99):
            server.wait_for("octavo_open_requests", lambda count: count == 1)
            refused = server.post("/embed", json={"inputs": "a"})
            assert (refused.status_code, refused.json()["error_type"]) == (429, "overloaded")
            assert server.get("/health").status_code == 200
        server.wait_for("octavo_open_requests", lambda count: count == 0)
        assert server.post("/embed", json={"inputs": "a"}).status_code == 200


@pytest.fixture
def slow_server(embedder_file, monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", "portable")  # so that a long request is still running when the test acts
    with serving(embedder_file, "--threads", 1, "--max-queued-items", 2050) as server:
        yield server


def test_a_large_request_lets_small_ones_by_and_is_dropped_when_its_client_leaves(slow_server):
    with begin(slow_server, {"inputs": LONG}):
        slow_server.wait_for("octavo_items_total", lambda count: count > 0)
        assert slow_server.post("/embed", json={"inputs": "a"}).status_code == 200
        assert slow_server.post("/embed", json={"inputs": ["a"] * 3}).status_code == 429
    slow_server.wait_for("octavo_queued_items", lambda count: count == 0)

    def is_alone(done):
        slow_server.post("/embed", json={"inputs": "a"})
        return slow_server.metric("octavo_items_total") == done + 1

    slow_server.wait_for("octavo_items_total", is_alone)  # a batch that was running may still finish
    assert slow_server.metric("octavo_items_total") < len(LONG)


def test_sigterm_finishes_what_was_accepted(slow_server):
    with begin(slow_server, {"inputs": LONG[:600]}) as connection:
        slow_server.wait_for("octavo_queued_items", lambda count: count > 0)
        slow_server.process.terminate()
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200") and len(json.loads(body)) == 600
    assert slow_server.process.wait() == 0


@pytest.mark.parametrize(("seconds", "signals"), [(1, [signal.SIGTERM]), (3600, [signal.SIGINT, signal.SIGTERM])])
def test_a_client_that_stalls_does_not_keep_the_server_from_stopping(embedder_file, seconds, signals):
    with serving(embedder_file, "--shutdown-seconds", seconds) as server, begin(server, {}, length=99) as connection:
        server.wait_for("octavo_open_requests", lambda count: count == 1)
        for number in signals:
            server.process.send_signal(number)
        assert server.process.wait(60) == 0
        assert connection.recv(1) == b""  # and not the 408 that waiting for its body would end in


def test_a_port_in_use_is_one_message(cli, embedder_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli("serve", embedder_file, "--port", taken.getsockname()[1], status=2).err
