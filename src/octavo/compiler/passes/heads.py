"""Keeps attention's operands in their own layout, [batch, tokens, heads * depth], all the way from their layers.

Models turn to [batch, heads, tokens, depth] first, and rotate positions, normalise and repeat keys there. The same
work with tokens second needs no copies, and can skip padding.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from octavo.compiler.passes.simplify import simplify
from octavo.graph import sizes
from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Graph, Node, Trait
from octavo.graph.ops.attention import QUERY_KEY_VALUE
from octavo.graph.patterns import producer
from octavo.graph.sizes import Shape, Size

_DEEPEST = 24  # nodes between a layer and attention

Order = tuple[int, ...]


def part_heads_from_batch(graph: Graph) -> Graph:
    """Gives the heads their axis back in attention that is written with `bmm`, on [batch * heads, ...]."""
    merged = {graph.types[node.name].shape[0] for node in graph.nodes_of("matmul") if graph.types[node.name].rank == 3}
    parted = {size: parts for size in merged if (parts := _batch_and_heads(size))}

    def rule(builder: Builder, node: Node) -> str | None:
        shape, attrs = graph.types[node.name].shape, dict(node.attrs)
        if len(shape) != 3 or shape[0] not in parted or node.casts:
            return None
        if node.op == "transpose" and attrs["order"] == (0, 2, 1):
            attrs["order"] = (0, 1, 3, 2)
        elif node.op not in ("matmul", "softmax", "elementwise"):
            return None
        operands = [
            builder.reshape(name, (*parted[shape[0]], *given[1:])) if len(given) == 3 and given[0] == shape[0] else name
            for name, given in zip(node.operands, map(builder.shape, node.operands), strict=True)
        ]
        return builder.reshape(builder.emit(node.op, *operands, **attrs), shape)

    return simplify(rewrite(graph, rule)) if parted and any(graph.nodes_of("softmax")) else graph


def _batch_and_heads(size: Size) -> Shape | None:
    names = sizes.symbols_in(size)
    heads = sizes.evaluate(size, dict.fromkeys(names, 1)) if sizes.is_monomial(size) else 1
    return (sizes.divide_exactly(size, heads), heads) if len(names) == 1 and heads > 1 else None


def keep_heads_by_token(graph: Graph) -> Graph:
    if not any(graph.nodes_of("attention")):
        return graph
    return rewrite(simplify(rewrite(graph, _turn_operands)), _share_key_heads)


def _turn_operands(builder: Builder, node: Node) -> str | None:
    if node.op != "attention":
        return None
    turner, operands = _Turner(builder), {}
    for operand in QUERY_KEY_VALUE:
        value = node.operand(operand)
        batch, tokens, width = builder.shape(value)
        view = producer(builder, value, "reshape")
        inner = view.input if view else value
        is_one_head = builder.shape(inner) == (batch, 1, tokens, width)
        turned = turner.turned(inner, (0, 2, 1, 3) if is_one_head else tuple(range(builder.types[inner].rank)))
        operands[operand] = builder.reshape(turned, builder.shape(value)) if turned else value
    builder.stand_for(node.name, node.origin)
    return builder.emit_like(node.with_operands(**operands))


class _Turner:
    """Moves a transpose up the graph, and succeeds if it cancels before each layer that it reaches."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.turned = functools.cache(self._turned)
        self.follows_layer = functools.cache(self._follows_layer)

    def _follows_layer(self, value: str, depth: int = 0) -> bool:
        node = self.builder.producers.get(value)
        if node is None or node.op == "linear" or depth > _DEEPEST:
            return node is not None
        return any(self.follows_layer(name, depth + 1) for name in node.operands)

    def _turned(self, value: str, order: Order, depth: int = 0) -> str | None:
        b = self.builder
        node, full = b.producers.get(value), (1,) * (len(order) - b.types[value].rank) + b.shape(value)
        shape = tuple(full[axis] for axis in order)
        if node is None or not self.follows_layer(value):
            return b.transpose(b.reshape(value, full), order)  # such as a table of positions
        moved = [axis for axis in order if full[axis] != 1]
        is_in_place = moved == sorted(moved)
        if order == tuple(sorted(order)) and node.op != "transpose":
            return b.reshape(value, shape)
        if depth < _DEEPEST and not node.casts and full == b.shape(value):
            b.stand_for(node.name, node.origin)
            if through := self._through(node, order, shape, depth + 1):
                return through
        return b.reshape(value, shape) if is_in_place else None

    def _through(self, node: Node, order: Order, shape: Shape, depth: int) -> str | None:
        b, attrs = self.builder, dict(node.attrs)
        if node.op == "transpose":
            return self.turned(node.input, tuple(attrs["order"][axis] for axis in order), depth)
        if node.op == "reshape":
            inner = _order_before_reshape(b.shape(node.input), b.shape(node.name), order)
            source = inner and self.turned(node.input, inner, depth)
            return b.reshape(source, shape) if source else None
        is_plain_gather = node.op == "gather" and [b.types[index].rank for index in node.operands[1:]] == [1]
        if is_plain_gather or (node.op == "norm" and order[-1] == len(order) - 1):
            turning, kept = [node.input], node.operands[1:]
        elif node.has(Trait.POINTWISE) or node.op in ("broadcast", "slice", "concat", "reduce"):
            turning, kept = node.operands, []
        else:
            return None
        operands = [name if not b.types[name].rank else self.turned(name, order, depth) for name in turning]
        if None in operands:
            return None
        if "axis" in attrs:
            attrs["axis"] = order.index(attrs["axis"])
        if "shape" in attrs:
            attrs["shape"] = shape
        b.stand_for(node.name, node.origin)
        return b.emit(node.op, *operands, *kept, **attrs)


