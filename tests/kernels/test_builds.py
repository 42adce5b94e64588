"""Checks of the native build that the running CPU alone cannot make."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from octavo.runtime.cpu import usable_isas

ROOT = Path(__file__).parents[2]
ON_EMULATED_CORE = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("octavo._core", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
sys.exit(pytest.main(sys.argv[2:]))
"""

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 kernels")


def run(*command):
    tools = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(list(map(str, command)), cwd=ROOT, env=os.environ | tools, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.skipif("avx512vnni" in usable_isas(), reason="this CPU runs the real AVX-512 kernels")
@pytest.mark.skipif(
    "avx2" not in usable_isas() or not Path("/usr/include/simde").is_dir(),
    reason="emulating avx512vnni needs AVX2 and SIMDe's headers (libsimde-dev)",
)
def test_the_avx512_kernels_pass_the_kernel_tests_under_emulation():
    build, nanobind = ROOT / "build/emulated", run(sys.executable, "-m", "nanobind", "--cmake_dir").strip()
    settings = ["-DOCTAVO_EMULATE_AVX512=ON", f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind}"]
    run("cmake", "-B", build, "-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_FLAGS_RELEASE=-O1", *settings)
    run("cmake", "--build", build)
    (core,) = build.glob("_core*.so")
    printed = run(
        sys.executable,
        "-c",
        ON_EMULATED_CORE,
        core,
        "-q",
        "tests/kernels",
        "tests/sparse/test_kernels.py",
        "-k",
        "avx512vnni",
    )
    assert " passed" in printed and "skipped" not in printed


@pytest.mark.skipif(not (shutil.which("c++") and shutil.which("nm")), reason="needs a compiler and binutils")
@pytest.mark.parametrize("unit", ["avx2", "avx512vnni"])
def test_a_vector_unit_has_no_shared_or_start_up_function_that_an_older_cpu_could_reach(unit, tmp_path):
    # Unoptimized, so that every inline function it uses is emitted.
    run(
        "c++",
        "-std=c++17",
        "-O0",
        "-w",
        "-march=icelake-server",
        "-Inative",
        "-c",
        f"native/isa/{unit}.cpp",
        "-o",
        tmp_path / "unit.o",
    )
    symbols = [line.split(maxsplit=2) for line in run("nm", "-C", "--defined-only", tmp_path / "unit.o").splitlines()]
    assert any("Kernels" in name for _, _, name in symbols)
    assert [name for _, kind, name in symbols if kind in "TW" or name.startswith("_GLOBAL__sub_I")] == []
