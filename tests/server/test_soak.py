"""The soak's requests are answered rightly, and each of its checks can fail. The soak itself is a benchmark."""

import asyncio
import dataclasses
import json

import numpy as np
import pytest
from servers import serving

import octavo
from benchmarks.serving import soak
from benchmarks.serving.soak_cases import make_cases
from benchmarks.serving.soak_clients import BUSY, WrongError, judge
from benchmarks.serving.soak_models import write_models
from benchmarks.serving.soak_server import Sample


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("soak"), small=True)


@pytest.fixture(scope="module")
def cases(files):
    return make_cases({name: octavo.load(file, 1) for name, file in files.items()}, rounds=2)


def test_every_task_is_answered_rightly_at_once_and_another_answer_would_be_found(files, cases):
    first, second = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    pairs = [(one, other) for one, other in zip(first, second, strict=True) if one.status == 200]
    swapped = [dataclasses.replace(one, expected=other.expected) for one, other in pairs]
    with serving(*files.values(), "--threads", 1) as server:
        assert asyncio.run(soak.one_pass(server.base_url.port, cases)) == []
        failures = asyncio.run(soak.one_pass(server.base_url.port, swapped))
    assert sorted(failures) == sorted(f"{case.kind}: WrongError('the answer is wrong')" for case in swapped)


def test_only_the_same_bits_and_whole_refusals_pass(cases):
    case, stream = (next(case for case in cases if case.kind == kind) for kind in ("queries", "chat, streamed"))
    busy, refusal = b"HTTP/1.1 429 \r\nretry-after: 1\r\n", b'{"error": "overloaded", "error_type": "overloaded"}'
    assert judge(case, busy, refusal) == BUSY
    nearly = np.float32(case.expected)
    nearly[0, 0] = np.nextafter(nearly[0, 0], np.float32(2))
    for wrong in (
        (case, b"HTTP/1.1 200 ", json.dumps(nearly.tolist()).encode()),
        (case, b"HTTP/1.1 500 ", refusal),
        (case, b"HTTP/1.1 422 ", refusal),
        (case, b"HTTP/1.1 429 ", refusal),
        (case, busy, b"Too many"),
        (stream, busy, refusal),  # which is not in OpenAI's shape
        (stream, b"HTTP/1.1 200 ", b'data: {"error": {"message": "cut short"}}\n\n'),
    ):
        with pytest.raises(WrongError):
            judge(*wrong)


def test_whatever_grows_is_a_leak():
    rest = Sample(resident=500, private=200, threads=60, files=9, cpu_seconds=0)
    filling = [rest._replace(private=min(200 + 10 * second, 300), files=600) for second in range(100)]
    assert not list(soak.leaks(rest, filling, rest))
    leaking = [rest._replace(private=200 + second / 5) for second in range(100)]
    assert list(soak.leaks(rest, leaking, rest._replace(threads=61, files=10))) == [
        "private memory grew from 207 MB to 217 MB",
        "60 threads became 61",
        "9 open files became 10",
    ]
