"""Recognises `softmax(q @ k * scale + biases) @ v` as attention. `masks` then reads the biases."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Graph, Node
from octavo.graph.ops.attention import HIDDEN
from octavo.graph.patterns import call, match, number_in

_DEEPEST = 8


@dataclass
class _Scores:
    query: str
    transposed_key: str
    scale: float = 1.0
    biases: list[str] = field(default_factory=list)


def recognise_attention(graph: Graph) -> Graph:
    return rewrite(graph, _attention)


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


def _attention(builder: Builder, node: Node) -> str | None:
    found = match(builder, node, call("matmul", call("softmax", "scores"), "value"))
    scores = _read_scores(builder, found["scores"]) if found else None
    if found is None or scores is None:
        return None
    query, value = scores.query, found["value"]
    key = builder.swap_axes(scores.transposed_key, -1, -2)
    shapes = [builder.shape(name) for name in (query, key, value)]
    fixed = [shapes[0][-1], shapes[2][-1], *shapes[0][1:-2]]
    if (
        len({shape[:-2] for shape in shapes}) != 1
        or len(shapes[0]) > 4
        or not all(isinstance(size, int) for size in fixed)
    ):
        return None
    bias = functools.reduce(functools.partial(builder.apply, "add"), scores.biases) if scores.biases else None
    return builder.attend(query, key, value, bias, scores.scale)
