"""Matches the nodes behind a value against a pattern that is written like the algebra.

    match(builder, value, call("sub", "x", call("mean", "x")))

A string binds any value, and must bind the same one wherever it appears.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from octavo.graph.ir import Array, Node, Trait, Type
from octavo.graph.ops.elementwise import FUNCTIONS

# By kind, since importers also match nodes that are not yet our operators.
_COMMUTATIVE = {name for name, function in FUNCTIONS.items() if function.traits & Trait.COMMUTATIVE}

Bindings: TypeAlias = dict[str, str]


class Values(Protocol):
    """A graph, or a builder part of the way through one."""

    @property
    def producers(self) -> Mapping[str, Node]: ...
    @property
    def constants(self) -> Mapping[str, Array]: ...
    @property
    def types(self) -> Mapping[str, Type]: ...


@dataclass(frozen=True)
class Call:
    kind: str
    operands: tuple[Pattern, ...]
    attrs: Mapping[str, object]


Pattern: TypeAlias = "str | float | Call"


def call(kind: str, *operands: Pattern, **attrs: object) -> Call:
    """A node of this operator or elementwise function. A number matches a constant of that one value."""
    return Call(kind, operands, attrs)


def number_in(values: Values, value: str) -> float | None:
    """The value of a constant with one element."""
    array = values.constants.get(value)
    return array.item() if array is not None and array.size == 1 else None


def producer(values: Values, value: str, *kinds: str | Trait) -> Node | None:
    """The node that computes a value, if it is of one of these kinds or has one of these traits."""
    node = values.producers.get(value)
    fits = node and any(node.has(kind) if isinstance(kind, Trait) else node.kind == kind for kind in kinds)
    return node if fits else None


def scaled_by_number(values: Values, node: Node) -> tuple[str, float] | None:
    """The operand of a product or a quotient with a number that is not zero, and the factor that it gets."""
    orders = {"mul": [node.operands, node.operands[::-1]], "div": [node.operands]}
    for inner, other in orders.get(node.kind, ()):
        if number := number_in(values, other):
            return inner, number if node.kind == "mul" else 1 / number
    return None


def before_views(values: Values, name: str, *views: str | Trait) -> str:
    """What a value was before any run of nodes of these kinds that have no casts."""
    while (node := producer(values, name, *views)) and not node.casts:
        name = node.input
    return name


def match(values: Values, subject: str | Node, pattern: Pattern) -> Bindings | None:
    return next(_matches(values, subject, pattern, {}), None)


def _matches(values: Values, subject: str | Node, pattern: Pattern, bound: Bindings) -> Iterator[Bindings]:
    name = subject if isinstance(subject, str) else subject.name
    if isinstance(pattern, str):
        if bound.get(pattern, name) == name:
            yield bound | {pattern: name}
    elif not isinstance(pattern, Call):
        if number_in(values, name) == pattern:
            yield bound
    else:
        node = values.producers.get(subject) if isinstance(subject, str) else subject
        if node is None or node.kind != pattern.kind or node.casts or len(node.operands) != len(pattern.operands):
            return
        if all(node.attrs.get(key) == wanted for key, wanted in pattern.attrs.items()):
            yield from _match_all(values, node.operands, pattern.operands, bound)
            if node.kind in _COMMUTATIVE:
                yield from _match_all(values, node.operands[::-1], pattern.operands, bound)


def _match_all(values: Values, names: list[str], patterns: tuple[Pattern, ...], bound: Bindings) -> Iterator[Bindings]:
    if not names:
        yield bound
        return
    for partial in _matches(values, names[0], patterns[0], bound):
        yield from _match_all(values, names[1:], patterns[1:], partial)
