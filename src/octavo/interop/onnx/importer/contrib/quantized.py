"""ONNX Runtime's operators on 8-bit codes. Each is the float operator between the casts that it stands for."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from octavo.interop.onnx.importer.arithmetic import aten, gemm, matmul
from octavo.interop.onnx.importer.call import Call, Translator, Typed
from octavo.interop.onnx.importer.contrib.fused import embed_and_norm
from octavo.interop.onnx.importer.integer_products import dequantized_bias, operand_at, result_at
from octavo.interop.onnx.importer.layers import LAYERS, global_pool
from octavo.interop.onnx.importer.quantization import QUANTIZATION, Scales, dequantized, dynamic_codes
from octavo.interop.onnx.importer.shapes import concatenated
from octavo.interop.onnx.importer.values import Values


def _biased_product(v: Values, x: Any, weight: Any, bias: Any) -> str:
    return v.builder.total(matmul(v, x, weight), None if bias is None else v.tensor(bias))


def _dynamic_product(v: Values, c: Call) -> str:
    codes = dynamic_codes(v, c.inputs[0])
    return _biased_product(v, dequantized(v, codes, codes.scales), operand_at(v, c, 1, -1), c.optional(4))


def _product_to_float(v: Values, c: Call) -> str:
    codes, weight, scale, weight_scale, zero_point, weight_zero_point, bias = map(c.optional, range(7))
    x = dequantized(v, codes, Scales(scale, zero_point, -1))
    return _biased_product(v, x, dequantized(v, weight, Scales(weight_scale, weight_zero_point, -1)), bias)


def _gemm(v: Values, c: Call) -> Any:
    operands = [operand_at(v, c, 0, 0), operand_at(v, c, 3, 0 if c.flag("transB") else 1), dequantized_bias(v, c, 6)]
    attrs = {"transA": c.flag("transA"), "transB": c.flag("transB")} | dict.fromkeys(
        ("alpha", "beta"), c.attrs.get("alpha", 1)
    )
    result = gemm(v, replace(c, inputs=operands, attrs=attrs))
    return result if c.optional(7) is None else result_at(v, c, 7, result)


def _embed_and_norm(v: Values, c: Call) -> list[Any]:
    """QEmbedLayerNormalization: five parameters, then the mask, their five scales, and their five zero points."""
    parameters = [
        None
        if c.optional(place) is None
        else dequantized(v, c.inputs[place], Scales(c.inputs[place + 6], c.inputs[place + 11]))
        for place in range(2, 7)
    ]
    return embed_and_norm(v, replace(c, inputs=[*c.inputs[:2], *parameters, c.optional(7)]))[:2]


def _binary(name: str, v: Values, c: Call) -> Typed:
    return result_at(v, c, 6, aten(name, v, operand_at(v, c, 0, 0), operand_at(v, c, 3, 0)))


def _unary(translator: Translator, v: Values, c: Call) -> Typed:
    c.choice("channels_last", 0)
    return result_at(v, c, 3, translator(v, replace(c, inputs=[operand_at(v, c, 0, 0)])))


def _concat(v: Values, c: Call) -> Typed:
    parts = [v.tensor(operand_at(v, c, first, 0)) for first in range(2, len(c.inputs), 3)]
    return result_at(v, c, 0, concatenated(v, parts, c.attrs["axis"]))


QUANTIZED: dict[str, Translator] = {
    "DequantizeLinear": QUANTIZATION["DequantizeLinear"],
    "DynamicQuantizeMatMul": _dynamic_product,
    "MatMulIntegerToFloat": _product_to_float,
    "QEmbedLayerNormalization": _embed_and_norm,
    "QGemm": _gemm,
    "QLinearAdd": functools.partial(_binary, "add"),
    "QLinearAveragePool": functools.partial(_unary, LAYERS["AveragePool"]),
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": functools.partial(_unary, functools.partial(global_pool, "sum")),
    "QLinearMul": functools.partial(_binary, "mul"),
    "QLinearSigmoid": functools.partial(_unary, lambda v, c: aten("sigmoid", v, c.inputs[0])),
    "QuantizeLinear": QUANTIZATION["QuantizeLinear"],
}
