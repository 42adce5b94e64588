"""The extension for macOS on Arm, compiled and linked. Nothing here can run it."""

from importlib import metadata

import pytest
from building import CROSS, build, from_conda_forge, need, on_x86_linux, run

pytestmark = [pytest.mark.slow, on_x86_linux]


def test_the_extension_links_with_its_kernels_and_needs_only_the_system_and_python():
    need("clang++", "ld.lld", "llvm-objdump")
    folder = build(
        "macos",
        "_core",
        CMAKE_TOOLCHAIN_FILE=CROSS / "macos.cmake",
        CMAKE_CXX_FLAGS_DEBUG="-DOCTAVO_CALL_ACTIVATIONS=",  # which is far quicker to compile
        FOREIGN_PYTHON=from_conda_forge("osx-arm64", "python=3.12", "libcxx=16"),
        ZIG_LIBC=metadata.distribution("ziglang").locate_file("ziglang/lib/libc"),
    )

    def listed(*options):
        return run("llvm-objdump", "--macho", *options, folder / "_core.abi3.so")

    assert {"ARM64", "BUNDLE"} <= set(listed("--private-header").split())
    libraries = {line.split()[0].rpartition("/")[2] for line in listed("--dylibs-used").splitlines()[1:]}
    assert libraries == {"libc++.1.dylib", "libSystem.B.dylib"}
    assert "_PyInit__core" in listed("--exports-trie")
    symbols = listed("--syms")
    assert "kNeonDotKernels" in symbols and "kNeonI8mmKernels" in symbols
