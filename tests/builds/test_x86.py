"""What the running CPU alone cannot show of the x86 kernels."""

from pathlib import Path

import pytest
from building import build, need, on_x86_linux, run, with_same_bits

from octavo.runtime.cpu import usable_isas

pytestmark = [pytest.mark.slow, on_x86_linux]


@pytest.mark.skipif("avx512vnni" in usable_isas(), reason="this CPU runs the real AVX-512 kernels")
@pytest.mark.skipif(
    "avx2" not in usable_isas() or not Path("/usr/include/simde").is_dir(),
    reason="emulating avx512vnni needs AVX2 and SIMDe's headers (libsimde-dev)",
)
def test_the_avx512_kernels_give_the_same_bits_under_emulation():
    folder = build("emulated", OCTAVO_EMULATE_AVX512="ON", OCTAVO_MODULE="OFF", OCTAVO_WERROR="OFF")
    assert "avx512vnni" in with_same_bits(folder / "same_bits")


@pytest.mark.parametrize("unit", ["avx2", "avxvnni", "avx512vnni"])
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
        "avx512_vnni": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
        "avx_vnni": {"avx_vnni"},
        "avx2": {"avx2", "fma"},
    }
    assert run(feature_printer).split() == [name for name, needed in needs.items() if needed <= flags]
