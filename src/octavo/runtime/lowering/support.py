"""Which casts have native kernels. A node with any others runs through its NumPy meaning."""

from __future__ import annotations

from octavo import _core
from octavo.formats import INT8_CHANNEL, UINT8_TOKEN
from octavo.graph.ir import Graph, Node, is_codes
from octavo.graph.ops.attention import INT8_CASTS


def _has_int8_weight(graph: Graph, node: Node) -> bool:
    weight = graph.constants.get(node.operands[1])
    return weight is not None and is_codes(weight) and node.casts["weight"].format == INT8_CHANNEL


def has_kernel(graph: Graph, node: Node) -> bool:
    if node.op == "attention":
        return not node.casts or node.casts == INT8_CASTS
    if node.op == "embedding":
        return not node.casts or _has_int8_weight(graph, node)
    if node.op != "linear":
        return True
    if not all(name in graph.constants for name in node.operands[1:]):
        return False
    if not node.casts:
        return True
    cast = node.casts.get("input")
    dynamic = cast is not None and cast.format == UINT8_TOKEN and cast.scale is None
    return (
        dynamic and _has_int8_weight(graph, node) and graph.constants[node.operands[1]].shape[1] <= _core.MAX_INT8_DEPTH
    )
