"""What the running CPU alone cannot show of the x86 kernels."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from building import build, need, on_x86_linux, run, with_same_bits

from octavo.runtime.cpu import usable_isas

pytestmark = [pytest.mark.slow, on_x86_linux]


@pytest.fixture(scope="module")
def emulated():
    """native/tests, with AVX-512 on SIMDe and AMX on a model of its tiles."""
    if "avx2" not in usable_isas() or not Path("/usr/include/simde").is_dir():
        pytest.skip("emulating avx512vnni needs AVX2 and SIMDe's headers (libsimde-dev)")
    return build("emulated", OCTAVO_EMULATE_AVX512="ON", OCTAVO_MODULE="OFF", OCTAVO_WERROR="OFF") / "same_bits"


def failing(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode != 0
    return done.stdout + done.stderr


def test_the_avx512_kernels_give_the_same_bits_and_come_first_though_there_is_amx(emulated):
    fastest_first = with_same_bits(emulated)
    assert fastest_first[0] == "avx512vnni"
    assert "amx" not in fastest_first


def test_the_amx_kernels_give_the_same_bits(emulated):
    assert with_same_bits(emulated, "amx") == ["amx"]


def test_amx_is_refused_if_its_sums_are_wrong(emulated):
    assert "failed their check" in failing(emulated, "amx", OCTAVO_SOUND_TILE_PRODUCTS="0")


def test_dense_layers_and_convolutions_do_run_on_the_tiles(emulated):
    printed = failing(emulated, "amx", OCTAVO_SOUND_TILE_PRODUCTS="100")  # enough to pass the check
    assert {"int8 layers", "convolutions"} <= set(re.findall(r"amx, (.*): the hash", printed))


def test_the_model_of_the_tiles_aborts_at_each_fault(tmp_path):
    need("c++")
    program = tmp_path / "tile_faults"
    run("c++", "-std=c++17", "-Inative", "native/tests/tile_faults.cpp", "-o", program)
    run(program)
    for mistake, fault in {
        "no permission": "permission",
        "not configured": "not configured",
        "released early": "not configured",
        "configured twice": "not released",
        "never released": "without releasing",
        "palette": "palette",
        "reserved byte": "reserved",
        "ninth tile": "reserved",
        "too tall": "out of range",
        "too wide": "out of range",
        "no width": "out of range",
        "unused tile": "no shape",
        "part of a word": "whole words",
        "same tile": "not distinct",
        "other rows": "do not fit",
        "other depth": "do not fit",
        "other columns": "do not fit",
    }.items():
        assert fault in failing(program, mistake), mistake


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_tile_instructions_are_those_of_the_compilers_intrinsics(compiler, tmp_path):
    need(compiler, "objdump")

    def instructions(*flags):
        source, unit = "native/tests/tile_instructions.cpp", tmp_path / "unit.o"
        run(compiler, "-std=c++17", "-O2", "-Inative", *flags, "-c", source, "-o", unit)
        return re.findall(r"\t((?:ldtile|tile|tdp).*)", run("objdump", "-d", unit))

    ours = instructions()
    assert len(ours) == 6
    assert ours == instructions("-DINTRINSICS", "-mamx-tile", "-mamx-int8")


@pytest.mark.parametrize("unit", ["avx2", "avxvnni", "avx512vnni", "amx"])
def test_a_vector_unit_has_no_shared_or_start_up_function_that_an_older_cpu_could_reach(unit, tmp_path):
    need("c++", "nm")
    # Unoptimized, so that every inline function it uses is emitted.
    flags = ["-std=c++17", "-O0", "-w", "-march=icelake-server", "-mavxvnni", "-Inative"]
    run("c++", *flags, "-c", f"native/isa/{unit}.cpp", "-o", tmp_path / "unit.o")
    symbols = [line.split(maxsplit=2) for line in run("nm", "-C", "--defined-only", tmp_path / "unit.o").splitlines()]
    assert any("Kernels" in name for _, _, name in symbols)
    assert [name for _, kind, name in symbols if kind in "TW" or name.startswith("_GLOBAL__sub_I")] == []


@pytest.fixture(scope="module")
def feature_printer(tmp_path_factory):
    need("c++")
    program = tmp_path_factory.mktemp("features") / "cpu_features"
    sources = ["native/tests/cpu_features.cpp", "native/engine/platform.cpp"]
    run("c++", "-std=c++17", "-DOCTAVO_X86", "-Inative", "-pthread", *sources, "-o", program)
    return program


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("Haswell", ["avx2"]),
        ("Dhyana", ["avx2"]),  # Hygon's
        ("Haswell,vendor=CentaurHauls", ["avx2"]),  # Zhaoxin has these two names
        ("Haswell,vendor=  Shanghai  ", ["avx2"]),
        ("Haswell,-fma", []),
        ("Haswell,-xsave", []),  # as if the system did not save the wide registers
        ("Haswell,level=4", []),
        ("SandyBridge", []),
        ("Nehalem", []),
    ],
)
def test_a_cpu_of_any_vendor_gets_the_kernels_that_it_can_run(feature_printer, cpu, expected):
    need("qemu-x86_64")
    assert run("qemu-x86_64", "-cpu", cpu, feature_printer).split() == expected


def test_this_cpus_features_are_those_that_linux_lists(feature_printer):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "amx": {"amx_tile", "amx_int8", "avx512_vnni"},
        "avx512_vnni": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
        "avx_vnni": {"avx_vnni"},
        "avx2": {"avx2", "fma"},
    }
    assert run(feature_printer).split() == [name for name, needed in needs.items() if needed <= flags]
