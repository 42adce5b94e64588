"""Which casts have native kernels. `emulation` takes any others off their nodes."""

from __future__ import annotations

from octavo.formats import INT8_TOKEN, UINT7_TENSOR, UINT8_SAMPLE, UINT8_TENSOR, UINT8_TOKEN
from octavo.graph.casts import OUTPUT, byte_scaling
from octavo.graph.ir import Cast, Graph, Node, Trait, op_of
from octavo.graph.ops.attention import HALF_CASTS, INT8_CASTS
from octavo.runtime.lowering.weight_formats import signed_bits, weight_format
from octavo.support.lazy_array import is_lazy

_TABLE_BITS = range(2, 9)  # the widths of codes that a lookup decodes


def native_casts(graph: Graph, node: Node) -> dict[str, Cast]:
    """Those of a node's casts that its own kernel applies."""
    casts = node.casts
    if node.op == "attention":
        inner = {slot: cast for slot, cast in casts.items() if slot != OUTPUT}
        is_plain = not (node.attrs["masks_queries"] or node.optional("position_rows"))
        return inner if inner == INT8_CASTS or (inner == HALF_CASTS and is_plain) else {}
    if node.op == "embedding" and node.weight in graph.codes and signed_bits(casts["weight"].format) in _TABLE_BITS:
        return {"weight": casts["weight"]}
    format = weight_format(graph, node) if node.has(Trait.GEMM) and "input" in casts else None
    if format is None or not (node.bias is None or node.bias in graph.stored):
        return {}
    cast = casts["input"]
    if node.has(Trait.WINDOWED):
        fits = format.filter_form and (cast == Cast(UINT8_SAMPLE) or byte_scaling(cast, graph.stored))
    else:
        by_tensor = cast == Cast(UINT8_TENSOR) or (cast == Cast(UINT7_TENSOR) and not graph.keeps_first_kernels)
        by_token = cast.scale is None and cast.format in (UINT8_TOKEN, INT8_TOKEN)
        fits = by_token or by_tensor or format.rounds_input or byte_scaling(cast, graph.stored)
    return {"input": cast, "weight": casts["weight"]} if fits else {}


def has_packed_weight(node: Node) -> bool:
    """Whether its kernel multiplies by its weight, which must then be a constant, packed ahead of time."""
    return node.has(Trait.WEIGHTED) and "bias" in op_of(node).places


def has_kernel(graph: Graph, node: Node) -> bool:
    """Whether a native step can compute the node with its casts. If not, it runs through its NumPy meaning."""
    if any(is_lazy(graph.constants.get(name)) for name in node.operands):
        return False  # a kernel would keep it in memory
    if has_packed_weight(node) and not all(name in graph.stored for name in (node.weight, node.bias) if name):
        return False
    return node.op == "identity" or not node.casts or node.casts == native_casts(graph, node)
