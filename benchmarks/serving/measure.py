"""Loads the servers from a bare asyncio client, which shares their CPUs and so must cost little."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import re
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.models import MODELS, Setup, print_markdown

_CLIENTS, _ROUNDS, _TURN_SECONDS = 32, 5, 3
_OVERLOAD, _OVERLOAD_SECONDS, _OVERLOAD_ITEMS = 10, 60, 32
_DOCUMENT_TOKENS, _MIXED_ROUNDS, _SECONDS_BETWEEN_QUERIES = 2000, 3, 0.2

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@contextlib.contextmanager
def _running(*command: object) -> Iterator[tuple[int, int]]:
    """The server's port and process."""
    words = [sys.executable, "-m", *map(str, command)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            announced = next(line for line in process.stderr or () if "http://127.0.0.1:" in line)
            yield int(announced.rpartition(":")[2]), process.pid
        finally:
            process.terminate()


def _octavo(setup: Setup, name: str = "minilm") -> contextlib.AbstractContextManager[tuple[int, int]]:
    return _running("octavo", "serve", setup.octavo_file(name), "--port", 0, "--threads", setup.threads)


def _request(path: str, texts: Sequence[str]) -> bytes:
    body = json.dumps({"inputs": texts})
    headers = f"Host: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


async def _exchange(connection: Connection, request: bytes) -> tuple[int, bytes]:
    reader, writer = connection
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    return int(head[9:12]), await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))


async def _closed_loop(port: int, requests: Sequence[bytes], clients: int) -> tuple[float, list[float]]:
    """Each client sends again as soon as it is answered. Gives the requests a second, and each one's time."""
    upcoming, latencies, began = itertools.cycle(requests), [], time.perf_counter()

    async def client() -> None:
        connection = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.perf_counter()) < began + _TURN_SECONDS:
            status, body = await _exchange(connection, next(upcoming))
            assert status == 200, body
            latencies.append(time.perf_counter() - sent)
        connection[1].close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return len(latencies) / (time.perf_counter() - began), latencies


def _sentences(setup: Setup) -> list[str]:
    rows = setup.rows("stsb")
    return [rows[index]["text"] for index in np.random.default_rng(0).permutation(len(rows))]


def race_servers(setup: Setup) -> None:
    sentences = _sentences(setup)
    with _octavo(setup) as (ours, _), _running("benchmarks.serving.peer", MODELS["minilm"], setup.threads) as (peer, _):
        entrants = {
            "sentence-transformers, a request at a time": (peer, "/embed-each", _CLIENTS),
            "sentence-transformers, merging requests": (peer, "/embed", _CLIENTS),
            "Octavo": (ours, "/embed", _CLIENTS),
            "Octavo, one client": (ours, "/embed", 1),
        }
        turns: dict[str, list[tuple[float, list[float]]]] = {name: [] for name in entrants}
        for _, (name, (port, path, clients)) in itertools.product(range(_ROUNDS + 1), entrants.items()):
            turns[name].append(asyncio.run(_closed_loop(port, [_request(path, [text]) for text in sentences], clients)))
    table = []
    for name, (_warm_up, *counted) in turns.items():
        waits = 1000 * np.percentile([wait for _, of_client in counted for wait in of_client], [50, 99])
        table.append([name, f"{np.median([rate for rate, _ in counted]):.0f}", *(f"{wait:.1f}" for wait in waits)])
    print_markdown([f"{_CLIENTS} clients", "requests a second", "p50 ms", "p99 ms"], table)


def _document(setup: Setup, name: str) -> str:
    text = " ".join(row["text"] for row in setup.rows("wikitext2")[:200])
    return text[: setup.octavo(name).tokenizer.encode(text).offsets[_DOCUMENT_TOKENS - 2][1]]


