"""Writes a fitted graph as ONNX operators."""

from __future__ import annotations

import functools
import json
from typing import Any

import numpy as np

from octavo.formats import UINT8_TOKEN, Integer, Scaled
from octavo.graph.attention_parts import spell_out_attention
from octavo.graph.casts import OUTPUT, block_axis, slot_at
from octavo.graph.coarse import coarse_places
from octavo.graph.ir import Cast, Graph, Node, Trait, Type, op_of
from octavo.graph.ops.windows import as_filters
from octavo.graph.uncasting import bias_of, stored_values
from octavo.interop.onnx import metadata as keys
from octavo.interop.onnx.exporter import layers
from octavo.interop.onnx.exporter.casts import CastWriter, Matrix, can_gather, stored_matrix
from octavo.interop.onnx.exporter.document import Document, element_type, typed
from octavo.interop.onnx.exporter.operators import OPERATORS
from octavo.interop.output_casts import is_integer_layer
from octavo.interop.target import Export


def translate(export: Export, signed_weights: bool) -> Document:
    graph = export.graph.extract(export.outputs)
    writer = _Writer(spell_out_attention(graph, lean=True), signed_weights)
    # Softmax has its attention's origin, by which it is found once that is spelled out.
    lost = {
        (node.origin, "softmax" if node.op == "attention" else node.op)
        for node in export.original.nodes
        if _rounds_by_token(node) and (now := graph.producers.get(node.name)) and not _rounds_by_token(now)
    }
    for node in writer.graph.nodes:
        writer.write(node, (node.origin, node.op) in lost)
    for name, value in writer.graph.outputs.items():
        writer.document.add_output(name, writer.value(value), writer.graph.types[value])
    writer.document.metadata[keys.LIMITS] = json.dumps({name: span.most for name, span in graph.limits.items()})
    if places := coarse_places(export.original):
        writer.document.metadata[keys.COARSE] = "\n".join(places)
    return writer.document


def _rounds_by_token(node: Node) -> bool:
    cast = node.casts.get("weights" if node.op == "attention" else "input")
    return cast is not None and cast.format == UINT8_TOKEN


