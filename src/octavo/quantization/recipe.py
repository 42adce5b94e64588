"""How a model is quantized: a base and rules, in Python or in a YAML file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.errors import OctavoError, checked_path, unknown
from octavo.graph.casts import PARAMETER_SLOTS
from octavo.quantization.bases import BASES, KEEP_SOURCE, Base
from octavo.quantization.rule import Rule, as_rule
from octavo.support import limits, pickling
from octavo.support.atomic import replacing

RECIPE_VERSION = 1
RANGE_METHODS = ("auto", "minmax", "percentile", "mse")


@dataclass(frozen=True, init=False)
class Recipe(pickling.Portable):
    """A named `base`, changed by `rules` in order. `ranges` finds static scales. See docs/reference/recipes.md."""

    base: str
    rules: tuple[Rule, ...]
    ranges: str

    def __init__(
        self, base: str = "int8", rules: Iterable[Rule | Mapping[str, Any]] = (), *, ranges: str = "auto"
    ) -> None:
        if not isinstance(base, str) or base not in BASES:
            raise unknown("recipe", base, BASES)
        if ranges not in RANGE_METHODS:
            raise unknown("way to find ranges", ranges, RANGE_METHODS)
        if isinstance(rules, str | Mapping) or not isinstance(rules, Iterable):
            raise OctavoError(f"a recipe's rules must be a list, not {rules!r:.60}")
        read = []
        for number, rule in enumerate(rules, 1):
            limits.check(number, limits.RULES, "the recipe", "rules")
            try:
                read.append(as_rule(rule))
            except OctavoError as error:
                raise OctavoError(f"rule {number}: {error}") from None
        if read and base == KEEP_SOURCE:
            raise OctavoError(
                f"the base {base!r} keeps the source's own casts, so it takes no rules. Use another base."
            )
        for name, value in (("base", base), ("rules", tuple(read)), ("ranges", ranges)):
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        return self.base + (f" with {len(self.rules)} rule{'s' if self.rules[1:] else ''}" if self.rules else "")

    def _pickled_values(self) -> tuple[object, ...]:
        return (self.to_dict(),)

    @property
    def needs_calibration(self) -> bool:
        integers = BASES[self.base].integers
        formats = [format for rule in self.rules for slot, format in rule.slots if slot not in PARAMETER_SLOTS]
        return any(format.is_static for format in formats) or bool(integers and integers.activations.is_static)

    @property
    def changes_nothing(self) -> bool:
        return BASES[self.base] == Base() and not self.rules

    def to_dict(self) -> dict[str, Any]:
        fields = {"ranges": self.ranges != "auto" and self.ranges, "rules": [rule.to_dict() for rule in self.rules]}
        return {"version": RECIPE_VERSION, "base": self.base, **{key: value for key, value in fields.items() if value}}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Recipe:
        if not isinstance(fields, Mapping):
            raise OctavoError(f"a recipe is a mapping with a base and rules, not {fields!r:.60}")
        given = {key: value for key, value in fields.items() if key != "version" and value is not None}
        if str(fields.get("version", RECIPE_VERSION)) != str(RECIPE_VERSION):
            raise OctavoError(
                f"the recipe has version {fields['version']!r:.20}, and this Octavo reads {RECIPE_VERSION}"
            )
        known = "base", "rules", "ranges", "version"
        if strays := fields.keys() - known:
            raise unknown("key in a recipe", strays.pop(), known)
        return cls(**given)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recipe:
        """Reads a recipe from a YAML file."""
        from octavo.support.yaml_text import read_yaml  # here, so that running a model does not import it

        try:
            return cls.from_dict(read_yaml(Path(path)))
        except (OSError, ValueError, TypeError) as error:
            raise OctavoError(f"cannot read the recipe {path}: {getattr(error, 'strerror', None) or error}") from None
        except OctavoError as error:
            raise OctavoError(f"{path}: {error}") from None

    def to_yaml(self) -> str:
        from octavo.support.yaml_text import write_yaml

        return write_yaml(self.to_dict())

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(checked_path(path)) as temporary:
            temporary.write_text(self.to_yaml(), encoding="utf-8")


def uses_gptq(recipe: Recipe) -> bool:
    integers = BASES[recipe.base].integers
    return "gptq" in (integers and integers.rounding, *(rule.rounding for rule in recipe.rules))


def as_recipe(given: object) -> Recipe:
    if isinstance(given, Recipe):
        return given
    if given is None or isinstance(given, Mapping):
        return Recipe.from_dict(given or {})
    if not isinstance(given, str | os.PathLike):
        raise OctavoError(f"a recipe is a name, a file or an octavo.Recipe, not {type(given).__name__}")
    is_name = isinstance(given, str) and (given in BASES or not (Path(given).suffix or os.path.exists(given)))
    return Recipe(str(given)) if is_name else Recipe.load(given)


pickling.restores("Recipe", Recipe.from_dict)
