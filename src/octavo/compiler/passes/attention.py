"""Recognises `softmax(q @ k * scale + biases) @ v` as attention. `masks` then reads the biases."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from octavo.compiler.passes.heads import part_heads_from_batch
from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Graph, Node
from octavo.graph.ops.attention import HIDDEN, INT8_CASTS
from octavo.graph.patterns import call, match, number_in, producer

_DEEPEST = 8
_LOWEST = -3e38  # about the least float32


@dataclass
class _Scores:
    query: str
    transposed_key: str
    scale: float = 1.0
    biases: list[str] = field(default_factory=list)


def recognise_attention(graph: Graph) -> Graph:
    return rewrite(part_heads_from_batch(graph), as_attention)


def _read_scores(builder: Builder, value: str, depth: int = 0) -> _Scores | None:
    node = builder.producers.get(value)
    if node is None or depth > _DEEPEST:
        return None
    if node.op == "matmul":
        return _Scores(node.operands[0], node.operands[1])
    if node.kind in ("add", "mul", "div"):
        for inner, other in (node.operands, node.operands[::-1])[: 1 if node.kind == "div" else 2]:
            number = number_in(builder, other)
            if builder.shape(inner) != builder.shape(value) or not (number or node.kind == "add"):
                continue
            if scores := _read_scores(builder, inner, depth + 1):
                if node.kind == "add":
                    scores.biases.append(other)
                else:
                    assert number
                    scores.scale *= number if node.kind == "mul" else 1 / number
                    scores.biases = [builder.apply(node.kind, bias, other) for bias in scores.biases]
                return scores
    if node.kind == "maximum" and (floor := number_in(builder, node.operands[1])) and floor <= _LOWEST:
        return _read_scores(builder, node.operands[0], depth + 1)  # it only keeps a sum of masks finite
    if node.kind == "where":
        condition, *choices = node.operands
        for kept in (0, 1):
            fill = number_in(builder, choices[1 - kept])
            hides = fill is not None and fill <= HIDDEN and builder.shape(choices[kept]) == builder.shape(value)
            if hides and (scores := _read_scores(builder, choices[kept], depth + 1)):
                assert fill is not None
                scores.biases.append(builder.apply("where", condition, *((fill, 0.0) if kept else (0.0, fill))))
                return scores
    return None


def _unscaled(builder: Builder, value: str) -> tuple[str, float]:
    """Queries or keys without a factor that was put on them, which would keep their three products apart."""
    node = producer(builder, value, "mul", "div", "reshape", "transpose")
    if node is not None and node.op != "elementwise":
        inner, factor = _unscaled(builder, node.operands[0])
        return (value, 1) if factor == 1 else (builder.emit(node.op, inner, **node.attrs), factor)
    number = number_in(builder, node.operands[1]) if node else None
    if node is None or not number or builder.shape(node.operands[0]) != builder.shape(value):
        return value, 1
    return node.operands[0], number if node.kind == "mul" else 1 / number


def as_attention(builder: Builder, node: Node, with_casts: Callable[[str], str] = lambda value: value) -> str | None:
    """`with_casts` gives a value as it is after any casts that the matcher was not shown."""
    weights = call("softmax", "scores")
    # ONNX's export spells out that a query which sees no key gives zeros.
    guarded = call("where", call("not", call("equal", weights, weights)), 0, weights)
    found = match(builder, node, call("matmul", weights, "value")) or match(
        builder, node, call("matmul", guarded, "value")
    )
    scores = _read_scores(builder, found["scores"]) if found else None
    if found is None or scores is None:
        return None
    (query, query_factor), (key, key_factor) = (
        _unscaled(builder, name) for name in (scores.query, scores.transposed_key)
    )
    query, key, value = (_cast_at_source(builder, name, with_casts) for name in (query, key, found["value"]))
    key, is_rounded = builder.swap_axes(key, -1, -2), producer(builder, with_casts(node.operands[0]), "identity")
    shapes = [builder.shape(name) for name in (query, key, value)]
    fixed = [shapes[0][-1], shapes[2][-1], *shapes[0][1:-2]]
    if (
        len({shape[:-2] for shape in shapes}) != 1
        or len(shapes[0]) > 4
        or not all(isinstance(size, int) for size in fixed)
    ):
        return None
    bias = functools.reduce(functools.partial(builder.apply, "add"), scores.biases) if scores.biases else None
    scale = scores.scale * query_factor * key_factor
    return builder.attend(query, key, value, bias, scale, casts=INT8_CASTS if is_rounded else None)


def _cast_at_source(builder: Builder, value: str, with_casts: Callable[[str], str]) -> str:
    view = producer(builder, value, "reshape", "transpose")
    if view is None:
        return with_casts(value)
    return builder.emit(view.op, _cast_at_source(builder, view.operands[0], with_casts), **view.attrs)
