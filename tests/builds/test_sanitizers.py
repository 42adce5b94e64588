"""The native tests and the fuzzers on a core with sanitizers, any of whose reports ends the process."""

import os
import re

import pytest
from building import build, need, on_x86_linux, run, run_on_core, with_same_bits

from octavo.runtime.cpu import usable_isas

pytestmark = [pytest.mark.slow, on_x86_linux]
CASES, FIRST = int(os.environ.get("SANITIZED_CASES", 60)), os.environ.get("FIRST_SEED", 0)
FEWER_CASES = CASES // 3  # of the targets that load whole models, or take many steps


def fuzz(folder, *targets, cases=CASES, **environment):
    printed = run_on_core(folder, "fuzz", *targets, "--first", FIRST, "--cases", cases, **environment)
    assert min(map(int, re.findall(r"(\d+) results", printed))) > cases // 10


def test_addresses_and_undefined_behaviour():
    need("clang++")
    # Emulated, so that these kernels run somewhere though the CPU may lack them.
    folder = build(
        "address", CMAKE_CXX_COMPILER="clang++", OCTAVO_SANITIZE="address,undefined", OCTAVO_EMULATE_AVXVNNI="ON"
    )
    assert set(with_same_bits(folder / "same_bits")) == {*usable_isas(), *["avxvnni"] * ("avx2" in usable_isas())}
    # The C++ library too, or the sanitizer would not find the function that throws.
    runtime = [
        run("clang++", f"-print-file-name={name}").strip() for name in ("libclang_rt.asan-x86_64.so", "libstdc++.so")
    ]
    settings = {"LD_PRELOAD": " ".join(runtime), "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1"}
    fuzz(folder, "graphs", "model_files", **settings)
    targets = "version_2_files", "cache_files", "kv_pages", "kv_schedules", "quantized_layers"
    fuzz(folder, *targets, cases=FEWER_CASES, **settings)


def test_threads():
    need("g++")
    folder = build("thread", CMAKE_CXX_COMPILER="g++", OCTAVO_SANITIZE="thread")
    run(folder / "teams", seconds=300, TSAN_OPTIONS="halt_on_error=1")
    runtime = run("g++", "-print-file-name=libtsan.so").strip()
    # NumPy's BLAS has threads of its own, which are not instrumented.
    settings = {"LD_PRELOAD": runtime, "TSAN_OPTIONS": "halt_on_error=1", "OPENBLAS_NUM_THREADS": 1}
    fuzz(folder, "graphs", **settings)
    fuzz(folder, "kv_pages", cases=FEWER_CASES, **settings)
