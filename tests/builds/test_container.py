"""The Dockerfile's steps, run as a script. That takes this machine's Python for the base images', and no container."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from building import ROOT, on_x86_linux, run

import octavo

pytestmark = [pytest.mark.slow, on_x86_linux]
HOME = "/opt/octavo"  # all that the Dockerfile writes is under it


class Image:
    """The last stage's files and settings, with `home` for HOME. Earlier stages are moved aside, as if gone."""

    def __init__(self, folder, **build_arguments):
        from dockerfile_parse import DockerfileParser

        self.folder, self.home, self.arguments, self.stage = folder, folder / "home", build_arguments, None
        (folder / "base").mkdir()
        (folder / "base/python").symlink_to(Path(sys.executable).resolve())
        with (ROOT / "Dockerfile").open("rb") as file:
            for step in DockerfileParser(fileobj=file).structure:
                value = step["value"].replace(HOME, str(self.home)).replace("/tmp/octavo", str(folder / "cache"))
                getattr(self, f"_{step['instruction'].lower()}")(value)

    def _from(self, value):
        if self.stage:
            self.home.rename(self.folder / self.stage)
        self.stage, self.workdir, self.user = value.split()[-1], self.home, "root"
        self.home.mkdir()
        others = [place for place in os.get_exec_path() if not place.startswith(sys.prefix)]
        self.environment = {"PATH": os.pathsep.join([str(self.folder / "base"), *others])}

    def _arg(self, value):
        name, _, default = value.partition("=")
        self.environment[name] = self.arguments.get(name, default)

    def _env(self, value):
        self.environment |= dict(pair.split("=") for pair in value.replace("$PATH", self.environment["PATH"]).split())

    def _workdir(self, value):
        self.workdir = Path(value)
        self.workdir.mkdir()

    def _copy(self, value):
        *sources, target = value.split()
        if sources[0].startswith("--from="):
            paths = [self.folder / sources[0].removeprefix("--from=") / Path(sources[1]).relative_to(self.home)]
        else:
            assert {f"!{source}" for source in sources} <= set((ROOT / ".dockerignore").read_text().split())
            paths = [ROOT / source for source in sources]
        for path in paths:
            if path.is_dir():
                shutil.copytree(path, self.workdir / target, symlinks=True)
            else:
                shutil.copy(path, self.workdir / target)

    def _run(self, value):
        run("sh", "-c", value, cwd=self.workdir, SKBUILD_CMAKE_DEFINE="OCTAVO_QUICK=ON", **self.environment)

    def _user(self, value):
        self.user = value

    def _healthcheck(self, value):
        self.health_check = ["sh", "-c", value.partition("CMD")[2]]

    def _entrypoint(self, value):
        self.entry_point = json.loads(value)

    def _comment(self, _):
        pass

    _expose = _comment


def test_the_image_serves_its_model_without_pytorch_reports_its_health_and_stops(folders, tmp_path):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the image has Python 3.11")
    image = Image(tmp_path, MODEL=folders.folder("embedder"))
    assert int(image.user.split(":")[0]) > 0
    files = [path for path in image.home.rglob("*") if not path.is_symlink()]
    assert all(path.stat().st_mode & 0o004 for path in files)  # for that user to read
    assert "torch" not in {path.name for path in files if path.parent.name == "site-packages"}
    assert sum(path.stat().st_size for path in files) < 300e6

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    inside = {"env": image.environment | {"PORT": str(port)}, "cwd": image.home, "stderr": subprocess.PIPE}
    assert subprocess.run(image.health_check, **inside).returncode == 1
    with subprocess.Popen([*image.entry_point, "--host", "127.0.0.1", "--api-key", "a key"], **inside) as server:
        try:
            assert b"embedder (embedding)" in server.stderr.readline()
            assert subprocess.run(image.health_check, **inside).returncode == 0
            headers = {"Authorization": "Bearer a key"}
            answer = httpx.post(
                f"http://127.0.0.1:{port}/embed", json={"inputs": ["a cat"]}, headers=headers, trust_env=False
            )
            expected = octavo.load(image.home / "models/embedder.octavo").predict(["a cat"])
            assert np.array_equal(np.float32(answer.json()), expected)
        finally:
            server.terminate()
        assert server.wait(60) == 0
