"""The package as users get it: installed outside the checkout, from the wheel and from a git URL.

No install has a constraints file. Each takes the newest versions that pyproject.toml allows, or the lowest.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from building import ROOT, need, on_x86_linux, run
from packaging.version import Version
from pyarrow import parquet
from ranges import lowest
from servers import serving

import octavo

pytestmark = [pytest.mark.slow, on_x86_linux]
RELEASED = ROOT / "tests/releases/v1"
RECORDED = json.loads((RELEASED / "outputs.json").read_text(encoding="utf-8"))["embedder"]
ITEM = {"question": "Which rivers meet in Lyon?", "context": "Lyon grew up where the Rhône and the Saône meet."}
PREDICT = """
import json, sys, octavo
model = octavo.load(sys.argv[1])
print(json.dumps([octavo.__file__, model.isa, [vector.tolist() for vector in model.predict(json.loads(sys.argv[2]))]]))
"""
EVERY_RELEASED_FILE = """
import octavo
from releases import fixtures
for name, check in fixtures.CHECKS.items():
    check(octavo.load(fixtures.path_of(name)), name)
octavo.Recipe.load("recipe.yaml")
"""
STAND_INS = """
import json, sys
from octavo.integrations.sentence_transformers import SentenceTransformer, SparseEncoder
dense, sparse = SentenceTransformer(sys.argv[1]), SparseEncoder("../v2/splade.octavo")
texts = json.loads(sys.argv[2])
vectors = sparse.encode_document(texts, show_progress_bar=True)
assert sparse.similarity(sparse.encode_query(texts[0]), vectors).shape == (1, len(texts))
assert sparse.decode(sparse.intersection(vectors[0], vectors[0]))
print(json.dumps(dense.encode(texts).tolist()))
"""
ADAPTERS = """
import json, sys
from langchain_core.documents import Document
from llama_index.core.schema import NodeWithScore, TextNode
from octavo.integrations import langchain, llama_index
texts = json.loads(sys.argv[1])
nodes = [NodeWithScore(node=TextNode(text=text)) for text in texts]
documents = langchain.OctavoReranker("reranker.octavo").compress_documents(list(map(Document, texts)), "who?")
print(json.dumps([
    langchain.OctavoEmbeddings("embedder.octavo").embed_documents(texts),
    llama_index.OctavoEmbedding("embedder.octavo").get_text_embedding_batch(texts),
    [document.page_content for document in documents],
    [node.text for node in llama_index.OctavoReranker("reranker.octavo").postprocess_nodes(nodes, query_str="who?")],
]))
"""


class Environment:
    def __init__(self, folder, *requirements, **settings):
        self.folder, self.python = folder, folder / "bin/python"
        run(sys.executable, "-m", "venv", folder)
        self.install(*requirements, **settings)

    def install(self, *requirements, **settings):
        run(self.python, "-m", "pip", "install", "--no-compile", *requirements, cwd=self.folder, **settings)

    def octavo(self, *arguments):
        return run(self.folder / "bin/octavo", *arguments, cwd=self.folder)

    def answer(self, model):
        printed = self.octavo("run", model, "--question", ITEM["question"], "--context", ITEM["context"])
        return json.loads(printed)

    def instruction_set(self, *emulator):
        """The one on which it gave the recorded bits."""
        arguments = "-c", PREDICT, RELEASED / "embedder.octavo", json.dumps(RECORDED["items"])
        source, isa, vectors = json.loads(run(*emulator, self.python, *arguments, cwd=self.folder))
        assert Path(source).is_relative_to(self.folder) and vectors == RECORDED["results"]
        return isa

    def refusal(self, *command):
        done = subprocess.run(list(map(str, command)), cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
        return " ".join(done.stderr.split())

    def compiles_after_its_own_advice(self, source, *pins, **settings):
        command = self.folder / "bin/octavo", "compile", source, "-o", "model.octavo"
        advice = self.refusal(*command).partition("pip install ")[2].strip('"')
        assert advice.startswith("octavo[torch] @ ")
        self.install(advice, *pins, **settings)
        run(*command, cwd=self.folder)
        assert "label" in run(command[0], "run", "model.octavo", "--text", "good", cwd=self.folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built with the lowest build tools. The git URL gets the newest."""
    need("make")
    tools = tmp_path_factory.mktemp("tools") / "lowest.txt"
    tools.write_text("\n".join(lowest("build")))
    run("make", "dist", PIP_CONSTRAINT=tools)
    assert len(list(ROOT.glob("dist/octavo-*.tar.gz"))) == 1
    (built,) = ROOT.glob("dist/*.whl")
    return built


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("wheel"), wheel)


@pytest.fixture(scope="module")
def squad(tmp_path_factory):
    """A real model's file, and the result that it gives with the versions in constraints.txt."""
    path = tmp_path_factory.mktemp("squad") / "squad.octavo"
    model = octavo.compile("distilbert/distilbert-base-cased-distilled-squad")
    model.save(path)
    (result,) = model.predict([ITEM])
    assert "Rhône and the Saône" in result["answer"]
    return path, result


@pytest.fixture(scope="module", params=["newest", "lowest"])
def at_one_end(request, wheel, tmp_path_factory):
    """A plain install at one end of the ranges, and a function that adds extras to it at the same end."""
    if request.param == "lowest" and sys.version_info >= (3, 12):
        pytest.skip("some of the lowest versions have no wheels for this Python")
    pins = lowest if request.param == "lowest" else lambda *_: []
    installed = Environment(tmp_path_factory.mktemp(request.param), wheel, *pins("plain"))
    return installed, lambda *extras: installed.install(f"{wheel}[{','.join(extras)}]", *pins("plain", *extras))


