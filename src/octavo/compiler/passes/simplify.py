"""Removes the noise that tracing leaves, so that later passes see one spelling of each thing."""

from __future__ import annotations

import math

import numpy as np

from octavo.compiler.passes.products import PRODUCT_REWRITES
from octavo.graph import sizes
from octavo.graph.builder import Builder, rewrite
from octavo.graph.interpreter import run_node
from octavo.graph.ir import Array, Graph, Node, Trait, Type
from octavo.graph.meanings import only_moves_ones, without_ones
from octavo.graph.ops.elementwise import FUNCTIONS
from octavo.graph.patterns import Values, call, match, number_in, producer
from octavo.graph.verify import infer_type
from octavo.support.lazy_array import LEAST_LAZY_VALUES, MOST_WHOLE_VALUES, is_lazy, lazy_matrix

_MOST_ROUNDS = 32
_SMALL_CONSTANT = 4096
_LONGEST_CHAIN, _MOST_TRIED, _PRIMES = 12, 1 << 22, (2, 3, 5, 7, 11, 13, 17, 19, 23)
_NO_OPS = (  # each is just x
    *(call(name, "x", function.neutral) for name, function in FUNCTIONS.items() if function.neutral is not None),
    call("not", call("not", "x")),
    call("where", True, "x", "other"),
    call("where", False, "other", "x"),
)


def simplify(graph: Graph) -> Graph:
    for _ in range(_MOST_ROUNDS):
        before, graph = graph, rewrite(graph, *_REWRITES)
        if graph.nodes == before.nodes:
            break
    return graph


def drop_inner_dropout(graph: Graph) -> Graph:
    """Removes dropout. One that gives an output stays, so that a lone Dropout still has a compiler graph."""
    return rewrite(
        graph, lambda _, node: node.input if node.op == "dropout" and node.name not in graph.results else None
    )


def _result(builder: Builder, node: Node) -> Type:
    return infer_type(node, builder.types, builder.stored)


def _fold_constants(builder: Builder, node: Node) -> str | None:
    if node.casts or sizes.symbols_in(tuple(node.attrs.values())) or node.op in ("range", "broadcast"):
        return None  # ranges and broadcasts stay, because other rules read their meaning
    if not all(name in builder.constants for name in node.operands):
        return None
    operands = [None if name is None else builder.constants[name] for name in node.inputs]
    kind = _result(builder, node)
    shape = tuple(sizes.evaluate(size, {}) for size in kind.shape)
    if math.prod(shape) > max(_SMALL_CONSTANT, sum(operand.size for operand in operands if operand is not None)):
        return None

    def values() -> Array:
        return run_node(node, [x if x is None else np.asarray(x) for x in operands], {}, {})

    # A transposed or sliced weight stays as lazy as its source. Each read computes it whole, so a huge one does not.
    stays_lazy = any(map(is_lazy, operands)) and (kind.dtype, kind.rank) == ("float32", 2)
    if stays_lazy and LEAST_LAZY_VALUES <= math.prod(shape) <= MOST_WHOLE_VALUES:
        return builder.constant(lazy_matrix(shape, lambda rows: values()[rows]), f"{node.name}.value")
    return builder.constant(np.array(values()) if any(map(is_lazy, operands)) else values(), f"{node.name}.value")


def _merge_views(builder: Builder, node: Node) -> str | None:
    if not node.has(Trait.VIEW):
        return None
    x, shape = node.input, _result(builder, node).shape
    inner = builder.producers.get(x)
    if node.op == "transpose":
        order = node.attrs["order"]
        moved = [axis for axis in order if builder.shape(x)[axis] != 1]
        if moved == sorted(moved):
            return builder.reshape(x, shape)
        if inner is not None and inner.op == "transpose":
            return builder.transpose(inner.input, [inner.attrs["order"][axis] for axis in order])
    elif shape == builder.shape(x):
        return x
    elif inner is not None and inner.op == node.op:
        return builder.emit(node.op, inner.input, shape=shape)
    elif node.op == "broadcast" and sizes.product(shape) == sizes.product(builder.shape(x)):
        return builder.reshape(x, shape)
    return None


