"""The groups of layers that get one choice each, and the recipe that says those choices."""

from __future__ import annotations

import glob
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from octavo.graph.casts import slots_of
from octavo.graph.ir import Graph, Node
from octavo.quantization.assignment import assign
from octavo.quantization.bases import BASES
from octavo.quantization.recipe import Recipe
from octavo.quantization.rule import Rule, is_within

BASE = "int8"
AS_BASE, SMOOTHED, PLAIN, FLOAT = BASE, f"{BASE}, smoothed", f"{BASE}, not smoothed", "float"
_INTEGERS = {name: base.integers for name, base in BASES.items() if base.integers}
# Every named recipe whose weights have fewer bits than the base's is a choice too.
NARROWER = [name for name in _INTEGERS if _INTEGERS[name].weights.grid.bits < _INTEGERS[BASE].weights.grid.bits]
_WITH_CHOICES = {"linear", "embedding"}  # any other family is as the base has it, or in float


@dataclass(frozen=True)
class Unit:
    """Layers that share an input, a weight or a name in recipes, and so must be treated alike."""

    nodes: tuple[str, ...]
    places: tuple[tuple[str, str], ...]  # module and family

    def allows(self, choice: str) -> bool:
        families = {family for _, family in self.places}
        if choice in (SMOOTHED, PLAIN):
            return "linear" in families
        return choice not in NARROWER or families <= _WITH_CHOICES


def find_units(graph: Graph, has_images: bool) -> list[Unit]:
    def keys(node: Node) -> set[object]:
        shared = [node.weight] if "weight" in slots_of(node) else []
        return {_place(node), *shared, node.input} if node.op == "linear" else {_place(node), *shared}

    groups: list[tuple[set[object], list[Node]]] = []
    for node in map(graph.producers.__getitem__, assign(graph, Recipe(BASE), has_images)):
        joined = [group for group in groups if group[0] & keys(node)]
        groups = [group for group in groups if not group[0] & keys(node)]
        members = [member for _, nodes in joined for member in nodes]
        groups.append((keys(node).union(*(shared for shared, _ in joined)), [*members, node]))
    return [Unit(tuple(node.name for node in nodes), tuple(dict.fromkeys(map(_place, nodes)))) for _, nodes in groups]


def _place(node: Node) -> tuple[str, str]:
    return node.origin.module, node.kind


def _fields(choice: str, family: str, has_data: bool) -> dict[str, Any]:
    if choice == FLOAT:
        return {"keep_float": True}
    integers = _INTEGERS[choice if choice in NARROWER else BASE]
    fields = {"weight": integers.weights, "rounding": integers.rounding if choice in NARROWER and has_data else None}
    if family != "linear":
        return fields
    return fields | {"input": integers.activations, "smooth": {SMOOTHED: True, PLAIN: False}.get(choice)}


def recipe_for(choices: Mapping[Unit, str], has_data: bool) -> Recipe:
    """The recipe that makes these choices. A rule reaches all inside its module, so outer modules go first."""
    placed = [(*place, choice) for unit, choice in choices.items() for place in unit.places]
    said: list[tuple[str, str, str]] = []

    def inherited(module: str, family: str) -> str:
        for outer, kind, choice in reversed(said):
            if kind == family and (not outer or is_within(module, glob.escape(outer))):
                return choice
        return AS_BASE

    for module, family, choice in sorted(placed, key=lambda entry: len(entry[0])):
        if choice != inherited(module, family) and (family in _WITH_CHOICES or choice == FLOAT):
            said.append((module, family, choice))
    rules: dict[tuple[int, str, str], list[str]] = {}
    for module, family, choice in said:
        rules.setdefault((module.count(".") + bool(module), family, choice), []).append(glob.escape(module))
    return Recipe(
        BASE,
        [
            Rule(modules if depth else None, family, **_fields(choice, family, has_data))
            for (depth, family, choice), modules in sorted(rules.items())
        ],
    )
