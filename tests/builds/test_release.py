"""The release workflow and cibuildwheel's settings, as far as they can be checked without GitHub's machines."""

import sys

import pytest
from building import from_conda_forge, on_x86_linux, run
from ranges import PYPROJECT

pytestmark = [pytest.mark.slow, on_x86_linux]


def test_actionlint_passes_the_workflows():
    tools = from_conda_forge("linux-64", "actionlint", "shellcheck") / "bin"
    run(tools / "actionlint", "-shellcheck", tools / "shellcheck", ".github/workflows/release.yml")


@pytest.mark.parametrize(("system", "machine"), [("linux", "x86_64"), ("macos", "arm64"), ("windows", "AMD64")])
def test_cibuildwheel_would_build_for_each_python_from_the_oldest(system, machine):
    options = "--print-build-identifiers", "--platform", system, "--archs", machine
    pythons = [line.partition("-")[0] for line in run(sys.executable, "-m", "cibuildwheel", *options).split()]
    oldest = int(PYPROJECT["project"]["requires-python"].removeprefix(">=3."))
    assert pythons == [f"cp3{minor}" for minor in range(oldest, 15)]
