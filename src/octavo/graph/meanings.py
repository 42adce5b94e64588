"""Finds what a chain of elementwise nodes means by evaluating it, however it is spelled."""

from __future__ import annotations

from collections.abc import Callable

from octavo.graph.interpreter import run_node
from octavo.graph.ir import Array, Node, Trait
from octavo.graph.patterns import Values, number_in
from octavo.graph.sizes import Shape

_DEEPEST = 16  # real spellings take about ten nodes


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def only_moves_ones(values: Values, node: Node) -> bool:
    """Whether a node is a reshape that only adds or drops axes of 1."""
    return node.op == "reshape" and without_ones(node.attrs["shape"]) == without_ones(values.types[node.input].shape)


def as_function_of(values: Values, subject: str | Node, source: str) -> Callable[[Array], Array] | None:
    """The function that gives each element of `subject` from the same element of `source`, if there is one.

    The source must be the only thing that it depends on, apart from single numbers.
    """
    order: dict[str, Node] = {}

    def visit(item: str | Node, depth: int) -> bool:
        if isinstance(item, str) and (item == source or item in order or number_in(values, item) is not None):
            return True
        node = values.producers.get(item) if isinstance(item, str) else item
        if node is None or not node.has(Trait.POINTWISE) or node.casts or depth > _DEEPEST:
            return False
        if not all(visit(name, depth + 1) for name in node.operands):
            return False
        order[node.name] = node
        return True

    def function(points: Array) -> Array:
        known = {source: points}
        for node in order.values():
            operands = [known[name] if name in known else values.constants[name].reshape(()) for name in node.operands]
            known[node.name] = run_node(node, operands, {}, {})
        return known[subject if isinstance(subject, str) else subject.name]

    return function if visit(subject, 0) else None


def chain_sources(values: Values, subject: str | Node) -> list[str]:
    """The values that `subject` is an elementwise function of, each one by itself, nearest first."""
    sources: list[str] = []
    node = values.producers.get(subject) if isinstance(subject, str) else subject
    while node is not None and node.has(Trait.POINTWISE) and len(sources) < _DEEPEST:
        varying = [name for name in node.operands if number_in(values, name) is None]
        if not varying:
            break
        sources.append(varying[0])
        node = values.producers.get(varying[0])
    return [source for source in sources if as_function_of(values, subject, source)]