async def _time_mixed(port: int, document: bytes, queries: Sequence[bytes]) -> dict[str, list[float]]:
    """The seconds that a document and queries take apart, and then with queries arriving while the document runs."""
    for_document, for_queries = [await asyncio.open_connection("127.0.0.1", port) for _ in range(2)]

    async def timed(connection: Connection, request: bytes) -> float:
        sent = time.perf_counter()
        status, body = await _exchange(connection, request)
        assert status == 200, body
        return time.perf_counter() - sent

    alone = [await timed(for_queries, query) for query in queries]
    document_alone = await timed(for_document, document)
    running, beside, upcoming = asyncio.ensure_future(timed(for_document, document)), [], itertools.cycle(queries)
    while not (await asyncio.wait([running], timeout=_SECONDS_BETWEEN_QUERIES))[0]:
        beside.append(await timed(for_queries, next(upcoming)))
    for _, writer in (for_document, for_queries):
        writer.close()
    return {
        "a query, alone": alone,
        "a query, while a document runs": beside,
        "a document, alone": [document_alone],
        "a document, beside those queries": [running.result()],
    }


def mixed_lengths(setup: Setup) -> None:
    """Whether a long document holds up short queries."""
    document = _request("/embed", [_document(setup, "modernbert")])
    queries = [_request("/embed", [text]) for text in _sentences(setup)[:10]]
    with _octavo(setup, "modernbert") as (port, _):
        rounds = [asyncio.run(_time_mixed(port, document, queries)) for _ in range(_MIXED_ROUNDS)]
    times = {name: [1000 * seconds for found in rounds for seconds in found[name]] for name in rounds[0]}
    print_markdown(
        [f"ModernBERT, with documents of {_DOCUMENT_TOKENS:,} tokens", "median ms", "most ms"],
        [[name, f"{np.median(found):.0f}", f"{max(found):.0f}"] for name, found in times.items() if found],
    )


def overload(setup: Setup) -> None:
    """Sends at a fixed rate, whatever comes back, and checks every answer against `predict`."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, most := resource.getrlimit(resource.RLIMIT_NOFILE)[1]), most))
    sentences, model = _sentences(setup), setup.octavo("minilm")
    groups = [sentences[first : first + _OVERLOAD_ITEMS] for first in range(0, 20 * _OVERLOAD_ITEMS, _OVERLOAD_ITEMS)]
    requests = [_request("/embed", group) for group in groups]
    outcomes, refusal_waits, megabytes = Counter[str](), [], []
    idle: list[Connection] = []
    answers: Counter[tuple[int, bytes]] = Counter()

    async def send(port: int, index: int) -> None:
        sent, connection = time.perf_counter(), idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        status, body = await _exchange(connection, requests[index])
        idle.append(connection)
        if status == 200:
            answers[index, body] += 1
        else:
            outcomes[str(status)] += 1
            refusal_waits.append(time.perf_counter() - sent)

    async def flood(port: int, process: int, rate: float) -> None:
        began, sending = time.perf_counter(), []
        for number in range(round(rate * _OVERLOAD_SECONDS)):
            await asyncio.sleep(began + number / rate - time.perf_counter())
            sending.append(asyncio.ensure_future(send(port, number % len(requests))))
            if (number + 1) % int(rate * _OVERLOAD_SECONDS / 4) == 0:
                peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[0]
                megabytes.append(f"{int(peak) / 1000:.0f}")
        await asyncio.gather(*sending)
        for _, writer in idle:
            writer.close()

    with _octavo(setup) as (port, process):
        held, _ = asyncio.run(_closed_loop(port, requests, 4))
        asyncio.run(flood(port, process, _OVERLOAD * held))
    for (index, body), count in answers.items():
        outcomes["right" if np.array_equal(json.loads(body), model.predict(groups[index])) else "wrong"] += count
    print_markdown(
        ["overload", "result"],
        [
            [f"requests of {_OVERLOAD_ITEMS} sentences a second: held, sent", f"{held:.0f}, {_OVERLOAD * held:.0f}"],
            ["answers", ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())],
            [
                "ms to a refusal: p50, p99",
                ", ".join(f"{1000 * wait:.0f}" for wait in np.percentile(refusal_waits, [50, 99])),
            ],
            [f"peak MB after each quarter of {_OVERLOAD_SECONDS} s", ", ".join(megabytes)],
        ],
    )
