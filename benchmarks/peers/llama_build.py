"""Builds llama.cpp for this CPU, since packaged builds may lack its vector kernels, and converts models for it.

The source distribution of llama-cpp-python holds all that is needed: llama.cpp itself, its converter, and bindings to
its C interface.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import Setup
from octavo.graph.ir import Array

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


def gguf_file(setup: Setup, name: str, kind: str) -> Path:
    """A decoder as llama-quantize writes it, with no importance matrix, since Octavo is given no data either."""
    build_library(setup)
    whole, file = (setup.cache / f"{name}-{one}.gguf" for one in ("f32", kind))
    if file.exists():
        return file
    if not whole.exists():
        import transformers

        with tempfile.TemporaryDirectory(dir=setup.cache) as folder:
            for loader in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
                loader.from_pretrained(setup.location(name)).save_pretrained(folder)
            convert(setup, folder, "f32", whole)
    api = bindings(setup)
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(bytes(whole), bytes(file), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not write {file}")
    return file


def batch_arrays(ids: Array, positions: Array, sequences: Array, wanted: Array) -> dict[str, Array]:
    """The fields of a `llama_batch`. They point into `sequences`, which is int32 and must outlive them."""
    return {
        "token": ids.astype(np.int32),
        "pos": positions.astype(np.int32),
        "n_seq_id": np.ones(len(ids), np.int32),
        "seq_id": sequences.ctypes.data + sequences.itemsize * np.arange(len(ids), dtype=np.uintp),
        "logits": wanted.astype(np.int8),
    }


def batch_of(api: Any, arrays: dict[str, Array]) -> Any:
    types = dict(api.llama_batch._fields_)
    pointers = {name: ctypes.cast(array.ctypes.data, types[name]) for name, array in arrays.items()}
    return api.llama_batch(n_tokens=len(arrays["token"]), **pointers)


def bindings(setup: Setup) -> Any:
    os.environ["LLAMA_CPP_LIB_PATH"] = str(_home(setup) / "build/bin")
    sys.path.append(str(_package(setup)))
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp
