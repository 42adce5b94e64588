"""What must hold on every system. These tests need no PyTorch, so they also run on each wheel, and under Wine."""

import subprocess
import sys

import pytest


class Command:
    """The real `octavo` command, with pipes for its streams, as in a script."""

    def start(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-m", "octavo", *map(str, arguments)], **pipes)

    def __call__(self, *arguments, stdin="", status=0):
        with self.start(*arguments) as process:
            printed, messages = process.communicate(stdin.encode(), timeout=300)
        assert process.returncode == status and b"Traceback" not in messages, messages
        return (messages if status else printed).decode()


@pytest.fixture
def command():
    return Command()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, which has the cache too. Its name is outside Windows' usual code pages."""
    (place := tmp_path / "Zoë's 模型 [1]").mkdir()
    monkeypatch.chdir(place)
    monkeypatch.setenv("OCTAVO_CACHE", str(place / "cache"))
    return place
