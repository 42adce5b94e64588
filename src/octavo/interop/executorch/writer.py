"""The FX writer, with casts as the quantized_decomposed operators that XNNPACK's partitioner looks for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from octavo.formats import BFLOAT16, FLOAT16, Scaled
from octavo.graph.attention_parts import spell_out_attention
from octavo.graph.casts import OUTPUT, byte_scaling, slot_at, stored_scaling
from octavo.graph.epilogues import Epilogue
from octavo.graph.ir import Array, Graph, Node, Trait, op_of
from octavo.graph.ops.windows import as_filters
from octavo.graph.uncasting import stored_values
from octavo.interop.executorch.fitting import fits_int8
from octavo.interop.output_casts import bounded, is_integer_layer
from octavo.interop.pytorch.fx.calls import CALLS, F
from octavo.interop.pytorch.fx.graph import Writer
from octavo.interop.pytorch.fx.table import Global, Ref, Table
from octavo.interop.pytorch.fx.windows import channels_first, channels_last, convolve

_QUANTIZED = "torch.ops.quantized_decomposed"
_INT8, _HALF, _FLOAT = (Global(f"torch.{name}") for name in ("int8", "float16", "float32"))
_BYTE = (-128, 127, _INT8)


def to_table(graph: Graph) -> Table:
    required = {name: replace(spec, default=None) for name, spec in graph.inputs.items()}
    return _Writer(spell_out_attention(replace(graph, inputs=required, ignored_inputs=()), lean=True)).write()


def _shaped(layer: Node, weight: Array) -> Array:
    return as_filters(weight, layer.attrs["kernel"]) if layer.op == "conv" else weight


class _Writer(Writer):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, as_dmx=False)
        gemms = (layer for layer in graph.nodes if layer.has(Trait.GEMM))
        epilogues = [bounded(graph, layer) for layer in gemms if graph.stored.keys() >= {*layer.parameters}]
        self._epilogues = {node.name: one for one in epilogues for node in one.chain}

    def _tensor(self, array: Array | torch.Tensor) -> Ref:
        return self.table.attribute("", f"tensor_{len(self.table.attributes)}", lambda: array)

    def _to(self, x: Ref, dtype: Global) -> Ref:
        return self.table.add("call_method", "to", x, dtype)

    def _quantized(self, name: str, *arguments: Any) -> Ref:
        return self.table.call(f"{_QUANTIZED}.{name}.default", *arguments, name=name)

    def _node(self, node: Node) -> Ref:
        if epilogue := self._epilogues.get(node.name):
            return self._gemm(epilogue) if node is epilogue.layer else self.values[epilogue.layer.name]
        if node.op == "embedding" and node.weight in self.graph.codes and fits_int8(node.casts["weight"].format):
            return self._cast(node, OUTPUT, self._lookup(node), node.name)
        operands = [name and self._operand(node, index) for index, name in enumerate(node.inputs)]
        attrs = {key: self._attribute(value) for key, value in node.attrs.items()}
        attrs |= {"shape": self.graph.types[node.name].shape[-1:]} if node.op == "norm" else {}
        return self._cast(node, OUTPUT, CALLS[node.op](self.table, *operands, **attrs), node.name)

    def _operand(self, node: Node, operand: str | int) -> Ref:
        index = op_of(node).places[operand] if isinstance(operand, str) else operand
        name = node.inputs[index] or ""
        if name in self.graph.stored:
            return self._tensor(stored_values(self.graph.stored, node, index))
        return self._cast(node, slot_at(node, index) or "", self._value(name), name)

    def _cast(self, node: Node, slot: str, x: Ref, value: str) -> Ref:
        """Writes a cast as plain arithmetic, which needs no library of quantized kernels away from a GEMM."""
        if slot not in node.casts:
            return x
        call, scaling = self.table.call, byte_scaling(node.casts[slot], self.graph.stored)
        if scaling is None:
            return self._to(self._to(x, _HALF), _FLOAT)
        steps = call("torch.round", call("torch.mul", x, 1 / scaling[0]))
        return call("torch.mul", call("torch.clamp", steps, -scaling[1], 255 - scaling[1]), scaling[0])

    def _static(self, x: Ref, node: Node, slot: str) -> Ref:
        scale, zero_point = byte_scaling(node.casts[slot], self.graph.stored) or (0, 0)
        numbers = scale, zero_point - 128, *_BYTE
        return self._quantized("dequantize_per_tensor", self._quantized("quantize_per_tensor", x, *numbers), *numbers)

    def _codes(self, node: Node) -> tuple[Array, Array]:
        """The weight's elements as int8, and its scales as [rows, blocks]."""
        cast, codes = node.casts["weight"], self.graph.codes[node.weight]
        scaling = stored_scaling(cast, self.graph.stored, codes)
        scale = np.ones(1, np.float32) if scaling is None else scaling.scale
        elements = cast.format.grid.from_bits(codes.unpack()).astype(np.int8)
        return elements, np.broadcast_to(scale, (len(elements), scale.shape[-1])).copy()  # with no stride of 0

    def _rows(self, table: Array | torch.Tensor, ids: Ref) -> Ref:
        return self._to(self.table.call("operator.getitem", self._tensor(table), ids), _FLOAT)

    def _nibbles(self, codes: Array, ids: Ref, last_axis: int) -> Ref:
        """Rows of a table of 4-bit codes. Each byte holds one from a row's first half and one from its second."""
        call, width = self.table.call, codes.shape[1]
        first, second = np.hsplit(np.pad(codes, ((0, 0), (0, width % 2))), 2)
        pairs = self._rows(first * 16 + (second + 8), ids)
        high = call("torch.floor", call("torch.mul", pairs, 1 / 16))
        low = call("torch.sub", call("torch.sub", pairs, call("torch.mul", high, 16.0)), 8.0)
        return call("torch.narrow", call("torch.cat", [high, low], last_axis), last_axis, 0, width)

    def _lookup(self, node: Node) -> Ref:
        assert not node.attrs["rotated"]
        call, ids, (codes, scales) = self.table.call, self._value(node.operand("ids")), self._codes(node)
        format, last_axis = node.casts["weight"].format, self.graph.types[node.name].rank - 1
        rows = self._nibbles(codes, ids, last_axis) if format.grid.bits <= 4 else self._rows(codes, ids)
        if isinstance(format, Scaled) and format.scales == BFLOAT16:
            scale = self._rows(torch.tensor(scales, dtype=torch.bfloat16), ids)
        else:
            scale = call("operator.getitem", self._tensor(scales), ids)
        if scales.shape[1] > 1:
            blocks = np.arange(codes.shape[1]) // (format.block or 1)
            scale = call("torch.index_select", scale, last_axis, self._tensor(blocks))
        rows = call("torch.mul", rows, scale)
        return rows if node.optional("gain") is None else call("torch.mul", rows, self._operand(node, "gain"))

    def _gemm(self, epilogue: Epilogue) -> Ref:
        layer, chain, call, stored = epilogue.layer, epilogue.chain, self.table.call, self.graph.stored
        last = next((node for node in reversed(chain) if OUTPUT in node.casts), epilogue.last)
        source, result = layer.casts.get("input"), last.casts.get(OUTPUT)
        is_integer = is_integer_layer(layer)
        is_static = is_integer and source is not None and source.scale is not None
        in_half = bool(source and not is_static and result and result.format == FLOAT16)
        dtype, x = np.float16 if in_half else np.float32, self._value(layer.input)
        x = x if is_integer or in_half else self._operand(layer, "input")
        rank = self.graph.types[layer.name].rank
        x = channels_first(self.table, x, rank) if layer.op == "conv" else x
        x = self._to(x, _HALF) if in_half else x
        if is_integer:
            x, weight = self._integer_operands(layer, x, _HALF if in_half else _FLOAT)
        else:
            weight = self._tensor(_shaped(layer, stored_values(stored, layer, "weight")).astype(dtype))
        bias = layer.bias and self._tensor(stored_values(stored, layer, "bias").astype(dtype))
        if layer.op == "conv":
            y = convolve(self.table, x, weight, bias, **layer.attrs)
        else:
            y = call(f"{F}.linear", x, weight, bias)
        if len(chain) > 1:
            lowest, highest = epilogue.bounds
            y = call(f"{F}.relu", y) if (lowest, highest) == (0, np.inf) else call(f"{F}.hardtanh", y, lowest, highest)
        if is_static:
            y = self._static(y, last, OUTPUT)
        else:
            y = self._to(y, _FLOAT) if in_half else self._cast(last, OUTPUT, y, last.name)
        return channels_last(self.table, y, rank) if layer.op == "conv" else y

    def _integer_operands(self, layer: Node, x: Ref, dtype: Global) -> tuple[Ref, Ref]:
        (codes, scales), format = self._codes(layer), layer.casts["weight"].format
        if short := -codes.shape[1] % (format.block or 1):  # XNNPACK takes whole groups only
            x, codes = self.table.call(f"{F}.pad", x, (0, short)), np.pad(codes, ((0, 0), (0, short)))
        if layer.casts["input"].scale:
            x = self._static(x, layer, "input")
        else:
            found = self._quantized("choose_qparams_per_token_asymmetric", x, _INT8)
            numbers = *(self.table.call("operator.getitem", found, place) for place in (0, 1)), *_BYTE
            quantized = self._quantized("quantize_per_token", x, *numbers)
            x = self._quantized("dequantize_per_token", quantized, *numbers, dtype)
        scales = scales if format.block else scales[:, 0]
        parts = [self._tensor(part) for part in (_shaped(layer, codes), scales, np.zeros(scales.shape, np.int64))]
        if format.block:
            return x, self._quantized("dequantize_per_channel_group", *parts, -8, 7, _INT8, format.block, dtype)
        options: dict[str, Any] = {"out_dtype": dtype} if dtype == _HALF else {}
        function = f"{_QUANTIZED}.dequantize_per_channel.default"
        return x, self.table.call(function, *parts, 0, *_BYTE, name="weight", **options)
