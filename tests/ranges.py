"""The ranges of versions that pyproject.toml allows."""

import tomllib
from building import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
_LISTS = {
    "build": PYPROJECT["build-system"]["requires"],
    "plain": PYPROJECT["project"]["dependencies"],
    **PYPROJECT["project"]["optional-dependencies"],
}
# The other packages that building, a plain install and each extra ask for.
REQUIREMENTS = {
    group: [requirement for requirement in map(Requirement, lines) if requirement.name != "octavo"]
    for group, lines in _LISTS.items()
}


def bounds(requirement):
    """Its versions by operator, as in {">=": 1.26, "<": 3}."""
    return {clause.operator: Version(clause.version) for clause in requirement.specifier}


_LINES = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
_PINS = [Requirement(line) for line in _LINES if line and not line.startswith("#")]
TESTED = {canonicalize_name(pin.name): bounds(pin)["=="] for pin in _PINS}


def lowest(*groups):
    """A pin, such as "numpy==1.26", for each package of those groups."""
    return [
        f"{requirement.name}=={bounds(requirement)['>=']}"
        for group in groups
        for requirement in REQUIREMENTS[group]
        if requirement.marker is None or requirement.marker.evaluate()
    ]
