import gc
import io
import os
import sys
import warnings

import hypothesis
import pytest

import octavo
from octavo import _core
from octavo.cli import main

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.register_profile("long", deadline=None, database=None, max_examples=1500)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

# Importing PyTorch and tracing with it make millions of objects, which the default threshold of 700 scans many times.
gc.set_threshold(100_000)

# The folders that run first and last. Long tests go early so that no worker is left with one while the other idles.
FIRST = ("real_models", "jobs", "fuzz", "interchange", "compiling", "debugging")
LAST = ("runtime", "releases", "kernels", "formats", "graph")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would put the files with the fewest tests last, however long


def pytest_make_parametrize_id(val, argname):
    """Keeps bytes out of tests' names. An archive's hold the time, and xdist's workers must agree on every name."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate((*FIRST, None, *LAST))}
    items.sort(key=lambda item: places.get(item.path.parent.name, places[None]))


@pytest.fixture(scope="session", autouse=True)
def _libraries():
    """Sets up PyTorch and transformers. They are imported here so that xdist's controller starts without them."""
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(1)  # its spinning workers would only slow tiny models down
    gc.freeze()  # what is imported stays, so later collections need not scan it


@pytest.fixture(autouse=True)
def _real_models_are_freed(request):
    """Collects after each test of a real model, whose weights are too large to wait for the threshold."""
    yield
    if request.node.get_closest_marker("hub"):
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def private_weight_cache(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's own cache."""
    os.environ["OCTAVO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("OCTAVO_CACHE_GB", None)


@pytest.fixture(scope="session", params=_core.instruction_sets(), ids=lambda entry: entry[0])
def isa(request):
    name, usable = request.param
    if not usable:
        pytest.skip(f"this CPU lacks {name}")
    return name


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    import tiny

    return tiny.Folders(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def searchers(tmp_path_factory):
    import tiny_search

    return tiny_search.Folders(tmp_path_factory.mktemp("search"))


@pytest.fixture(scope="session")
def generators(tmp_path_factory):
    import tiny_generators

    return tiny_generators.Folders(tmp_path_factory.mktemp("generators"))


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