def _cancel_transposes(builder: Builder, node: Node) -> str | None:
    """A chain of reshapes and transposes that leaves every element in its place is one reshape.

    It is tried on numbered elements. Each named size is a prime of its own, so that no axes line up by chance.
    """
    chain = [node] if node.has(Trait.REARRANGES) else []
    while 0 < len(chain) < _LONGEST_CHAIN and (inner := producer(builder, chain[-1].input, Trait.REARRANGES)):
        chain.append(inner)
    turns = [place for place, link in enumerate(chain) if link.op == "transpose"]
    shapes = tuple(size for link in chain for size in builder.shape(link.input))
    if len(turns) < 2 or not all(map(sizes.is_monomial, (*shapes, *_result(builder, node).shape))):
        return None
    names = sorted(sizes.symbols_in(shapes))
    fixed = math.prod(sizes.evaluate(size, dict.fromkeys(names, 1)) for size in shapes)
    symbols = dict(zip(names, (prime for prime in _PRIMES if fixed % prime), strict=False))
    if len(symbols) < len(names) or sizes.evaluate(sizes.product(_result(builder, node).shape), symbols) > _MOST_TRIED:
        return None
    for last in reversed(turns[1:]):
        source = chain[last].input
        shape = [sizes.evaluate(size, symbols) for size in builder.shape(source)]
        moved = numbered = np.arange(math.prod(shape)).reshape(shape)
        for link in reversed(chain[: last + 1]):
            moved = run_node(link, [moved], {}, symbols)
        if np.array_equal(moved.ravel(), numbered.ravel()):
            return builder.reshape(source, _result(builder, node).shape)
    return None


def _drop_identities(builder: Builder, node: Node) -> str | None:
    found = next(filter(None, (match(builder, node, no_op) for no_op in _NO_OPS if no_op.kind == node.kind)), None)
    return builder.broadcast(found["x"], _result(builder, node).shape) if found else None


def _sink_broadcasts(builder: Builder, node: Node) -> str | None:
    """Computes on the small operand and broadcasts last, so that a mask keeps only the axes it depends on."""
    inner = [producer(builder, name, "broadcast") for name in node.operands]
    if not any(inner):
        return None
    shape = _result(builder, node).shape
    small = [name if wide is None else wide.input for name, wide in zip(node.operands, inner, strict=True)]
    if node.has(Trait.POINTWISE):
        return builder.broadcast(builder.emit(node.op, *small, **node.attrs), shape)
    if only_moves_ones(builder, node):
        return builder.broadcast(reshape_alike(builder, small[0], builder.shape(node.input), shape), shape)
    return None


def reshape_alike(builder: Builder, part: str, before: sizes.Shape, after: sizes.Shape) -> str:
    """Adds or drops the axes of 1 that take `before` to `after`, in a value that broadcasts to `before`."""
    padded = (1,) * (len(before) - builder.types[part].rank) + builder.shape(part)
    kept = iter(length for length, size in zip(padded, before, strict=True) if size != 1)
    return builder.reshape(part, [1 if size == 1 else next(kept) for size in after])


def counted_axis(values: Values, value: str) -> int | None:
    """The axis, from the end (-1 is the last), along which a value counts 0, 1, 2, ... while all others are 1."""
    shape = values.types[value].shape
    if reshaped := producer(values, value, "reshape"):
        value = reshaped.input
    counter = producer(values, value, "range")
    if counter is None or (counter.attrs["start"], counter.attrs["step"]) != (0, 1) or len(without_ones(shape)) != 1:
        return None
    return shape.index(without_ones(shape)[0]) - len(shape)


