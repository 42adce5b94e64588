"""Products, lookups, norms and attention."""

from __future__ import annotations

import math
from typing import Any

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.importers.pytorch.aten.creation import filled
from octavo.importers.pytorch.aten.registry import axis_of, handles, refuse_unless


@handles("matmul mm bmm mv dot")
def _matmul(b: Builder, out: Type, left: str, right: str) -> str:
    refuse_unless(out.dtype == "float32", "on integers")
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


handles("embedding")(lambda b, out, table, ids, *_, **__: b.emit("embedding", ids, table, None))


def norm(
    b: Builder, x: str, shape: list[int], gain: str | None, shift: str | None, epsilon: float, centre: bool
) -> str:
    flat = Type("float32", (math.prod(shape),))
    gain, shift = (
        filled(b, flat, fill) if given is None else b.reshape(given, flat.shape)
        for given, fill in ((gain, 1), (shift, 0))
    )
    rows = b.reshape(x, (*b.shape(x)[: -len(shape)], *flat.shape))
    return b.reshape(b.emit("norm", rows, gain, shift, epsilon=float(epsilon), centre=centre), b.shape(x))


handles("layer_norm")(
    lambda b, out, x, shape, weight=None, bias=None, eps=1e-5, *_: norm(b, x, shape, weight, bias, eps, True)
)
handles("rms_norm")(
    lambda b, out, x, shape, weight=None, eps=None: norm(
        b, x, shape, weight, None, 2**-23 if eps is None else eps, False
    )
)


@handles("softmax _softmax")
def _softmax(b: Builder, out: Type, x: str, dim: int, *_: Any, **__: Any) -> str:
    return b.swap_axes(b.emit("softmax", b.swap_axes(b.convert(x, "float32"), dim, -1)), dim, -1)


@handles("log_softmax _log_softmax")
def _log_softmax(b: Builder, out: Type, x: str, dim: int, *_: Any, **__: Any) -> str:
    below = b.apply("sub", x, b.reduce("max", x, axis_of(b, x, dim)))
    return b.apply("sub", below, b.apply("log", b.reduce("sum", b.apply("exp", below), axis_of(b, x, dim))))


def _batch_norm(b: Builder, x: str, weight: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> str:
    refuse_unless(mean is not None, "with the statistics of each batch")
    channels = (b.shape(x)[1], *[1] * (b.types[x].rank - 2))
    gain = b.apply("div", weight or 1, b.apply("sqrt", b.apply("add", variance, epsilon)))
    centred = b.apply("sub", x, b.reshape(mean, channels))
    return b.apply("add", b.apply("mul", centred, b.reshape(gain, channels)), b.reshape(bias, channels) if bias else 0)


handles("batch_norm")(
    lambda b, out, x, weight, bias, mean, variance, training, momentum, eps, *_: _batch_norm(
        b, x, weight, bias, None if training else mean, variance, eps
    )
)
handles("_native_batch_norm_legit_no_training")(
    lambda b, out, x, weight, bias, mean, variance, momentum, eps: [
        _batch_norm(b, x, weight, bias, mean, variance, eps)
    ]
)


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
    refuse_unless(dropout_p == 0, "with dropout, which is random")
    if attn_mask is not None and b.dtype(attn_mask) == "bool":
        attn_mask = b.apply("where", attn_mask, 0.0, -math.inf)
    depth = b.shape(query)[-1]
    refuse_unless(isinstance(depth, int), "with heads of varying size")
    return b.attend(
        query, key, value, attn_mask, sizes.evaluate(depth, {}) ** -0.5 if scale is None else scale, is_causal
    )
