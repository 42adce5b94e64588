"""Loading by a folder or by a name, with a hub of our own on the loopback address."""

import contextlib
import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import octavo
from octavo.loading import compiled_cache

_LOAD = """
import sys, octavo
print(octavo.load(sys.argv[1]).predict(["the cat"])[0].tolist(), "torch" in sys.modules, sep="\\n")
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def compiles(monkeypatch, embedder):
    """The sources that were compiled. Each gives the one small model, after a while."""
    sources = []

    def compile(origin, order):
        sources.append(origin.name)
        time.sleep(0.05)
        return embedder

    monkeypatch.setattr(compiled_cache, "_compile", compile)
    return sources


@pytest.fixture
def folder(folders, tmp_path):
    return shutil.copytree(folders.folder("embedder"), tmp_path / "model")


def test_a_folder_is_compiled_once_for_each_revision_and_recipe(folder, compiles, cli):
    threads = [threading.Thread(target=octavo.load, args=[folder]) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    cli("run", folder, "--text", "the cat"), octavo.load(folder, recipe="int8")
    assert len(compiles) == 1
    octavo.load(folder, recipe="float")
    os.utime(folder / "1_Pooling/config.json", (1, 1))
    octavo.load(folder), octavo.load(folder)
    assert (len(compiles), len(compiled_cache.listing())) == (3, 2)  # the older revision has gone

    for file in compiled_cache.listing():
        file.write_bytes(file.read_bytes()[:-9])
    octavo.load(folder)
    assert len(compiles) == 4
    assert len(json.loads(cli("cache", "--json").out)["compiled"]) == 2
    cli("cache", "clear")
    assert not compiled_cache.listing()


def test_with_no_cache_it_is_compiled_at_each_start(folder, compiles, tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_CACHE", str(folder / "config.json"))
    with pytest.warns(UserWarning, match="compiled at each start"):
        assert octavo.load(folder).dimension == 48


def test_a_change_behind_a_link_is_seen(folder, compiles, tmp_path):
    (folder / "1_Pooling").rename(real := tmp_path / "real")
    (folder / "1_Pooling").symlink_to(real), (real / "loop").symlink_to(folder)
    octavo.load(folder), octavo.load(folder)
    os.utime(real / "config.json", (1, 1))
    octavo.load(folder)
    assert len(compiles) == 2


def test_a_compiled_file_that_is_older_than_its_source_is_reported(folder, embedder):
    embedder.save(folder / "model.octavo")
    os.utime(folder / "model.safetensors", (time.time() + 60,) * 2)
    with pytest.warns(UserWarning, match="model.safetensors is newer"):
        octavo.load(folder)


def test_a_compiled_file_in_a_folder_is_used_as_it_is(folder, folders, compiles):
    shutil.copy(folders.compiled_file("reranker"), folder / "a.octavo")
    assert octavo.load(folder).task == "rerank" and not compiles
    assert octavo.load(folder, task="embedding").task == "embedding" and len(compiles) == 1
    shutil.copy(folder / "a.octavo", folder / "b.octavo")
    for message, source, options in (
        ("several compiled files", folder, {}),
        ("compiled already, with the recipe 'int8'", folder / "a.octavo", {"recipe": "int4"}),
        ("there is no file", "org/absent.octavo", {}),
        ("there is no file", folder / "absent", {}),
        ("has no .octavo file, and no config.json", folder.parent, {}),
    ):
        with pytest.raises(octavo.OctavoError, match=message):
            octavo.load(source, **options)


@contextlib.contextmanager
def hub(root):
    """Serves each folder of `root` as a repository. Its commit is a digest of its files."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
            folder = root.joinpath(*path[:2])
            files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
            commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
            body = files.get("/".join(path[4:]))
            if self.path.startswith("/api/") and path[2:3] in ([], ["revision"]):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "/".join(path[:2]), "sha": commit, "siblings": siblings}).encode()
            self.send_response(404 if body is None else 200)
            headers = {"X-Repo-Commit": commit, "Content-Length": len(body or b"")}
            headers |= {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": hashlib.sha1(body).hexdigest()}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def start(name, address, root):
    """Loads a model in a new process. The function that it returns gives a vector, and whether PyTorch was needed."""
    settings = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    settings |= {"HF_ENDPOINT": address, "HF_HOME": str(root / "home"), "HF_HUB_CACHE": str(root / "home/hub")}
    process = subprocess.Popen([sys.executable, "-c", _LOAD, name], env=settings, stdout=subprocess.PIPE, text=True)

    def result():
        vector, has_torch = process.communicate()[0].splitlines()
        return json.loads(vector), has_torch == "True"

    return result


def test_a_repository_s_compiled_file_needs_no_pytorch_or_network(embedder, embedder_file, tmp_path):
    (tmp_path / "org/ready").mkdir(parents=True)
    shutil.copy(embedder_file, tmp_path / "org/ready/any.octavo")
    expected = embedder.predict(["the cat"])[0].tolist(), False
    with hub(tmp_path) as address:
        assert start("org/ready", address, tmp_path)() == expected
    assert start("org/ready", address, tmp_path)() == expected


@pytest.mark.slow
@pytest.mark.slow
def test_a_name_is_compiled_by_one_process_and_again_for_a_new_revision(folders, embedder, tmp_path):
    folder = shutil.copytree(folders.folder("embedder"), tmp_path / "org/small")
    with hub(tmp_path) as address:
        first = [result() for result in [start("org/small", address, tmp_path) for _ in range(3)]]
        assert sorted(has_torch for _, has_torch in first) == [False, False, True]
        np.testing.assert_array_equal([vector for vector, _ in first], embedder.predict(["the cat"] * 3))
        Path(folder, "1_Pooling/config.json").write_text('{"embedding_dimension": 48, "pooling_mode": "max"}')
        changed, was_compiled = start("org/small", address, tmp_path)()
        assert was_compiled and changed != first[0][0]
    shutil.rmtree(tmp_path / "home")
    assert start("org/small", address, tmp_path)() == (changed, False)