def _decide_position_tests(builder: Builder, node: Node) -> str | None:
    """Replaces `position >= 0`, which is how transformers says that every query may attend, with true."""
    found = match(builder, node, call("less_equal", "least", "position"))
    least = number_in(builder, found["least"]) if found else None
    if found is None or least is None or least > 0 or not _counts(builder, found["position"]):
        return None
    return builder.filled(True, "bool", _result(builder, node).shape)


def _counts(builder: Builder, value: str) -> bool:
    return counted_axis(builder, value) is not None or _is_lone_zero(builder, value)


def _is_lone_zero(builder: Builder, value: str) -> bool:
    """Whether a value is a count over an axis of fixed size 1."""
    inner = producer(builder, value, "reshape")
    counter = producer(builder, inner.input if inner else value, "range")
    return counter is not None and (counter.attrs["start"], counter.attrs["length"]) == (0, 1)


def _drop_identity_gathers(builder: Builder, node: Node) -> str | None:
    """`x[arange(B), arange(K)]` reads every element in order."""
    if node.op != "gather":
        return None
    x, *indices = node.operands
    small = [inner.input for index in indices if (inner := producer(builder, index, "broadcast"))]
    if len(small) == len(indices) == builder.types[x].rank:
        return builder.broadcast(builder.emit("gather", x, *small, axis=0), _result(builder, node).shape)
    axes = []
    for index, size in zip(indices, builder.shape(x)[node.attrs["axis"] :], strict=False):
        if size == 1 and _is_lone_zero(builder, index):
            continue
        axis = counted_axis(builder, index)
        if axis is None or builder.shape(index)[axis] != size:
            return None
        axes.append(axis)
    return builder.reshape(x, _result(builder, node).shape) if axes == sorted(set(axes)) else None


def _unflatten_gathers(builder: Builder, node: Node) -> str | None:
    """`x.flatten()[i * K + j]` is `x[i, j]`, which is how ONNX's older export indexes a mask."""
    flat = producer(builder, node.input, "reshape") if node.op == "gather" and len(node.operands) == 2 else None
    if flat is None or node.attrs["axis"] or len(shape := builder.shape(flat.input)) != 2:
        return None
    found = match(builder, node.operand("index"), call("add", call("mul", "row", "width"), "column"))
    if found is None or flat.attrs["shape"][0] != shape[0] * shape[1]:
        return None
    width = call("range", start=shape[1], length=1)
    is_width = any(match(builder, found["width"], pattern) is not None for pattern in (width, call("reshape", width)))
    axis = counted_axis(builder, found["column"])
    if not (is_width and axis and builder.shape(found["column"])[axis] == shape[1]):
        return None
    gathered = builder.emit("gather", flat.input, found["row"], found["column"], axis=0)
    return builder.reshape(gathered, _result(builder, node).shape)


def _select_before_transposing(builder: Builder, node: Node) -> str | None:
    """`x.permute(...)[i]` moves only its own part, which is how queries, keys and values leave a joint layer."""
    part = producer(builder, node.input, "slice") if node.op == "reshape" else None
    turn = producer(builder, part.input, "transpose") if part and part.attrs["length"] == 1 else None
    if part is None or turn is None:
        return None
    order, shape = turn.attrs["order"], builder.shape(turn.input)
    axis = order[part.attrs["axis"]]
    selected = builder.slice(turn.input, axis, part.attrs["start"], 1)
    selected = builder.reshape(selected, shape[:axis] + shape[axis + 1 :])
    return builder.reshape(
        builder.transpose(selected, [other - (other > axis) for other in order if other != axis]), node.attrs["shape"]
    )


_REWRITES = (
    _fold_constants,
    _merge_views,
    _cancel_transposes,
    _drop_identities,
    _sink_broadcasts,
    _decide_position_tests,
    _unflatten_gathers,
    _drop_identity_gathers,
    _select_before_transposing,
    *PRODUCT_REWRITES,
)
