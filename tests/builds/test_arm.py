import pytest
from building import build, need, on_x86_linux, with_same_bits

pytestmark = [pytest.mark.slow, on_x86_linux]


@pytest.fixture(scope="module")
def arm_tests():
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    cross = {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": "aarch64", "CMAKE_EXE_LINKER_FLAGS": "-static"}
    folder = build(
        "arm", CMAKE_BUILD_TYPE="Release", CMAKE_CXX_COMPILER="aarch64-linux-gnu-g++", OCTAVO_MODULE="OFF", **cross
    )
    return folder / "same_bits"


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("max", ["neoni8mm", "neondot", "portable"]),
        ("neoverse-n1", ["neondot", "portable"]),
        ("cortex-a72", ["portable"]),
    ],
)
def test_arm_gives_the_bits_of_x86(arm_tests, cpu, expected):
    assert with_same_bits("qemu-aarch64", "-cpu", cpu, arm_tests) == expected
