"""Large bodies, texts and answers are refused before they are built, or handled where the event loop keeps turning."""

import contextlib
import json
import threading
from unittest import mock

import msgspec
import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

from octavo.model import entry_of
from octavo.server import bodies, service
from octavo.server.app import make_app
from octavo.server.limits import Limits
from octavo.server.outline import outline_of

STRINGS = st.text('"\\[]{}tfnu,é\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(STRINGS, inner, max_size=4),
)


def measured(value):
    if not isinstance(value, list | dict):
        return 0, int(type(value) not in (int, float))
    parts = [measured(part) for part in ([*value, *value.values()] if isinstance(value, dict) else value)]
    return 1 + max((depth for depth, _ in parts), default=0), 1 + sum(count for _, count in parts)


@given(VALUES, st.booleans())
def test_an_outline_is_that_of_the_parsed_value(value, escapes):
    assert outline_of(json.dumps(value, ensure_ascii=escapes).encode()) == measured(value)


@contextlib.contextmanager
def client_of(model, **limits):
    with contextlib.closing(service.Service({"model": model}, Limits(**limits))) as served:
        yield TestClient(make_app(served, None))


def test_a_wide_body_is_refused_unparsed_on_every_route(embedder):
    lists = {"inputs": [[]] * 70_000}
    keys = {"inputs": "a", "parameters": dict.fromkeys(map(str, range(70_000)), 1)}
    with client_of(embedder) as client, mock.patch.object(msgspec.json, "decode") as decode:
        for path, operations in client.get("/openapi.json").json()["paths"].items():
            for body in (lists, keys) if "post" in operations else ():
                assert "too many for the limit" in client.post(path, json=body).text
    decode.assert_not_called()


def test_large_json_is_read_and_written_off_the_event_loop(embedder, monkeypatch):
    threads = []

    def noting(function):
        def noted(*arguments):
            threads.append(threading.current_thread().name.startswith("octavo json"))
            return function(*arguments)

        return noted

    monkeypatch.setattr(bodies, "_parse", noting(bodies._parse))
    monkeypatch.setattr(service, "reply", noting(service.reply))
    with client_of(embedder) as client:
        for inputs in ("a " * 60_000, ["a"] * 200):
            client.post("/embed", json={"inputs": inputs}).raise_for_status()
    assert threads == [True, False, False, True]


def test_a_long_text_is_tokenized_by_the_call_that_releases_the_gil(folders):
    model = folders.compiled("tagger")
    tokenizer = entry_of(model).text_predictor.task.tokenizer
    with client_of(model) as client, mock.patch.object(tokenizer, "backend", wraps=tokenizer.backend) as backend:
        client.post("/", json={"inputs": ["a" * 20_000, "a cat"]}).raise_for_status()
    assert [call.args for call in backend.encode_batch.call_args_list] == [(["a" * 20_000],)]


@pytest.mark.parametrize(
    ("kind", "inputs", "options"),
    [
        ("masked", ["[MASK] " * 3], {"top_k": None}),
        ("masked", ["a [MASK]"] * 9, {"return_sequence": True}),
        ("tagger", ["the dog ran to paris. " * 40], {}),
        ("classifier", ["a"] * 50, {"top_k": None}),
    ],
    ids=range(4),
)
def test_an_answer_may_fill_its_limit_and_not_pass_it(folders, kind, inputs, options):
    model, body = folders.compiled(kind), {"inputs": inputs, "options": options}
    size = len(json.dumps(model.predict(inputs, **options), separators=(",", ":"), ensure_ascii=False).encode())
    with client_of(model, max_answer_bytes=size) as client:
        assert len(client.post("/run", json=body).raise_for_status().content) == size
    with client_of(model, max_answer_bytes=size * 9 // 10) as client:
        refused = client.post("/run", json=body)
    assert refused.status_code == 422 and "the answer would be over the limit" in refused.json()["error"]


def test_masked_words_that_cannot_fit_are_never_spelled(folders):
    model = folders.compiled("masked")
    with (
        client_of(model, max_answer_bytes=20_000) as client,
        mock.patch.object(entry_of(model).text_predictor.task.tokenizer, "decode") as decode,
    ):
        assert client.post("/run", json={"inputs": ["[MASK] " * 20], "options": {"top_k": None}}).status_code == 422
    decode.assert_not_called()