def _order_before_reshape(before: Shape, after: Shape, order: Order) -> Order | None:
    """The transpose that does before a reshape what `order` does after it, unless that parts axes which it joins."""
    groups = _joined_axes(before, after)
    if groups is None:
        return None
    moved = [axis for axis in order if after[axis] != 1]
    groups.sort(key=lambda group: moved.index(group[1][0]))
    if [axis for _, new in groups for axis in new] != moved:
        return None
    result = [axis for old, _ in groups for axis in old]
    for axis in (axis for axis, size in enumerate(before) if size == 1):
        # An axis of 1 can go anywhere. Before the last one, it keeps clear of batch and tokens.
        last = result.index(len(before) - 1) if len(before) - 1 in result else len(result)
        result.insert(last if axis else 0, axis)
    return tuple(result)


def _joined_axes(before: Shape, after: Shape) -> list[tuple[Sequence[int], Sequence[int]]] | None:
    """Pairs of the shortest runs of axes that hold the same elements. Axes of 1 are in none."""

    def elements(shape: Shape, axes: Sequence[int]) -> Size:
        return sizes.product(shape[axis] for axis in axes)

    old, new = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (before, after))
    groups: list[tuple[Sequence[int], Sequence[int]]] = []
    while old or new:
        runs = ((old[:i], new[:j]) for i in range(1, len(old) + 1) for j in range(1, len(new) + 1))
        group = next((run for run in runs if elements(before, run[0]) == elements(after, run[1])), None)
        if group is None:
            return None
        groups.append(group)
        old, new = old[len(group[0]) :], new[len(group[1]) :]
    return groups


def _share_key_heads(builder: Builder, node: Node) -> str | None:
    """Keys and values whose heads are each repeated alike are grouped attention."""
    if node.op != "attention" or node.optional("position_rows"):
        return None
    key, value = (_unrepeated(builder, node.operand(name), node.attrs["key_heads"]) for name in ("key", "value"))
    if key is None or value is None or key[1] != value[1]:
        return None
    return builder.emit_like(node.with_operands(key=key[0], value=value[0]), key_heads=key[1])


def _unrepeated(builder: Builder, value: str, heads: int) -> tuple[str, int] | None:
    """The distinct heads, and how many they are."""
    view = producer(builder, value, "reshape")
    copies = view and producer(builder, view.input, "broadcast")
    if not copies:
        return None
    (batch, tokens, width), wide = builder.shape(value), builder.shape(copies.name)
    source = builder.with_rank(copies.input, len(wide))
    repeated = [axis for axis, size in enumerate(builder.shape(source)) if size != wide[axis]]
    times = wide[repeated[0]] if len(repeated) == 1 else None
    if not isinstance(times, int) or heads % times or sizes.product(wide[repeated[0] + 1 :]) * heads != width:
        return None
    return builder.reshape(source, (batch, tokens, sizes.divide_exactly(width, times))), heads // times
