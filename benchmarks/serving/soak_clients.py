"""The clients of the soak: those that stay and judge their answer, and those that vanish."""

from __future__ import annotations

import asyncio
import contextlib
import json
import random
import re
import socket
import struct
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import cast

from benchmarks.serving.soak_cases import Case

RIGHT, BUSY, BAD_REQUEST = "right", "refused with 429", "refused as the bad request that it was"

_ANSWER_SECONDS = 600  # a request may wait behind all that the server has accepted
_IDLE_SECONDS = 60  # less than the server keeps a connection for
_UNREAD_SECONDS = 40  # more than the server waits for a reader
_SILENT_SECONDS = 150  # more than it waits for a body, and then keeps an idle connection
_SMALL_BUFFER_BYTES = 2048

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class WrongError(Exception):
    """The server did what it may not."""


def judge(case: Case, head: bytes, body: bytes) -> str:
    """The outcome that an answer is, if it is one of those allowed."""
    status = int(head[9:12])
    if status not in (case.status, 429):
        raise WrongError(f"the status is {status}: {body[:200]!r}")
    try:
        if status == 200:
            if case.read(body) != case.expected:
                raise WrongError("the answer is wrong")
            return RIGHT
        if not _message_of(case.path, body) or (status == 429 and b"retry-after: " not in head):
            raise WrongError(f"the refusal is incomplete: {body[:200]!r}")
    except (ValueError, LookupError, TypeError) as error:
        raise WrongError(f"an answer with {status} is misshapen: {error!r}") from None
    return BUSY if status == 429 else BAD_REQUEST


def _message_of(path: str, body: bytes) -> object:
    """A refusal's words, from where its API has them."""
    fields = json.loads(body)
    if path in ("/v1/rerank", "/v2/rerank"):
        return fields["detail"] and fields["message"]
    if path.startswith("/v1/"):
        return fields["error"]["type"] and fields["error"]["message"]
    return fields["error_type"] and fields["error"]


async def _read_chunk(reader: asyncio.StreamReader) -> bytes:
    return (await reader.readexactly(int(await reader.readline(), 16) + 2))[:-2]


async def _read_body(reader: asyncio.StreamReader, head: bytes) -> bytes:
    if length := re.search(rb"content-length: (\d+)", head):
        return await reader.readexactly(int(length[1]))
    chunks = []
    while chunk := await _read_chunk(reader):
        chunks.append(chunk)
    return b"".join(chunks)


