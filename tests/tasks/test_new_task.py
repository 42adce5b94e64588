"""The task that CONTRIBUTING.md shows needs only its class and its line in the table."""

import contextlib
import re

import numpy as np
import pytest
import tiny
from building import ROOT
from checks import as_lines, assert_close, from_lines, run_torch
from fastapi.testclient import TestClient

import octavo
from octavo.server.app import make_app
from octavo.server.limits import Limits
from octavo.server.service import Service
from octavo.tasks.registry import TASKS


@pytest.fixture
def task(monkeypatch):
    (code,) = re.findall(r"## A task.*?```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    monkeypatch.setitem(TASKS, names["TokenEmbedding"].name, names["TokenEmbedding"])
    return names["TokenEmbedding"].name


def test_the_guides_task_works_everywhere(task, folders, cli, tmp_path):
    source, file, texts = folders.folder("base"), tmp_path / "tokens.octavo", tiny.TEXTS[:3]
    cli("compile", source, "--task", task, "--recipe", "float", "-o", file)
    model = octavo.load(file)
    vectors = model.predict(texts)
    for text, found in zip(texts, vectors, strict=True):
        assert_close(found, run_torch(tiny.model(), {"input_ids": np.array([model.tokenizer.encode(text).ids])})[0][0])

    (tmp_path / "in.jsonl").write_text(as_lines({"text": text} for text in texts))
    cli("run", file, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    assert [row["vectors"] for row in from_lines((tmp_path / "out.jsonl").read_text())] == vectors
    assert octavo.compare(source, model, texts).sqnr > 60
    with contextlib.closing(Service({"tokens": model}, Limits())) as service:
        client = TestClient(make_app(service, None))
        assert client.post("/run", json={"inputs": texts}).json() == vectors
