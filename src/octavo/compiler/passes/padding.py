"""Moves zeros that a model puts around an image into the padding of the convolution that reads it.

Models from TensorFlow pad before each layer, and causal convolutions pad on one side. Left apart, each such padding
would copy its image, in float.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from octavo.graph.builder import Builder, rewrite
from octavo.graph.ir import Graph, Node
from octavo.graph.ops.windows import LARGEST_SETTING
from octavo.graph.patterns import before_views, producer


class _Margins(NamedTuple):
    inside: str
    before: int
    after: int


def fold_padding(graph: Graph) -> Graph:
    return rewrite(graph, _fold) if any(graph.nodes_of("conv")) else graph


def _fold(builder: Builder, node: Node) -> str | None:
    if node.op != "conv" or node.casts:
        return None
    turn = producer(builder, node.input, "transpose")
    image, order = (turn.input, turn.attrs["order"]) if turn else (node.input, range(builder.types[node.input].rank))
    before, after = list(node.attrs["before"]), list(node.attrs["after"])
    while (join := producer(builder, image, "concat")) and not join.casts:
        axis, margins = order.index(join.attrs["axis"]) - 1, _margins(builder, join)
        if margins is None or axis not in range(len(before)):
            break
        widths = before[axis] + margins.before, after[axis] + margins.after
        if max(widths) > LARGEST_SETTING:
            break
        image, (before[axis], after[axis]) = margins.inside, widths
    if image == (turn or node).input:
        return None
    inputs = builder.transpose(image, tuple(order)) if turn else image, *node.inputs[1:]
    attrs = {**node.attrs, "before": tuple(before), "after": tuple(after)}
    return builder.add(replace(node, inputs=inputs, attrs=attrs))


def _margins(builder: Builder, join: Node) -> _Margins | None:
    """What a concatenation is, if it only puts fixed numbers of zeros around one value."""
    parts = join.operands
    real = [place for place, part in enumerate(parts) if not _is_zero(builder, part)]
    if len(real) != 1:
        return None
    lengths = [builder.shape(part)[join.attrs["axis"]] for part in parts]
    before, after = sum(lengths[: real[0]]), sum(lengths[real[0] + 1 :])
    return _Margins(parts[real[0]], before, after) if isinstance(before, int) and isinstance(after, int) else None


def _is_zero(builder: Builder, value: str) -> bool:
    value = before_views(builder, value, "broadcast", "transpose", "reshape")
    return value in builder.constants and not builder.constants[value].any()
