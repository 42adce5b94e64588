"""Coarse functions: GELU, SiLU and int8 attention's softmax, in forms only as exact as an 8-bit result needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from octavo.graph.ir import Graph, Node
from octavo.graph.ops.elementwise import COARSE_FORMS, FUNCTIONS


def approximated(node: Node) -> str | None:
    """The function that a node computes coarsely, if any."""
    if node.op == "attention":
        return "softmax" if node.attrs["coarse"] else None
    return (FUNCTIONS[node.kind].approximates or None) if node.op == "elementwise" else None


def coarse_form(node: Node) -> Node:
    """The node, which is attention or one of `COARSE_FORMS`, with its function coarse."""
    changed = {"coarse": True} if node.op == "attention" else {"function": COARSE_FORMS[node.kind]}
    return replace(node, attrs={**node.attrs, **changed})


def exact_form(node: Node) -> Node | None:
    """The node with its function exact, or None if that is so already."""
    if not (function := approximated(node)):
        return None
    changed = {"coarse": False} if node.op == "attention" else {"function": function}
    return replace(node, attrs={**node.attrs, **changed})


def _places(graph: Graph) -> Iterator[tuple[str, Node]]:
    """Each node that is or could be coarse, with a label that outlasts an export: its module, function and turn."""
    counts: Counter[str] = Counter()
    for node in graph.nodes:
        if (kind := (exact_form(node) or node).kind) in ("attention", *COARSE_FORMS):
            stem = f"{node.origin.module}:{kind}"
            counts[stem] += 1
            yield f"{stem}:{counts[stem]}", node


def coarse_places(graph: Graph) -> list[str]:
    return [place for place, node in _places(graph) if approximated(node)]


def coarse_at(graph: Graph, places: Collection[str]) -> Graph:
    """An exact graph with the functions coarse again at these of its `coarse_places`."""
    changed = {node.name: coarse_form(node) for place, node in _places(graph) if place in places}
    return replace(graph, nodes=tuple(changed.get(node.name, node) for node in graph.nodes)) if changed else graph