class Clients:
    """Counts what comes of each request: `outcomes` and `vanished` if that is allowed, and else `failures`."""

    def __init__(self, port: int, cases: Sequence[Case]) -> None:
        self._port, self._chance = port, random.Random(0)
        self._cases = [case for case in cases for _ in range(case.weight)]
        self._streams = [case for case in self._cases if case.streams]
        self._idle: list[tuple[float, Connection]] = []
        self.outcomes, self.vanished, self.failures = Counter[str](), Counter[str](), Counter[str]()
        self.answered_kinds = set[str]()
        self.ways: dict[str, Callable[[Case], Awaitable[bool]]] = {
            "before its request was whole": self._leave_early,
            "while it waited": self._leave_waiting,
            "in mid-stream": self._leave_stream,
            "without reading": self._never_read,
            "without closing": self._fall_silent,
        }

    def any_case(self) -> Case:
        return self._chance.choice(self._cases)

    async def stay(self, case: Case) -> None:
        """Sends a request, and waits for all of its answer."""
        async with self._noting_failure(case.kind):
            outcome = judge(case, *await asyncio.wait_for(self._exchange(case), _ANSWER_SECONDS))
            self.outcomes[outcome] += 1
            if outcome != BUSY:
                self.answered_kinds.add(case.kind)

    async def vanish(self) -> None:
        """Starts a request, and goes in one of the `ways`. It counts only if it was not turned away first."""
        way = self._chance.choice(list(self.ways))
        async with self._noting_failure(f"a client that goes {way}"):
            has_vanished = await asyncio.wait_for(self.ways[way](self.any_case()), _ANSWER_SECONDS)
            self.vanished[way] += has_vanished

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1][1].close()

    @contextlib.asynccontextmanager
    async def _noting_failure(self, what: str) -> AsyncIterator[None]:
        try:
            yield
        except asyncio.TimeoutError:
            self.failures[f"{what}: no answer in {_ANSWER_SECONDS} s, or no connection"] += 1
        except (WrongError, OSError, EOFError, ValueError) as error:
            self.failures[f"{what}: {error!r}"] += 1

    async def _exchange(self, case: Case) -> tuple[bytes, bytes]:
        if self._idle and time.monotonic() - self._idle[-1][0] > _IDLE_SECONDS:
            self.close()
        reader, writer = self._idle.pop()[1] if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
        try:
            writer.write(case.head + case.body)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await _read_body(reader, head)
        except BaseException:
            writer.close()
            raise
        self._idle.append((time.monotonic(), (reader, writer)))
        return head, body

    @contextlib.asynccontextmanager
    async def _sent(self, data: bytes, reads: bool = True) -> AsyncIterator[Connection]:
        """A new connection that has sent this. Half of them end in a reset, as a killed process's may."""
        own = socket.socket()
        if self._chance.random() < 0.5:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if not reads:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SMALL_BUFFER_BYTES)
        own.setblocking(False)
        await asyncio.get_running_loop().sock_connect(own, ("127.0.0.1", self._port))
        reader, writer = await asyncio.open_connection(sock=own)
        try:
            if not reads:
                cast(asyncio.Transport, writer.transport).pause_reading()
            writer.write(data)
            yield reader, writer
        finally:
            writer.transport.abort()

    def _start_of(self, case: Case) -> bytes:
        """Less than the request: nothing, some of its headers, or those and some of its body."""
        in_body = len(case.head) + self._chance.randrange(len(case.body))
        return (case.head + case.body)[: self._chance.choice((0, len(case.head) // 2, in_body, in_body))]

    async def _leave_early(self, case: Case) -> bool:
        async with self._sent(self._start_of(case)):
            await asyncio.sleep(self._chance.random() / 10)
        return True

    async def _leave_waiting(self, case: Case) -> bool:
        async with self._sent(case.head + case.body) as (reader, _writer):
            try:
                await asyncio.wait_for(reader.read(1), self._chance.random())
            except asyncio.TimeoutError:
                return True
        return False

    async def _leave_stream(self, _: Case) -> bool:
        case = self._chance.choice(self._streams)
        async with self._sent(case.head + case.body) as (reader, _writer):
            head = await reader.readuntil(b"\r\n\r\n")
            if head[9:12] != b"200":
                judge(case, head, await _read_body(reader, head))
                return False
            for _chunk in range(2):  # a chat's first has only the role
                if b"[DONE]" in await _read_chunk(reader):
                    return False
        return True

    async def _never_read(self, case: Case) -> bool:
        async with self._sent(case.head + case.body, reads=False):
            await asyncio.sleep(self._chance.choice((1, _UNREAD_SECONDS)))
        return True

    async def _fall_silent(self, case: Case) -> bool:
        """Sends no more, and does not close, like a machine that has lost its power. The server has to end it."""
        start = self._start_of(case)
        async with self._sent(start[:-1]) as (reader, writer):
            await asyncio.sleep(self._chance.random())  # so that a refusal may come before the last byte goes
            writer.write(start[-1:])
            try:
                said = await asyncio.wait_for(reader.read(), _SILENT_SECONDS)
            except asyncio.TimeoutError:
                raise WrongError(f"its connection is still open after {_SILENT_SECONDS} s") from None
        if said[9:12] not in (b"", b"408", b"429"):
            raise WrongError(f"half a request is answered with {said[:40]!r}")
        return True
