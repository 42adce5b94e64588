"""On Windows, a pipe has the old code page, and no shell has expanded the arguments."""

import json
from pathlib import Path

import numpy as np
import pytest
from releases.fixtures import V1, V2

import octavo

EMBEDDER, LLAMA = V1 / "embedder.octavo", V2 / "llama.octavo"


@pytest.mark.parametrize("text", ["北京 🙂 é", "*", "~", "%PATH% $PATH", "wh??"])
def test_an_argument_stays_as_it_was_typed(command, text):
    Path("what").touch()
    found = json.loads(command("run", EMBEDDER, "--text", text))["embedding"]
    assert np.array_equal(np.float32(found), octavo.load(EMBEDDER).predict([text])[0])


def test_a_chat_through_pipes_is_in_utf_8(command):
    (expected,) = octavo.load(LLAMA).generate([[{"role": "user", "content": "北京 é"}]], max_new_tokens=12)
    assert not expected["text"].isascii()
    printed = command("chat", LLAMA, "--max-new-tokens", 12, stdin="北京 é\n")
    assert printed.splitlines() == f"{expected['text']}\n".splitlines()


def test_a_report_and_an_error_can_name_any_path(command, folder):
    assert folder.name in command("cache")
    assert "模型.octavo" in command("inspect", "模型.octavo", status=2)


def test_text_that_the_chosen_encoding_lacks_is_escaped(command, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "Zo\\xeb" in command("cache")


def test_a_reader_that_stops_early_is_no_failure(command):
    Path("in.txt").write_text("a cat\n" * 2000)
    with command.start("run", EMBEDDER, "in.txt") as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
