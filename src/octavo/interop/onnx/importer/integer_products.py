"""Products and convolutions of codes: the QLinear operators, and those of dynamic quantization."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.graph.ops.record import expect
from octavo.interop.onnx.importer.arithmetic import matmul
from octavo.interop.onnx.importer.call import Call, Translator, Typed
from octavo.interop.onnx.importer.layers import convolution
from octavo.interop.onnx.importer.quantization import Chosen, Quantized, Scales, dequantized, quantized
from octavo.interop.onnx.importer.values import Deferred, Values, is_known


def operand_at(v: Values, c: Call, first: int, axis: int) -> Any:
    """The float operand that three inputs stand for: codes, their scale and their zero point."""
    return dequantized(v, c.inputs[first], Scales(c.inputs[first + 1], c.optional(first + 2), axis))


def result_at(v: Values, c: Call, first: int, x: str) -> Typed:
    """A result's codes, for the scale and the zero point that two inputs give."""
    element_type = c.typed(first + 1).element_type or c.element_type(0)
    return quantized(v, x, element_type, Scales(c.inputs[first], c.optional(first + 1)))


def _linear_product(v: Values, c: Call) -> Typed:
    return result_at(v, c, 6, matmul(v, operand_at(v, c, 0, -2), operand_at(v, c, 3, -1)))


def dequantized_bias(v: Values, c: Call, place: int) -> Array | None:
    """A bias of integers, whose scale is the input's times the weight's."""
    if c.optional(place) is None:
        return None
    return np.asarray(
        v.constant(c.inputs[place], "bias") * v.constant(c.inputs[1], "scale") * v.constant(c.inputs[4], "scale"),
        np.float32,
    )


def _linear_convolution(v: Values, c: Call) -> Typed:
    operands = [operand_at(v, c, 0, 1), operand_at(v, c, 3, 0), dequantized_bias(v, c, 8)]
    return result_at(v, c, 6, convolution(v, replace(c, inputs=operands)))


@dataclass(frozen=True)
class _Sums(Deferred):
    """The integer sums of a dynamically quantized layer, until they are multiplied by both of its scales."""

    source: str
    rank: int
    output_axis: int  # counted from the end
    layer: Callable[[Array], str]  # gives the layer's result, for its weight's scales

    def computed(self, v: Values) -> str:
        raise OctavoError(
            "it reads an integer layer's sums, which Octavo takes only into the product with their scales"
        )


@dataclass(frozen=True)
class _BothScales(Deferred):
    """An input's chosen scale times a weight's scales."""

    chosen: Chosen
    of_weight: Array

    def computed(self, v: Values) -> str:
        return v.builder.apply("mul", v.tensor(self.chosen), v.tensor(self.of_weight))


def _integer_layer(is_convolution: bool, v: Values, c: Call) -> _Sums:
    codes, weight, zero_point, weight_zero_point = map(c.optional, range(4))
    is_dynamic = isinstance(codes, Quantized) and codes.is_dynamic_with(codes.scales.scale, zero_point)
    expect(is_dynamic, "its input does not come from a DynamicQuantizeLinear")
    expect(is_known(weight) and (is_convolution or weight.ndim == 2), "its weight is not a constant matrix")
    x = dequantized(v, codes, codes.scales)

    def layer(scale: Array) -> str:
        shift = None if weight_zero_point is None else v.constant(weight_zero_point, "zero point")
        scale = np.broadcast_to(scale.ravel(), max(scale.size, 1 if shift is None else shift.size))
        coded = dequantized(v, weight, Scales(scale, shift, 0 if is_convolution else 1))
        return convolution(v, replace(c, inputs=[x, coded])) if is_convolution else matmul(v, x, coded)

    # A trial on floats reads the attributes now, and finds any sizes that do not fit.
    trial = v.builder.broadcast(v.builder.scalar(0, "float32"), weight.shape)
    rank = v.rank(convolution(v, replace(c, inputs=[x, trial])) if is_convolution else matmul(v, x, trial))
    return _Sums(codes.source, rank, 1 - rank if is_convolution else -1, layer)


def on_integer_sums(op: str, v: Values, c: Call) -> Any:
    """The result of a Cast or a Mul that scales an integer layer's sums, or None if this is not one."""
    if op == "Cast" and isinstance(c.inputs[0], _Sums) and c.attrs["to"] == ir.DataType.FLOAT:
        return c.inputs[0]
    for left, right in (c.inputs[:], c.inputs[::-1]) if op == "Mul" else ():
        if isinstance(left, Chosen) and left.is_scale and is_known(right):
            return _BothScales(left, right)
        if isinstance(left, _Sums) and isinstance(right, _BothScales) and right.chosen.source == left.source:
            scale = right.of_weight
            by_output = scale.size == 1 or (
                scale.ndim >= -left.output_axis and scale.shape[left.output_axis] == scale.size
            )
            expect(by_output and scale.ndim <= left.rank, "its scales are not one for each of the layer's outputs")
            return left.layer(scale)
    return None


INTEGER_PRODUCTS: dict[str, Translator] = {
    "ConvInteger": lambda v, c: _integer_layer(True, v, c),
    "MatMulInteger": lambda v, c: _integer_layer(False, v, c),
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": _linear_product,
}