@pytest.mark.hub
def test_a_plain_install_answers_a_question(at_one_end, squad):
    (installed, _), (path, result) = at_one_end, squad
    assert installed.answer(path) == result
    assert "question-answering" in installed.octavo("inspect", path)
    assert "--question" in installed.octavo("run", "--help")
    assert "Missing argument" in installed.refusal(installed.python, "-m", "octavo", "run", "--text", "a")


def test_a_plain_install_gives_the_bits_of_every_released_file(at_one_end):
    run(at_one_end[0].python, "-c", EVERY_RELEASED_FILE, cwd=RELEASED, PYTHONPATH=ROOT / "tests")


@pytest.mark.hub
def test_the_server_answers_a_question(at_one_end, squad):
    (installed, add), (path, result) = at_one_end, squad
    add("serve")
    with serving(path, RELEASED / "embedder.octavo", python=installed.python) as server:
        assert server.post("/run", json={"model": "squad", "inputs": [ITEM]}).json() == [result]
        embedded = server.post("/v1/embeddings", json={"model": "embedder", "input": RECORDED["items"]}).json()
        assert np.array_equal(np.float32([entry["embedding"] for entry in embedded["data"]]), RECORDED["results"])
        assert server.post("/run", json={"inputs": 1}).status_code == 422
        assert "/run" in server.get("/openapi.json").json()["paths"]
        assert server.get("/metrics").is_success and server.get("/docs/files/swagger-ui.css").is_success


def test_the_stand_ins_need_no_pytorch(at_one_end):
    installed, add = at_one_end
    add("sparse")
    found = run(installed.python, "-c", STAND_INS, "embedder.octavo", json.dumps(RECORDED["items"]), cwd=RELEASED)
    assert json.loads(found) == RECORDED["results"]
    assert "no-such-model" in installed.refusal(
        "env", "HF_HUB_OFFLINE=1", installed.python, "-m", "octavo", "run", "someone/no-such-model", "--text", "a"
    )


def test_parquet_ray_and_the_adapters_work(at_one_end, tmp_path):
    (installed, add), texts, vectors = at_one_end, RECORDED["items"], RECORDED["results"]
    add("parquet", "ray", "langchain", "llama-index")
    parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "in.parquet")
    installed.octavo("run", RELEASED / "embedder.octavo", tmp_path / "in.parquet", "-o", "out.parquet", "--ray")
    assert parquet.read_table(installed.folder / "out.parquet")["embedding"].to_pylist() == vectors
    ranked = [texts[entry["index"]] for entry in octavo.load(RELEASED / "reranker.octavo").rank("who?", texts)]
    found = run(installed.python, "-c", ADAPTERS, json.dumps(texts), cwd=RELEASED)
    assert json.loads(found) == [vectors, vectors, ranked, ranked]


def test_the_wheel_is_portable_typed_and_small(wheel, from_wheel):
    assert "manylinux" in wheel.name
    assert {"octavo/py.typed", "octavo/_core.pyi"} <= set(zipfile.ZipFile(wheel).namelist())
    libraries = Path(sysconfig.get_path("purelib", vars={"base": from_wheel.folder}))
    assert 10e6 < sum(file.stat().st_size for file in libraries.rglob("*") if file.is_file()) < 200e6
    assert from_wheel.instruction_set()


@pytest.mark.parametrize(("cpu", "isa"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_the_wheel_runs_on_an_older_cpu(from_wheel, cpu, isa, monkeypatch):
    need("qemu-x86_64")
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # which would make NumPy take it for another
    assert from_wheel.instruction_set("qemu-x86_64", "-cpu", cpu) == isa
    forced = "env", "OCTAVO_ISA=avx512vnni", "qemu-x86_64", "-cpu", cpu, from_wheel.python, "-m", "octavo"
    assert "this CPU lacks" in from_wheel.refusal(*forced, "run", RELEASED / "embedder.octavo", "--text", "a")


def test_the_wheel_compiles_with_the_extra_that_it_names(wheel, folders, tmp_path):
    Environment(tmp_path, wheel).compiles_after_its_own_advice(folders.folder("classifier"), *lowest("torch"))


@pytest.mark.hub
def test_a_git_url_builds_with_clang_answers_and_compiles(folders, squad, tmp_path):
    need("git", "clang++")
    for name in run("git", "ls-files").splitlines():  # as they are now, committed or not
        if (ROOT / name).exists():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Copy"],
    ):
        run("git", *command, cwd=tmp_path / "source")
    settings = {"CXX": "clang++", "SKBUILD_CMAKE_DEFINE": "OCTAVO_WERROR=ON;OCTAVO_QUICK=ON"}
    installed = Environment(tmp_path / "venv", f"git+{(tmp_path / 'source').as_uri()}", **settings)
    assert installed.instruction_set()
    path, result = squad
    assert installed.answer(path) == result
    # Only torch is held to the version that is installed here, since the newest may be a CUDA build of gigabytes.
    torch = f"torch=={Version(metadata.version('torch')).public}"
    installed.compiles_after_its_own_advice(folders.folder("classifier"), torch, **settings)
