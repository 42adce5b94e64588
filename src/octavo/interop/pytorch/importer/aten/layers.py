"""Products and attention."""

from __future__ import annotations

import math

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import expect
from octavo.interop.pytorch.importer.aten.registry import handles


@handles("matmul mm bmm mv dot")
def _matmul(b: Builder, out: Type, left: str, right: str) -> str:
    expect(out.dtype == "float32", "on integers")
    right = b.reshape(right, (*b.shape(right), 1)) if b.types[right].rank == 1 else right
    return b.reshape(b.emit("matmul", b.with_rank(left, max(2, b.types[left].rank)), right), out.shape)


@handles("linear")
def _linear(b: Builder, out: Type, x: str, weight: str, bias: str | None = None) -> str:
    if b.types[weight].rank == 2 and weight in b.constants and (bias is None or bias in b.constants):
        return b.emit("linear", x, weight, bias)
    product = _matmul(b, out, x, b.swap_axes(weight, 0, -1))
    return product if bias is None else b.apply("add", product, bias)


@handles("addmm baddbmm")
def _addmm(b: Builder, out: Type, bias: str, left: str, right: str, beta: float = 1, alpha: float = 1) -> str:
    product = b.apply("mul", _matmul(b, out, left, right), alpha)
    return b.apply("add", product, b.apply("mul", bias, beta)) if beta else product


@handles("addbmm")
def _addbmm(b: Builder, out: Type, bias: str, left: str, right: str, **factors: float) -> str:
    """A sum of products, which is one product along their joined depths."""
    depth = sizes.product(b.shape(right)[:2])
    left, right = b.reshape(b.swap_axes(left, 0, 1), (out.shape[0], depth)), b.reshape(right, (depth, out.shape[1]))
    return _addmm(b, out, bias, left, right, **factors)


@handles("bilinear")
def _bilinear(b: Builder, out: Type, left: str, right: str, weight: str, bias: str | None = None) -> str:
    outputs, width, depth = b.shape(weight)
    rows = out.shape[:-1]
    halfway = _linear(b, Type(out.dtype, (*rows, outputs * width)), right, b.reshape(weight, (outputs * width, depth)))
    terms = b.apply("mul", b.reshape(halfway, (*out.shape, width)), b.reshape(left, (*rows, 1, width)))
    result = b.reshape(b.reduce("sum", terms, out.rank), out.shape)
    return result if bias is None else b.apply("add", result, bias)


@handles("scaled_dot_product_attention")
def _attention(
    b: Builder,
    out: Type,
    query: str,
    key: str,
    value: str,
    attn_mask: str | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> str:
    expect(dropout_p == 0, "with dropout, which is random")
    if attn_mask is not None and b.dtype(attn_mask) == "bool":
        attn_mask = b.apply("where", attn_mask, 0.0, -math.inf)
    depth = b.shape(query)[-1]
    expect(isinstance(depth, int), "with heads of varying size")
    return b.attend(
        query, key, value, attn_mask, sizes.evaluate(depth, {}) ** -0.5 if scale is None else scale, is_causal
    )
