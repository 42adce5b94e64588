"""The groups of layers that get one choice each, and the recipe that says those choices."""

from __future__ import annotations

import glob
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from octavo.formats import INT8_CHANNEL, UINT8_TOKEN
from octavo.graph.casts import slots_of
from octavo.graph.ir import Graph, Node
from octavo.quantization.assignment import assign
from octavo.quantization.bases import BASES
from octavo.quantization.recipe import Recipe
from octavo.quantization.rule import Rule, is_within

BASE = "int8"
AS_BASE, SMOOTHED, PLAIN, INT4, FLOAT = "int8", "int8, smoothed", "int8, not smoothed", "int4", "float"


@dataclass(frozen=True)
class Unit:
    """Layers that share an input, a weight or a name in recipes, and so must be treated alike."""

    nodes: tuple[str, ...]
    places: tuple[tuple[str, str], ...]  # module and family

    def allows(self, choice: str) -> bool:
        families = {family for _, family in self.places}
        if choice in (SMOOTHED, PLAIN):
            return "linear" in families
        return choice != INT4 or families <= {"linear", "embedding"}


def find_units(graph: Graph, has_images: bool) -> list[Unit]:
    def keys(node: Node) -> set[object]:
        shared = node.operands[:2] if node.op == "linear" else node.operands[1:2] * ("weight" in slots_of(node))
        return {(node.origin.module, node.kind), *shared}

    groups: list[tuple[set[object], list[Node]]] = []
    for node in map(graph.producers.__getitem__, assign(graph, Recipe(BASE), has_images)):
        joined = [group for group in groups if group[0] & keys(node)]
        groups = [group for group in groups if not group[0] & keys(node)]
        groups.append((keys(node).union(*(own for own, _ in joined)), [*(n for _, own in joined for n in own), node]))
    return [
        Unit(
            tuple(node.name for node in nodes), tuple(dict.fromkeys((node.origin.module, node.kind) for node in nodes))
        )
        for _, nodes in groups
    ]


def _fields(choice: str, family: str, rounding: str | None) -> dict[str, Any]:
    if choice == FLOAT:
        return {"keep_float": True}
    integers = BASES["int4"].integers
    assert integers is not None
    if choice == INT4:
        fields: dict[str, Any] = {"weight": integers.weights, "rounding": rounding}
    else:
        fields = {"weight": INT8_CHANNEL, "smooth": {SMOOTHED: True, PLAIN: False}.get(choice)}
    return fields | {"input": UINT8_TOKEN} if family == "linear" else fields | {"smooth": None}


def recipe_for(choices: Mapping[Unit, str], has_data: bool) -> Recipe:
    """A rule reaches all that is inside its module, so outer modules go first, and inner ones say theirs again."""
    placed = sorted(
        ((*place, own) for unit, own in choices.items() for place in unit.places), key=lambda entry: len(entry[0])
    )
    said: list[tuple[str, str, str]] = []
    for module, family, choice in placed:
        around = [
            own for outer, kind, own in said if kind == family and (not outer or is_within(module, glob.escape(outer)))
        ]
        if choice != (around[-1] if around else AS_BASE) and (family in ("linear", "embedding") or choice == FLOAT):
            said.append((module, family, choice))
    rules: dict[tuple[int, str, str], list[str]] = {}
    for module, family, choice in said:
        rules.setdefault((module.count(".") + bool(module), family, choice), []).append(glob.escape(module))
    rounding = "gptq" if has_data else None
    return Recipe(
        BASE,
        [
            Rule(modules if depth else None, family, **_fields(choice, family, rounding))
            for (depth, family, choice), modules in sorted(rules.items())
        ],
    )
