"""Which casts have native kernels. `emulation` takes any others off their nodes."""

from __future__ import annotations

from octavo import _core
from octavo.formats import INT8_TOKEN, UINT8_SAMPLE, UINT8_TENSOR, UINT8_TOKEN, Integer, Scaled
from octavo.graph.casts import OUTPUT, byte_scaling
from octavo.graph.ir import Cast, Graph, Node
from octavo.graph.ops.attention import INT8_CASTS


def _signed_bits(graph: Graph, node: Node) -> int | None:
    """The width of a weight that is stored as symmetric integers with scales."""
    format = node.casts["weight"].format if "weight" in node.casts else None
    fits = isinstance(format, Scaled) and isinstance(format.grid, Integer) and not format.has_zero_point
    return format.grid.bits if format and fits and not format.is_static and node.operands[1] in graph.codes else None


def weight_kernel(graph: Graph, layer: Node) -> str | None:
    """Which integer product can take a linear layer's or a convolution's weight."""
    bits = _signed_bits(graph, layer)
    if bits is None:
        return None
    block, depth = layer.casts["weight"].format.block, graph.codes[layer.operands[1]].length
    if block is not None and block % _core.INT4_RUN == 0 and bits == 4:
        return "int4"
    return "int8" if (block is None or block >= depth) and bits <= 8 and depth <= _core.MAX_INT8_DEPTH else None


def native_casts(graph: Graph, node: Node) -> dict[str, Cast]:
    """Those of a node's casts that its own kernel applies."""
    casts = node.casts
    if node.op == "attention" and {slot: cast for slot, cast in casts.items() if slot != OUTPUT} == INT8_CASTS:
        return dict(INT8_CASTS)
    if node.op == "embedding" and _signed_bits(graph, node) in (4, 8):
        return {"weight": casts["weight"]}
    if node.op == "linear" and "input" in casts and weight_kernel(graph, node):
        cast = casts["input"]
        has_bias = node.inputs[2] is None or node.inputs[2] in graph.stored
        is_dynamic = cast.scale is None and (cast.format in (UINT8_TOKEN, INT8_TOKEN) or cast == Cast(UINT8_TENSOR))
        if has_bias and (is_dynamic or byte_scaling(cast, graph.stored)):
            return {"input": cast, "weight": casts["weight"]}
    if node.op == "conv" and "input" in casts and weight_kernel(graph, node) == "int8":
        cast = casts["input"]
        if (node.inputs[2] is None or node.inputs[2] in graph.stored) and (
            cast == Cast(UINT8_SAMPLE) or byte_scaling(cast, graph.stored)
        ):
            return {"input": cast, "weight": casts["weight"]}
    return {}


def has_kernel(graph: Graph, node: Node) -> bool:
    """If not, the node runs through its NumPy meaning."""
    if node.op in ("linear", "conv", "recurrent") and not all(name in graph.stored for name in node.operands[1:3]):
        return False
    return node.op == "identity" or not node.casts or node.casts == native_casts(graph, node)
