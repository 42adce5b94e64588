"""Groups the nodes that one convolution step computes, and finds which images are needed only as codes."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from octavo import _core
from octavo.graph.casts import byte_scaling
from octavo.graph.ir import Cast, Graph, Node
from octavo.graph.patterns import number_in, producer
from octavo.runtime.lowering.support import has_kernel

Forms = set[Cast | None]  # None is floats


@dataclass
class Convolution:
    """A layer, and after it any of: an activation, a residual, and bounds. The residual may be read through a cast."""

    layer: Node
    activation: Node | None = None
    residual: str | None = None
    residual_cast: Node | None = None
    bounds: list[float] = field(default_factory=lambda: [-math.inf, math.inf])
    followers: list[Node] = field(default_factory=list)

    @property
    def last(self) -> Node:
        return [self.layer, *self.followers][-1]

    @property
    def nodes(self) -> list[Node]:
        return [self.layer, *self.followers, *filter(None, [self.residual_cast])]


def find_convolutions(graph: Graph, taken: Collection[str]) -> list[Convolution]:
    taken, found = set(taken), []
    for layer in graph.nodes_of("conv"):
        if has_kernel(graph, layer):
            found.append(_grown(graph, Convolution(layer), taken))
            taken.update(node.name for node in found[-1].nodes)
    return found


def _grown(graph: Graph, group: Convolution, taken: Collection[str]) -> Convolution:
    def follower(*kinds: str) -> Node | None:
        user = graph.sole_user(group.last.name)
        fits = (
            user
            and user.kind in kinds
            and user.name not in taken
            and graph.types[user.name] == graph.types[group.layer.name]
        )
        return user if fits else None

    def other_operand(node: Node) -> str:
        return next((name for name in node.operands if name != group.last.name), "")

    if activation := follower(*_core.Activation.__members__):
        group.activation = activation
        group.followers.append(activation)
    if (addition := follower("add")) and graph.types[other_operand(addition)] == graph.types[addition.name]:
        group.residual = other_operand(addition)
        group.followers.append(addition)
        carrier = producer(graph, group.residual, "identity")
        cast = carrier.casts.get("input") if carrier and graph.sole_user(carrier.name) and group.layer.casts else None
        if carrier and cast and cast.is_pointwise and byte_scaling(cast, graph.stored):
            group.residual, group.residual_cast = carrier.operands[0], carrier
    elif activation and activation.kind == "relu":  # which costs nothing as a bound
        group.activation, group.bounds[0] = None, 0.0
    for end, kinds in enumerate((("relu", "maximum"), ("minimum",))):
        bound = follower(*kinds) if math.isinf(group.bounds[end]) else None
        if bound is None:
            continue
        number = 0.0 if bound.kind == "relu" else number_in(graph, other_operand(bound))
        if number is not None and math.isfinite(number):
            group.bounds[end] = number
            group.followers.append(bound)
    return group


def wanted_forms(graph: Graph, convolutions: Collection[Convolution]) -> dict[str, Forms]:
    """The forms in which each value is read. The largest of some codes is the code of the largest value."""
    readers = {node.name for group in convolutions for node in (group.layer, group.residual_cast) if node}
    forms: dict[str, Forms] = {name: {None} for name in graph.results}
    for node in reversed(graph.nodes):
        cast = node.casts.get("input") if node.name in readers else pooled_cast(graph, node, forms)
        for place, name in enumerate(node.operands):
            forms.setdefault(name, set()).add(None if place else cast)
    return forms


def pooled_cast(graph: Graph, node: Node, forms: dict[str, Forms]) -> Cast | None:
    """The cast whose codes a pool can work on."""
    wanted = forms.get(node.name, set()) if node.op == "pool" and node.attrs["reduction"] == "max" else set()
    cast = next(iter(wanted)) if len(wanted) == 1 else None
    return cast if cast and byte_scaling(cast, graph.stored) else None
