"""Other builds of the native core, under build/, and running Python on them."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CROSS = ROOT / "tests/builds/cross"  # toolchains for other systems
_ON_CORE = """
import importlib.util, runpy, sys
spec = importlib.util.spec_from_file_location("octavo._core", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
del sys.argv[:2]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""

on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"
)


def need(*programs):
    """CI installs them all, so there a missing one is a failure."""
    for program in programs:
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program}")


def run(*command, cwd=ROOT, seconds=None, **environment):
    tools = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    settings = os.environ | tools | {name: str(value) for name, value in environment.items()}
    streams = {"input": "", "capture_output": True, "text": True, "errors": "replace"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=settings, timeout=seconds, **streams)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def build(name, *targets, **settings):
    """Unoptimized unless told otherwise, which is several times quicker to compile."""
    folder, nanobind = ROOT / "build" / name, run(sys.executable, "-m", "nanobind", "--cmake_dir").strip()
    usual = {
        "CMAKE_BUILD_TYPE": "Debug",
        "CMAKE_CXX_FLAGS_DEBUG": "-g1",
        "OCTAVO_WERROR": "ON",
        "OCTAVO_NATIVE_TESTS": "ON",
    }
    usual |= {"Python_EXECUTABLE": sys.executable, "nanobind_DIR": nanobind}
    run("cmake", "-B", folder, "-GNinja", *(f"-D{key}={value}" for key, value in (usual | settings).items()))
    run("cmake", "--build", folder, "--parallel", len(os.sched_getaffinity(0)), "--", *targets)
    return folder


def from_conda_forge(subdir, *packages):
    """A folder with these packages, built for some system. Debian has no micromamba, so .ci/run cannot install it."""
    folder = ROOT / "build" / "-".join([subdir, *packages]).replace("=", "")
    if not any(folder.glob("conda-meta/*.json")):
        if not shutil.which("micromamba"):
            pytest.skip("needs micromamba")
        options = "--yes", "--prefix", folder, "--platform", subdir, "--override-channels", "--channel", "conda-forge"
        run("micromamba", "create", *options, *packages)
    return folder


def with_same_bits(*command, **environment):
    """The instruction sets on which native/tests ran. It fails if any of them differs."""
    lines = run(*command, **environment).splitlines()
    return [line.partition(":")[0] for line in lines if line.endswith(": same bits")]


def run_on_core(folder, module, *arguments, **environment):
    (core,) = folder.glob("_core*.so")
    return run(sys.executable, "-c", _ON_CORE, core, module, *arguments, PYTHONPATH=ROOT / "tests", **environment)
