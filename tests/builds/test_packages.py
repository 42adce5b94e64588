"""The package as users get it: installed outside the checkout, from the wheel and from a git URL."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from building import ROOT, need, on_x86_linux, run

pytestmark = [pytest.mark.slow, on_x86_linux]
RELEASED = ROOT / "tests/releases/v1"
RECORDED = json.loads((RELEASED / "outputs.json").read_text(encoding="utf-8"))["embedder"]
PREDICT = """
import json, sys, octavo
model = octavo.load(sys.argv[1])
print(json.dumps([octavo.__file__, model.isa, [vector.tolist() for vector in model.predict(json.loads(sys.argv[2]))]]))
"""


class Environment:
    def __init__(self, folder, requirement, *options, **settings):
        self.folder, self.python = folder, folder / "bin/python"
        run(sys.executable, "-m", "venv", folder)
        self.install(requirement, *options, **settings)

    def install(self, *arguments, **settings):
        run(
            self.python,
            "-m",
            "pip",
            "install",
            "--no-compile",
            "-c",
            ROOT / "constraints.txt",
            *arguments,
            cwd=self.folder,
            **settings,
        )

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

    def compiles_after_its_own_advice(self, source, **settings):
        command = self.folder / "bin/octavo", "compile", source, "-o", "model.octavo"
        advice = self.refusal(*command).partition("pip install ")[2].strip("'")
        assert advice.startswith("octavo[torch] @ ")
        self.install(advice, **settings)
        run(*command, cwd=self.folder)
        assert "label" in run(command[0], "run", "model.octavo", "--text", "good", cwd=self.folder)


@pytest.fixture(scope="module")
def wheel():
    need("make")
    run("make", "dist")
    assert len(list(ROOT.glob("dist/octavo-*.tar.gz"))) == 1
    (built,) = ROOT.glob("dist/*.whl")
    return built


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("wheel"), wheel)


def test_the_wheel_is_portable_typed_and_small(wheel, from_wheel):
    assert "manylinux" in wheel.name
    assert {"octavo/py.typed", "octavo/_core.pyi"} <= set(zipfile.ZipFile(wheel).namelist())
    libraries = Path(sysconfig.get_path("purelib", vars={"base": from_wheel.folder}))
    assert 10e6 < sum(file.stat().st_size for file in libraries.rglob("*") if file.is_file()) < 200e6
    assert from_wheel.instruction_set()


@pytest.mark.parametrize(("cpu", "isa"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_the_wheel_runs_on_an_older_cpu(from_wheel, cpu, isa):
    need("qemu-x86_64")
    assert from_wheel.instruction_set("qemu-x86_64", "-cpu", cpu) == isa
    forced = "env", "OCTAVO_ISA=avx512vnni", "qemu-x86_64", "-cpu", cpu, from_wheel.python, "-m", "octavo"
    assert "this CPU lacks" in from_wheel.refusal(*forced, "run", RELEASED / "embedder.octavo", "--text", "a")


def test_the_wheel_compiles_with_the_extra_that_it_names(wheel, folders, tmp_path):
    Environment(tmp_path, wheel).compiles_after_its_own_advice(folders.folder("classifier"))


def test_a_git_url_builds_with_clang_runs_and_compiles(folders, tmp_path):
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
    settings = {"CXX": "clang++", "SKBUILD_CMAKE_DEFINE": "OCTAVO_WERROR=ON"}
    installed = Environment(tmp_path / "venv", f"git+{(tmp_path / 'source').as_uri()}", **settings)
    assert installed.instruction_set()
    installed.compiles_after_its_own_advice(folders.folder("classifier"), **settings)