class _Writer:
    def __init__(self, graph: Graph, signed_weights: bool) -> None:
        self.graph, self.document, self._signed_weights = graph, Document(graph), signed_weights
        self._casts, self._values = CastWriter(self.document, graph), dict(self.document.inputs)
        # Layers that share an input share its codes.
        self._cast = functools.cache(self._cast_value)
        self._token_codes = functools.cache(lambda value, format: self._casts.token_codes(self._rows(value), format))
        self._rows = functools.cache(self._with_three_axes)
        self._has_lost_casts = False
        # A table that is tied to one of these has the same form, so that it is stored once.
        self._integer_weights = {node.weight for node in graph.nodes_of("linear") if self._is_integer_product(node)}

    def value(self, name: str) -> Any:
        return self._values[name] if name in self._values else self.document.constant(self.graph.constants[name], name)

    def write(self, node: Node, has_lost_casts: bool) -> None:
        document, self._has_lost_casts = self.document, has_lost_casts
        document.stand_for(node.origin.module or node.name, node.origin)
        if node.has(Trait.GEMM) and node.weight in self.graph.stored:
            result = self._convolution(node) if node.has(Trait.WINDOWED) else self._linear(node)
        elif node.op == "embedding" and (table := self._dense_matrix(node)) and can_gather(table):
            assert not node.attrs["rotated"]
            result = self._casts.lookup(node.weight, table, self.value(node.operand("ids")))
            result = document.emit("Mul", result, self._operand(node, "gain")) if node.optional("gain") else result
        else:
            operands = [self._operand(node, index) for index in range(len(node.inputs))]
            result = OPERATORS[node.op](document, self.graph.types[node.name], *operands, **node.attrs)
            self._mark(result)
        cast = node.casts.get(OUTPUT)
        kind = self.graph.types[node.name]
        self._values[node.name] = typed(self._casts.activation(result, cast, kind) if cast else result, kind)

    def _mark(self, value: Any) -> Any:
        if self._has_lost_casts:
            value.producer().metadata_props[keys.DROPPED_CASTS] = "int8"
        return value

    def _matrix(self, node: Node) -> Matrix | None:
        return stored_matrix(self.graph, node.weight, node.casts["weight"]) if "weight" in node.casts else None

    def _is_integer_product(self, linear: Node) -> bool:
        source, weight = (linear.casts.get(slot) for slot in ("input", "weight"))
        if source is None or weight is None or linear.input in self.graph.stored:
            return False
        dtype = element_type(weight.format.grid) if linear.weight in self.graph.codes else None
        return dtype is not None and dtype.is_integer() and isinstance(source.format.grid, Integer)

    def _dense_matrix(self, node: Node) -> Matrix | None:
        """A linear layer's weight or a table, in the type that the file holds it in."""
        matrix = self._matrix(node)
        if matrix is None:
            return None
        matrix = matrix.narrowed(node.casts["weight"].format.grid.bits)
        return matrix.unsigned() if node.weight in self._integer_weights and not self._signed_weights else matrix

    def _operand(self, node: Node, operand: str | int) -> Any:
        index = op_of(node).places[operand] if isinstance(operand, str) else operand
        name, slot = node.inputs[index], slot_at(node, index)
        if name is None or slot is None or slot not in node.casts:
            return name and self.value(name)
        if name in self.graph.stored:
            return self.document.constant(stored_values(self.graph.stored, node, index), name)
        return self._cast(name, node.casts[slot], block_axis(node, slot) == -2)

    def _cast_value(self, name: str, cast: Cast, in_columns: bool, as_rows: bool = False) -> Any:
        x, kind = self.value(name), self.graph.types[name]
        if as_rows:
            return self._casts.activation(self._rows(name), cast, Type(kind.dtype, (1,) * (3 - kind.rank) + kind.shape))
        if not in_columns or cast.is_pointwise:
            return self._casts.activation(x, cast, kind)
        order = [*range(kind.rank - 2), kind.rank - 1, kind.rank - 2]
        turned = Type(kind.dtype, tuple(kind.shape[axis] for axis in order))
        cast_rows = self._casts.activation(self.document.emit("Transpose", x, perm=order), cast, turned)
        return self.document.emit("Transpose", cast_rows, perm=order)

    def _with_three_axes(self, name: str) -> Any:
        """Adds leading axes. On a matrix, ONNX Runtime would fuse the product and bias into a Gemm, in float."""
        added = list(range(3 - self.graph.types[name].rank))
        return self.document.emit("Unsqueeze", self.value(name), added) if added else self.value(name)

    def _convolution(self, node: Node) -> Any:
        graph, document, name, kernel = self.graph, self.document, node.weight, node.attrs["kernel"]
        matrix, is_integer = self._matrix(node), is_integer_layer(node)
        if matrix is None or matrix.block or not matrix.dtype.is_integer():
            weight = document.constant(as_filters(stored_values(graph.stored, node, "weight"), kernel), name)
        else:
            document.has_integer_products |= is_integer
            weight = self._casts.filters(name, matrix, kernel, is_integer and not self._signed_weights)
        return layers.convolve(
            document, self._operand(node, "input"), weight, self._operand(node, "bias"), **node.attrs
        )

    def _linear(self, node: Node) -> Any:
        graph, document, source, name = self.graph, self.document, node.input, node.weight
        cast, matrix, is_integer = node.casts.get("input"), self._dense_matrix(node), self._is_integer_product(node)
        document.has_integer_products |= is_integer
        if matrix is None:
            weight = self._casts.transposed(name, stored_values(graph.stored, node, "weight"))
        else:
            weight = self._casts.weight(name, matrix)
        if matrix is None or source in graph.stored:
            product = self._mark(document.emit("MatMul", self._operand(node, "input"), weight))
            return product if node.bias is None else document.emit("Add", product, self._operand(node, "bias"))
        if is_integer and cast and isinstance(cast.format, Scaled) and cast.format.per == "token":
            product, bias = self._product_by_token(node, weight, cast.format)
        else:
            rows = self._rows(source) if cast is None else self._cast(source, cast, False, True)
            product, bias = self._mark(document.emit("MatMul", rows, weight)), None
            if node.bias in graph.stored:  # as a vector, it would also make a Gemm of any product of fixed shape
                bias = document.constant(stored_values(graph.stored, node, "bias")[None, None], node.bias)
            bias = self._operand(node, "bias") if bias is None else bias
        result = product if bias is None else document.emit("Add", product, bias)
        added = list(range(3 - graph.types[source].rank))
        return document.emit("Squeeze", result, added) if added else result

    def _product_by_token(self, node: Node, weight: Any, format: Scaled) -> tuple[Any, Any]:
        """The product of the codes times each row's scale, and what is still to be added.

        The runtime's integer product has one zero point for all rows. So theirs go with the bias, in a small product.
        """
        emit, (codes, scale, zero_point) = self.document.emit, self._token_codes(node.input, format)
        product = emit("Mul", emit("MatMul", codes, weight), scale)
        if zero_point is None:
            return product, self._operand(node, "bias")
        sums = stored_values(self.graph.stored, node, "weight").sum(axis=1, dtype=np.float64)
        bias = bias_of(self.graph.stored, node)
        terms = self.document.constant(np.array([-sums, bias], np.float32), f"{node.weight}:sums_and_bias")
        return product, emit("MatMul", emit("Pad", emit("Mul", zero_point, scale), [0, 1], 1, [-1]), terms)
