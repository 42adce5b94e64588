"""scripts/install_torch.py, in an environment with no torch, against indexes on loopback."""

import functools
import http.server
import os
import socket
import subprocess
import sys
import threading
import venv
import zipfile
from importlib import metadata

import pytest
from building import ROOT
from ranges import TESTED

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it has nothing to do")
VERSION = f"{TESTED['torch']}+cpu"


@pytest.fixture
def install(tmp_path):
    """Runs the script, and returns what it said and the torch that it left."""
    venv.create(tmp_path / "venv")
    pip = metadata.distribution("pip").locate_file("pip")  # importing it would break setuptools for later tests
    (tmp_path / "pip").symlink_to(pip)
    bare = {"PYTHONPATH": str(tmp_path), "PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1"}

    def run(port):
        command = tmp_path / "venv/bin/python", ROOT / "scripts/install_torch.py", "--quiet"
        settings = bare | {"TORCH_INDEX_URL": f"http://127.0.0.1:{port}"}
        done = subprocess.run(command, env=settings, capture_output=True, text=True, check=True, timeout=60)
        return done.stderr, [path.name for path in tmp_path.glob("venv/lib/*/site-packages/torch-*")]

    return run


def test_it_takes_the_tested_version_from_an_index_that_answers(install, tmp_path):
    (tmp_path / "index/torch").mkdir(parents=True)
    for version in (VERSION, "99.0+cpu"):
        with zipfile.ZipFile(tmp_path / f"index/torch/torch-{version}-py3-none-any.whl", "w") as wheel:
            about = f"torch-{version}.dist-info"
            wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{about}/RECORD", "")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        found = install(index.server_port)
        index.shutdown()
    assert found == ("", [f"torch-{VERSION}.dist-info"])


def test_it_leaves_torch_to_pip_if_the_index_never_answers(install):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        said, found = install(silent.getsockname()[1])
    assert "may bring CUDA" in said and not found
