from __future__ import annotations

from dataclasses import dataclass

from octavo.errors import OctavoError, unknown

BASES = ("int8", "float")


@dataclass(frozen=True)
class Recipe:
    """How a model is quantized. `base` is "int8" or "float"."""

    base: str = "int8"

    def __post_init__(self) -> None:
        if self.base not in BASES:
            raise unknown("recipe", self.base, BASES)

    def __str__(self) -> str:
        return self.base


def as_recipe(given: object) -> Recipe:
    if isinstance(given, Recipe):
        return given
    if given is None or isinstance(given, str):
        return Recipe() if given is None else Recipe(given)
    raise OctavoError(f"a recipe is a name or an octavo.Recipe, not {type(given).__name__}")
