"""Fused norms, embeddings, activations and products, taken apart into the nodes that our passes fuse."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from octavo.graph.ops.record import expect
from octavo.interop.onnx.importer.arithmetic import aten, gemm, hard_sigmoid, matmul, turned
from octavo.interop.onnx.importer.call import ABSENT, Call, Translator, Typed
from octavo.interop.onnx.importer.indexing import looked_up
from octavo.interop.onnx.importer.layers import convolution
from octavo.interop.onnx.importer.values import Values
from octavo.interop.pytorch.importer.aten.norms import norm

_EPSILON = 1e-12
_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip")


def _skip_norm(centre: bool, v: Values, c: Call) -> list[Any]:
    b, (x, skip, gain, *rest) = v.builder, v.tensors(c.inputs, 5 if centre else 4)
    shift, bias = rest if centre else (None, *rest)
    total = b.total(x, bias, skip)
    result = norm(b, total, b.shape(total)[-1:], gain, shift, c.attrs.get("epsilon", _EPSILON), centre)
    return [result, ABSENT, ABSENT, total] if any(c.wanted[1:]) else [result]


def embed_and_norm(v: Values, c: Call) -> list[Any]:
    """BERT's embeddings, the length of each row of the mask, and the embeddings before their norm."""
    b, (ids, segments, words, places, kinds, gain, shift, mask, positions) = v.builder, v.tensors(c.inputs, 9)
    batch, tokens = b.shape(ids)
    c.choice("mask_index_type", 1, 0)  # 0 only says that nothing reads the lengths
    positions = positions or b.reshape(b.range(tokens), (1, tokens))
    lookups = ((ids, words), (segments, kinds), (positions, places))
    total = b.total(*(at and looked_up(v, table, at) for at, table in lookups))
    lengths = b.reshape(b.reduce("sum", mask, 1), (batch,)) if mask else b.filled(0, "int64", (batch,))
    result = norm(b, total, b.shape(total)[-1:], gain, shift, c.attrs.get("epsilon", _EPSILON), True)
    return [result, Typed(lengths, ir.DataType.INT32), total]


def _biased(function: str, count: int, v: Values, c: Call) -> str:
    return v.builder.apply(function, v.builder.total(*v.tensors(c.inputs, count)))


def _quick_gelu(v: Values, c: Call) -> str:
    b, x, alpha = v.builder, v.tensor(c.inputs[0]), c.attrs.get("alpha", 1.702)
    return b.apply("silu", x) if alpha == 1 else b.apply("mul", x, b.apply("sigmoid", b.apply("mul", x, alpha)))


def _fused_matmul(v: Values, c: Call) -> str:
    def operand(place: int, side: str) -> str:
        x, rank = v.tensor(c.inputs[place]), v.rank(c.inputs[place])
        x = v.builder.transpose(x, (*range(1, rank - 1), 0, rank - 1)) if c.flag(f"transBatch{side}") else x
        return turned(v, x, c.flag(f"trans{side}"))

    return v.builder.apply("mul", matmul(v, operand(0, "A"), operand(1, "B")), c.attrs.get("alpha", 1))


def _activated(v: Values, x: str, name: str | None, parameters: Sequence[float]) -> str:
    if name == "HardSigmoid":
        return hard_sigmoid(v, x, *parameters)
    if name in ("Clip", "LeakyRelu"):
        expect(parameters, f"its {name} has no parameters")
        return aten("clamp" if name == "Clip" else "leaky_relu", v, x, *parameters)
    return aten(name.lower(), v, x) if name else x


def _fused_gemm(v: Values, c: Call) -> str:
    parameters = [c.attrs[name] for name in ("activation_alpha", "activation_beta") if name in c.attrs]
    return _activated(v, gemm(v, c), c.choice("activation", None, *_ACTIVATIONS), parameters)


def _fused_convolution(v: Values, c: Call) -> str:
    *operands, shortcut = v.tensors(c.inputs, 4)
    result = v.builder.total(convolution(v, replace(c, inputs=operands)), shortcut)
    return _activated(v, result, c.choice("activation", None, *_ACTIVATIONS), c.attrs.get("activation_params", ()))


FUSED: dict[str, Translator] = {
    "BiasAdd": lambda v, c: v.builder.total(*v.tensors(c.inputs, 3)),
    "BiasGelu": functools.partial(_biased, "gelu", 2),
    "EmbedLayerNormalization": embed_and_norm,
    "FastGelu": functools.partial(_biased, "gelu_tanh", 2),
    "FusedConv": _fused_convolution,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": functools.partial(_biased, "gelu", 1),
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": functools.partial(_skip_norm, True),
    "SkipSimplifiedLayerNormalization": functools.partial(_skip_norm, False),
}
