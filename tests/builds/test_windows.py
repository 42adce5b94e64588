"""The extension for Windows on x86, built with Clang and run under Wine."""

import re
import shutil
import sys
from importlib import metadata

import pytest
from building import CROSS, ROOT, build, from_conda_forge, need, on_x86_linux, run, with_same_bits
from ranges import PYPROJECT

from octavo.runtime.cpu import usable_isas

pytestmark = [pytest.mark.slow, on_x86_linux]
BUILT_FOR, RUN_ON = "3.12", "3.14"  # the two ends of what one wheel serves
# Wine's desktop would otherwise be started by some child, and hold that one's pipes open.
PYTEST = "import ctypes, sys, pytest; ctypes.windll.user32.GetDesktopWindow(); sys.exit(pytest.main())"


@pytest.fixture(scope="module")
def built():
    need("clang++", "ld.lld", "x86_64-w64-mingw32-g++-posix")
    python = from_conda_forge("win-64", f"python={BUILT_FOR}")
    return build(
        "windows", CMAKE_BUILD_TYPE="Release", CMAKE_TOOLCHAIN_FILE=CROSS / "windows.cmake", FOREIGN_PYTHON=python
    )


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    """The settings to run `wine` with. It takes Microsoft's C library, which comes with Python, and has no WMI."""
    need("wine", "wineserver")
    settings = {
        "WINEPREFIX": tmp_path_factory.mktemp("wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;wbemprox,winedbg.exe,mscoree,mshtml=",
        "LC_ALL": "C.UTF-8",
    }
    run("wine", "winecfg", "-v", "win10", seconds=300, **settings)
    yield settings
    run("sh", "-c", "wineserver --kill || true", **settings)


def test_the_native_tests_give_the_bits_of_linux(built, wine):
    assert with_same_bits("wine", built / "same_bits.exe", seconds=300, **wine) == usable_isas()
    run("wine", built / "teams.exe", seconds=300, **wine)


def test_the_package_passes_the_tests_for_every_system_on_a_later_python(built, wine, tmp_path):
    python, packages = from_conda_forge("win-64", f"python={RUN_ON}"), tmp_path / "packages"
    shim = "-shared", CROSS / "process_prng.c", "-ladvapi32", "-o", python / "bcryptprimitives.dll"
    run("x86_64-w64-mingw32-gcc-posix", *shim)
    # pip judges markers by this system, whatever platform it is given.
    project = PYPROJECT["project"]
    needed = [line for line in project["dependencies"] + project["optional-dependencies"]["serve"] if ";" not in line]
    needed += ["colorama", *PYPROJECT["tool"]["cibuildwheel"]["test-requires"]]
    foreign = "--platform", "win_amd64", "--python-version", RUN_ON, "--only-binary", ":all:", "--target", packages
    run(sys.executable, "-m", "pip", "install", "--no-compile", *foreign, "-c", "constraints.txt", *needed)
    shutil.copytree(ROOT / "src/octavo", packages / "octavo", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(built / "_core.pyd", packages / "octavo")
    (record := packages / "octavo-0.dist-info").mkdir()
    (record / "METADATA").write_text(metadata.distribution("octavo").read_text("METADATA"), encoding="utf-8")

    tests = "-c", PYTEST, "-p", "no:cacheprovider", "--confcutdir", "tests/systems", "tests/systems"
    tests += "-k", "not portable"  # those kernels are slow here, and the native tests hold their bits
    paths = {"PYTHONPATH": f"Z:{packages}", "PYTHONPYCACHEPREFIX": f"Z:{tmp_path}", "PYTHONDONTWRITEBYTECODE": ""}
    printed = run("wine", python / "python.exe", *tests, seconds=600, **wine, **paths)
    assert f"platform win32 -- Python {RUN_ON}" in printed and "skipped" not in printed


def test_clang_cl_compiles_the_core_and_takes_its_flags():
    need("clang", "llvm-lib")
    (compiler := ROOT / "build/clang-cl").unlink(missing_ok=True)
    compiler.symlink_to(shutil.which("clang"))  # it goes by the name that it is called by
    folder = build(
        "windows-cl",
        "native",
        CMAKE_CXX_COMPILER=compiler,
        CMAKE_TOOLCHAIN_FILE=CROSS / "clang_cl.cmake",
        CMAKE_CXX_FLAGS_DEBUG="-DOCTAVO_CALL_ACTIVATIONS=",  # which is far quicker to compile
        LIBCXX=from_conda_forge("osx-arm64", "libcxx=16") / "include/c++/v1",
        OCTAVO_MODULE="OFF",
    )
    (command,) = (line for line in run("ninja", "-t", "commands", cwd=folder).splitlines() if line.endswith("avx2.cpp"))
    passed_on = run("sh", "-c", command.replace(" ", " -### ", 1) + " 2>&1", cwd=folder)
    assert "windows-msvc" in passed_on and re.findall(r"-ffp-contract=(\w+)", passed_on)[-1] == "off"
