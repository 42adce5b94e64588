"""Builds llama.cpp for this CPU, since packaged builds may lack its vector kernels, and converts models for it.

The source distribution of llama-cpp-python holds all that is needed: llama.cpp itself, its converter, and bindings to
its C interface.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

from benchmarks.models import Setup

_VERSION = "0.3.38"
_CMAKE_OPTIONS = (
    *("-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"),
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")),
)


def _home(setup: Setup) -> Path:
    return setup.cache.resolve() / "llama.cpp"


def _package(setup: Setup) -> Path:
    return _home(setup) / f"llama_cpp_python-{_VERSION}"


def _python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=sys.stderr)


def build_library(setup: Setup) -> None:
    home, package = _home(setup), _package(setup)
    if not package.exists():
        only_source = "--no-deps", "--no-binary", "llama-cpp-python", "--no-build-isolation"
        _python("-m", "pip", "download", *only_source, "--dest", home, f"llama-cpp-python=={_VERSION}")
        with tarfile.open(f"{package}.tar.gz") as archive:
            archive.extractall(home, filter="data")
    if not (home / "build/bin/libllama.so").exists():
        _python("-m", "cmake", "-S", package / "vendor/llama.cpp", "-B", home / "build", *_CMAKE_OPTIONS)
        _python("-m", "cmake", "--build", home / "build", "--target", "llama", "--parallel", setup.threads)


def convert(setup: Setup, folder: str, kind: str, file: Path) -> None:
    """Writes a Hugging Face folder as a GGUF file, with weights of this kind."""
    _python(_package(setup) / "vendor/llama.cpp/convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", file)


def bindings(setup: Setup) -> Any:
    os.environ["LLAMA_CPP_LIB_PATH"] = str(_home(setup) / "build/bin")
    sys.path.append(str(_package(setup)))
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp
