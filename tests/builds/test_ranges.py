"""pyproject.toml's ranges against constraints.txt. test_packages.py installs and runs their ends."""

import pytest
from packaging.utils import canonicalize_name
from packaging.version import Version
from ranges import PYPROJECT, REQUIREMENTS, TESTED, bounds


@pytest.mark.parametrize("requirement", [each for group in REQUIREMENTS.values() for each in group], ids=str)
def test_a_range_holds_the_tested_version_and_ends_by_its_next_major(requirement):
    assert bounds(requirement).keys() >= {">=", "<"}
    tested = TESTED[canonicalize_name(requirement.name)]
    assert tested in requirement.specifier
    assert bounds(requirement)["<"] <= Version(str(tested.major + 1))


def test_the_makefile_builds_with_the_ranges_that_pip_does():
    assert set(PYPROJECT["build-system"]["requires"]) <= set(PYPROJECT["dependency-groups"]["build"])
