"""Builds graphs node by node, and rewrites them. Every node is checked as it is added."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from octavo.formats import Codes
from octavo.graph.ir import Array, Cast, Graph, Input, Limits, Node, Origin, Stored, Type, type_of
from octavo.graph.sizes import Shape, Size
from octavo.graph.verify import infer_type
from octavo.support import limits
from octavo.support.lazy_array import is_lazy

Operand = str | float  # a value's name, or a number


class Builder:
    """Collects a graph's nodes. A repeat of an earlier one is not added again, so equal values have equal names."""

    def __init__(self) -> None:
        self.inputs: dict[str, Input] = {}
        self.limits: dict[str, Limits] = {}
        self.constants: dict[str, Array] = {}
        self.codes: dict[str, Codes] = {}
        self.stored: Stored = ChainMap[str, Any](self.constants, self.codes)
        self.producers: dict[str, Node] = {}
        self.types: dict[str, Type] = {}
        self._known: dict[Hashable, str] = {}
        self._reserved: set[str] = set()
        self._stem = "value"
        self._origin = Origin()

    @classmethod
    def beside(cls, graph: Graph) -> Builder:
        """A builder with this graph's inputs and constants, which keeps its nodes' names free for them."""
        builder = cls()
        builder.inputs, builder.limits = dict(graph.inputs), dict(graph.limits)
        builder.constants.update(graph.constants)
        builder.codes.update(graph.codes)
        builder.types = {name: graph.types[name] for name in (*graph.inputs, *graph.stored)}
        builder._known = {_scalar_key(array): name for name, array in graph.constants.items() if array.ndim == 0}
        builder._reserved = set(graph.types)
        return builder

    @classmethod
    def extending(cls, graph: Graph) -> Builder:
        builder = cls.beside(graph)
        for node in graph.nodes:
            builder.add(node, merge=False)
        return builder

    def graph(self, outputs: Mapping[str, str]) -> Graph:
        return self.successor_to(Graph({}, {}, {}, (), outputs, {}))

    def successor_to(self, graph: Graph, **changes: Any) -> Graph:
        """What was built, with the other graph's outputs and the rest of its interface, but for `changes`."""
        return replace(
            graph,
            inputs=dict(self.inputs),
            limits=dict(self.limits),
            constants=self.constants,
            codes=self.codes,
            nodes=tuple(self.producers.values()),
            types=self.types,
            **changes,
        ).pruned()

    def fresh_name(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self.types or name in self._reserved:
            name, count = f"{wanted}.{count}", count + 1
        return name

    def input(self, name: str, spec: Input) -> str:
        self.inputs[name] = spec
        self.types[name] = spec.type
        return name

    def constant(self, array: Array, name: str | None = None) -> str:
        key = _scalar_key(array) if array.ndim == 0 else None
        if key in self._known:
            return self._known[key]
        name = self.fresh_name(name or f"{self._stem}.constant")
        self.constants[name] = array if is_lazy(array) else np.asarray(array, order="C")
        self.types[name] = type_of(array)
        if key is not None:
            self._known[key] = name
        return name

    def shared_constant(self, array: Array, name: str) -> str:
        """A constant that all equal arrays share, so that the casts and nodes that name it compare equal."""
        key = array.shape, _scalar_key(array)
        if key not in self._known:
            self._known[key] = self.constant(array, name)
        return self._known[key]

    def quantized_constant(self, codes: Codes, name: str) -> str:
        name = self.fresh_name(name)
        self.codes[name], self.types[name] = codes, type_of(codes)
        return name

    def add(self, node: Node, merge: bool = True) -> str:
        key = _node_key(node)
        if merge and key in self._known:
            return self._known[key]
        limits.check(len(self.producers) + 1, limits.NODES, "the graph", "nodes")
        self.types[node.name] = infer_type(node, self.types, self.stored)
        self.producers[node.name] = node
        self._known[key] = node.name
        return node.name

    def stand_for(self, name: str, origin: Origin) -> None:
        """Nodes that are emitted from now on are named after a node of a source, and get its origin."""
        self._stem, self._origin = name, origin

    def compose(self, name: str, origin: Origin, build: Callable[[], Any]) -> Any:
        """Calls `build`, whose nodes stand for one node of a source: they get its origin, and the last its name."""
        self.stand_for(name, origin)
        before = len(self.producers)
        result = build()
        is_new = len(self.producers) > before and result == next(reversed(self.producers))
        if not is_new or name in self.types:
            return result
        del self.types[result]
        return self.add(replace(self.producers.pop(result), name=name), merge=False)

    def emit(self, op: str, *inputs: str | None, casts: Mapping[str, Cast] | None = None, **attrs: Any) -> str:
        name = self.fresh_name(f"{self._stem}.{attrs.get('function', op)}")
        return self.add(Node(name, op, inputs, attrs, casts or {}, self._origin))

    def emit_like(self, node: Node, **attrs: Any) -> str:
        """Emits a node with this one's operator, operands and casts, and its attributes but for these."""
        return self.emit(node.op, *node.inputs, casts=node.casts, **{**node.attrs, **attrs})

    def shape(self, value: str) -> Shape:
        return self.types[value].shape

    def dtype(self, value: str) -> str:
        return self.types[value].dtype

    def scalar(self, number: float, dtype: str) -> str:
        with np.errstate(over="ignore"):
            return self.constant(np.asarray(number).astype(dtype))

    def apply(self, function: str, *operands: Operand) -> str:
        """An elementwise function. Numbers take the dtype of the last named operand, or for `where`, are floats."""
        named = [operand for operand in operands[function == "where" :] if isinstance(operand, str)]
        dtype = self.dtype(named[-1]) if named else "float32"
        values = [operand if isinstance(operand, str) else self.scalar(operand, dtype) for operand in operands]
        return self.emit("elementwise", *values, function=function)

    def cast(self, x: str, cast: Cast) -> str:
        """Casts a value in an identity node of its own."""
        return self.emit("identity", x, casts={"input": cast})

    def convert(self, x: str, dtype: str) -> str:
        return x if self.dtype(x) == dtype else self.emit("convert", x, dtype=dtype)

    def reshape(self, x: str, shape: Sequence[Size]) -> str:
        return x if self.shape(x) == tuple(shape) else self.emit("reshape", x, shape=tuple(shape))

    def with_rank(self, x: str, rank: int) -> str:
        """Adds leading axes of 1."""
        return self.reshape(x, (1,) * (rank - self.types[x].rank) + self.shape(x))

    def broadcast(self, x: str, shape: Sequence[Size]) -> str:
        return x if self.shape(x) == tuple(shape) else self.emit("broadcast", x, shape=tuple(shape))

    def filled(self, number: float, dtype: str, shape: Sequence[Size]) -> str:
        return self.broadcast(self.scalar(number, dtype), shape)

    def total(self, *terms: str | None) -> str:
        """The sum of the terms that are given, in order."""
        return functools.reduce(functools.partial(self.apply, "add"), filter(None, terms))

    def wrapped(self, x: str, lowest: int, count: int) -> str:
        """An integer's low bits, as one of `count` values from `lowest` on."""
        turns = self.apply("floor_div", self.apply("add", x, -lowest), count)
        return self.apply("sub", x, self.apply("mul", turns, count))

    def transpose(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else self.emit("transpose", x, order=tuple(order))

    def swap_axes(self, x: str, first: int, second: int) -> str:
        order = list(range(self.types[x].rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(x, order)

    def slice(self, x: str, axis: int, start: Size, length: Size, step: int = 1) -> str:
        if (start, length, step) == (0, self.shape(x)[axis], 1):
            return x
        return self.emit("slice", x, axis=axis, start=start, length=length, step=step)

    def range(self, length: Size, start: Size = 0, step: int = 1) -> str:
        return self.emit("range", start=start, length=length, step=step)

    def size_value(self, size: Size) -> str:
        return self.scalar(size, "int64") if isinstance(size, int) else self.reshape(self.range(1, size), ())

    def reduce(self, reduction: str, x: str, axis: int) -> str:
        return self.emit("reduce", x, axis=axis, reduction=reduction)

    def attend(
        self,
        query: str,
        key: str,
        value: str,
        bias: str | None,
        scale: float,
        causal: bool = False,
        casts: Mapping[str, Cast] | None = None,
        soft_cap: float = 0.0,
    ) -> str:
        """Attention on PyTorch's layout, [..., heads, tokens, depth]. Passes cancel the transposes."""

        def by_token(x: str) -> str:
            batch, heads, tokens, depth = self.shape(as_heads(x))
            return self.reshape(self.swap_axes(as_heads(x), 1, 2), (batch, tokens, heads * depth))

        def as_heads(x: str) -> str:
            shape = self.shape(x)
            return self.reshape(x, (shape[0], 1, *shape[1:])) if len(shape) == 3 else self.with_rank(x, 4)

        batch, heads, tokens, _ = self.shape(as_heads(query))
        depth = self.shape(value)[-1]
        if bias is not None:
            bias = as_heads(self.with_rank(bias, self.types[query].rank))
        mixed = self.emit(
            "attention",
            *map(by_token, (query, key, value)),
            *(None, bias, None),
            casts=casts,
            heads=heads,
            key_heads=self.shape(as_heads(key))[1],
            scale=float(scale),
            causal=causal,
            soft_cap=float(soft_cap),
        )
        by_head = self.swap_axes(self.reshape(mixed, (batch, tokens, heads, depth)), 1, 2)
        return self.reshape(by_head, (*self.shape(query)[:-1], depth))


def _scalar_key(array: Array) -> Hashable:
    return array.dtype.name, array.tobytes()


def _node_key(node: Node) -> Hashable:
    return node.op, node.inputs, tuple(sorted(node.attrs.items())), frozenset(node.casts.items())


@dataclass(frozen=True)
class Declined:
    """Why a rewrite that nearly matched did not apply. It is false, like the None of one that came nowhere near."""

    why: str  # names no value, so that equal layers give equal reasons

    def __bool__(self) -> Literal[False]:
        return False


class Missed(NamedTuple):
    """An optimization that a node, or with None the whole graph, goes without. It reads "`what`, because `why`"."""

    node: Node | None
    what: str
    why: str


# Given a node whose inputs are already rewritten: the value that replaces it, or else the node is kept.
Rewrite = Callable[[Builder, Node], str | Declined | None]


def rewrite(graph: Graph, *rewrites: Rewrite) -> Graph:
    """Rebuilds the graph, offering each node to the rewrites in turn."""
    builder = Builder.beside(graph)
    renamed: dict[str, str] = {}

    def replacement(node: Node) -> str | None:
        return next((value for attempt in rewrites if isinstance(value := attempt(builder, node), str)), None)

    for old in graph.nodes:
        node = replace(old, inputs=tuple(name and renamed.get(name, name) for name in old.inputs))
        value = builder.compose(node.name, node.origin, functools.partial(replacement, node))
        renamed[node.name] = value or builder.add(node)
    return builder.successor_to(
        graph,
        outputs={name: renamed.get(value, value) for name, value in graph.outputs.items()},
        extra_outputs={name: renamed.get(value, value) for name, value in graph.extra_outputs.items()},
        ranges={renamed.get(value, value): seen for value, seen in graph.ranges.items()},
        peaks={renamed.get(value, value): seen for value, seen in graph.peaks.items()},
    )
