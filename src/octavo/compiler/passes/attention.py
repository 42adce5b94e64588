"""Recognises `softmax(cap(q @ k * scale) + biases) @ v` as attention. `masks` then reads the biases."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from octavo.compiler.passes.heads import part_heads_from_batch
from octavo.graph.builder import Builder, Declined, rewrite
from octavo.graph.ir import Graph, Node, Trait
from octavo.graph.ops.attention import HIDDEN, INT8_CASTS
from octavo.graph.patterns import call, match, number_in, producer, scaled_by_number

_DEEPEST = 12
_LOWEST = -3e38  # about the least float32


@dataclass
class _Scores:
    """What softmax takes, as `query @ transposed_key * scale`, under any soft cap, `+ sum(biases)`."""

    query: str
    transposed_key: str
    scale: float = 1.0
    soft_cap: float = 0.0
    biases: list[str] = field(default_factory=list)


def recognise_attention(graph: Graph) -> Graph:
    return rewrite(part_heads_from_batch(graph), as_attention)


def _read_scores(builder: Builder, value: str, depth: int = 0) -> _Scores | Declined:
    node = builder.producers.get(value)
    if node is None or depth > _DEEPEST:
        return Declined("its scores do not come straight from a product of queries and keys")
    if node.op == "matmul":
        return _Scores(node.input, node.operand("multiplier"))
    if node.kind == "maximum" and (floor := number_in(builder, node.operands[1])) and floor <= _LOWEST:
        return _read_scores(builder, node.input, depth + 1)  # it only keeps a sum of masks finite
    if node.kind == "tanh":
        capped = _read_scores(builder, node.input, depth + 1)
        if isinstance(capped, Declined):
            return capped
        if capped.biases or capped.soft_cap:
            return Declined("its scores go through tanh after a bias, a mask or another tanh")
        return replace(capped, soft_cap=1.0)
    refusals = []
    for inner, other in _ways_through(builder, node):
        scores, number = _read_scores(builder, inner, depth + 1), number_in(builder, other)
        if isinstance(scores, Declined):
            refusals.append(scores)
            continue
        if node.kind == "add":
            scores.biases.append(other)
        elif node.kind == "where":
            condition, *choices = node.operands
            scores.biases.append(builder.apply("where", condition, *(number_in(builder, c) or 0.0 for c in choices)))
        elif number:
            factor = number if node.kind == "mul" else 1 / number
            scores.scale, scores.soft_cap = scores.scale * factor, scores.soft_cap and scores.soft_cap * abs(factor)
            scores.biases = [builder.apply(node.kind, bias, other) for bias in scores.biases]
        return scores
    return refusals[0] if refusals else Declined(f"its scores go through {node.kind}, which is no scale, bias or mask")


def _ways_through(builder: Builder, node: Node) -> Iterator[tuple[str, str]]:
    """Each operand that may hold the scores, with the bias, scale or fill that the node applies to it."""
    if node.kind not in ("add", "mul", "div", "where"):
        return
    pair = node.operands[-2:]
    for inner, other in [pair] if node.kind == "div" else [pair, pair[::-1]]:
        number = number_in(builder, other)
        applies = node.kind == "add" or (number and (node.kind != "where" or number <= HIDDEN))
        if applies and builder.shape(inner) == builder.shape(node.name):
            yield inner, other


def unscaled(builder: Builder, value: str) -> tuple[str, float]:
    """Queries or keys without a factor that was put on them, which would keep their three products apart."""
    if view := producer(builder, value, Trait.REARRANGES):
        inner, factor = unscaled(builder, view.input)
        return (value, 1) if factor == 1 else (builder.emit_like(view.with_operands(input=inner)), factor)
    node = producer(builder, value, "mul", "div")
    scaled = scaled_by_number(builder, node) if node else None
    return scaled if scaled and builder.shape(scaled[0]) == builder.shape(value) else (value, 1)


def as_attention(builder: Builder, node: Node, with_casts: Callable[[str], str] = lambda x: x) -> str | Declined | None:
    """Rewrites the product with the values. `with_casts` puts back any casts that the matcher was not shown."""
    weights = call("softmax", "scores")
    # ONNX's export spells out that a query which sees no key gives zeros.
    guarded = call("where", call("not", call("equal", weights, weights)), 0, weights)
    found = match(builder, node, call("matmul", weights, "value")) or match(
        builder, node, call("matmul", guarded, "value")
    )
    if found is None:
        between = producer(builder, node.input, Trait.POINTWISE) if node.op == "matmul" else None
        is_near = between and any(producer(builder, name, "softmax") for name in between.operands)
        return Declined(f"its probabilities go through {between.kind}") if between and is_near else None
    if isinstance(scores := _read_scores(builder, found["scores"]), Declined):
        return scores
    (query, query_factor), (key, key_factor) = (
        unscaled(builder, name) for name in (scores.query, scores.transposed_key)
    )
    query, key, value = (_cast_at_source(builder, name, with_casts) for name in (query, key, found["value"]))
    key, is_rounded = builder.swap_axes(key, -1, -2), producer(builder, with_casts(node.input), "identity")
    shapes = [builder.shape(name) for name in (query, key, value)]
    if len({shape[:-2] for shape in shapes}) != 1 or len(shapes[0]) > 4:
        return Declined("its queries, keys and values are not all [batch, heads, tokens, depth] with the same heads")
    if not all(isinstance(size, int) for size in (shapes[0][-1], shapes[2][-1], *shapes[0][1:-2])):
        return Declined("the number or the depth of its heads varies with the input")
    bias = builder.total(*scores.biases) if scores.biases else None
    scale = scores.scale * query_factor * key_factor
    return builder.attend(
        query, key, value, bias, scale, casts=INT8_CASTS if is_rounded else None, soft_cap=scores.soft_cap
    )


def _cast_at_source(builder: Builder, value: str, with_casts: Callable[[str], str]) -> str:
    view = producer(builder, value, Trait.REARRANGES)
    if view is None:
        return with_casts(value)
    return builder.emit_like(view.with_operands(input=_cast_at_source(builder, view.input, with_casts)))
