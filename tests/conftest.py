import io
import os
import sys
import warnings

import hypothesis
import pytest
import tiny
import torch
import transformers

import octavo
from octavo import _core
from octavo.cli import main

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.register_profile("long", deadline=None, database=None, max_examples=1500)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
transformers.utils.logging.disable_progress_bar()
torch.set_num_threads(1)  # its spinning workers would only slow tiny models down


@pytest.fixture(scope="session", params=_core.instruction_sets(), ids=lambda entry: entry[0])
def isa(request):
    name, usable = request.param
    if not usable:
        pytest.skip(f"this CPU lacks {name}")
    return name


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return tiny.Folders(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def embedder_file(folders):
    return folders.compiled_file("embedder")


@pytest.fixture(scope="session")
def embedder(embedder_file):
    return octavo.load(embedder_file)


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*arguments, status=0, stdin=""):
        monkeypatch.setattr(sys, "argv", ["octavo", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as stopped, warnings.catch_warnings():
            main()
        captured = capsys.readouterr()
        assert (stopped.value.code or 0) == status, captured.err
        return captured

    return run
