"""The runs of nodes that stand for one cast or one quantized layer, and are read as a whole.

A pattern's operators are ONNX's, in lower case. Each reader takes the values that its pattern bound and the attributes
of the last node. If it gives None, the nodes are translated one by one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from octavo.formats.scaled import SMALLEST_SCALE
from octavo.graph.ir import Array, Node, Type
from octavo.graph.patterns import Bindings, Pattern, call, match
from octavo.interop.onnx.importer.arithmetic import matmul
from octavo.interop.onnx.importer.definitions import Definition
from octavo.interop.onnx.importer.indexing import looked_up
from octavo.interop.onnx.importer.quantization import grid_of
from octavo.interop.onnx.importer.values import Values, is_known
from octavo.interop.quantized import Coded, cast_dynamically

Reader = Callable[[Values, dict[str, Any], Mapping[str, Any]], str | None]


class Spelling(NamedTuple):
    bound: Bindings
    attrs: Mapping[str, Any]
    read: Reader


class SpellingFinder:
    """A graph's nodes in the form that the pattern matcher reads."""

    def __init__(self) -> None:
        self.producers: dict[str, Node] = {}
        self.constants: dict[str, Array] = {}
        self.types: dict[str, Type] = {}

    def add(self, node: ir.Node, definition: Definition, attrs: Mapping[str, Any]) -> None:
        """Notes a node, unless it has an attribute or a type of which no pattern or reader takes account."""
        name, inputs = str(node.outputs[0].name), tuple(value and value.name for value in node.inputs)
        unusual = {key for key, value in attrs.items() if not definition.is_default(key, value)}
        if node.op_type == "DequantizeLinear":
            unusual -= {"axis", "block_size"}
        is_unsigned = node.op_type != "QuantizeLinear" or self.constants[str(inputs[2])].dtype == np.uint8
        if is_unsigned and not unusual and not node.domain:
            self.producers[name] = Node(name, node.op_type.lower(), inputs, attrs)

    def ending_in(self, name: str) -> Spelling | None:
        for pattern, reader in _SPELLINGS:
            if bound := match(self, name, pattern):
                return Spelling(bound, self.producers[name].attrs, reader)
        return None


def _coded_rows(by_row: bool, v: Values, found: dict[str, Any], attrs: Mapping[str, Any]) -> str | None:
    """A lookup in a table of codes, with one scale, or with scales that are looked up `by_row` too."""
    table, scale, zero_point, ids = found["table"], found["scale"], found.get("zero_point"), v.tensor(found["ids"])
    if not (is_known(table) and is_known(scale) and (zero_point is None or is_known(zero_point)) and table.ndim == 2):
        return None
    block, grid = attrs.get("block_size"), grid_of(ir.DataType.from_numpy(table.dtype))
    fits = block and attrs.get("axis", 1) in (-1, v.rank(ids)) if by_row else scale.size == 1
    if grid is None or not fits:
        return None
    coded = Coded.of(table, grid, scale, zero_point, (1, attrs["block_size"]) if by_row else table.shape)
    return looked_up(v, v.tensor(coded), ids)


def _rows(table: str) -> Pattern:
    return call("gather", table, "ids")


_BELOW = call("relu", call("neg", call("reducemin", "x", -1)))
_SCALE = call(
    "max", call("div", call("add", _BELOW, call("relu", call("reducemax", "x", -1))), 255), float(SMALLEST_SCALE)
)
_ZERO_POINT = call("round", call("mul", _BELOW, call("reciprocal", _SCALE)))
_SHIFTED = call("add", call("mul", "x", call("reciprocal", _SCALE)), _ZERO_POINT)
_TOKEN_CODES = call("dequantizelinear", call("quantizelinear", _SHIFTED, 1, 0), 1, 0)


def _by_token(v: Values, found: dict[str, Any], attrs: Mapping[str, Any]) -> str:
    return cast_dynamically(v.builder, v.tensor(found["x"]), "token", symmetric=False)


def _product_by_token(v: Values, found: dict[str, Any], attrs: Mapping[str, Any]) -> str | None:
    """A GEMM quantized by token as Octavo exports it, with the zero points beside the bias in a small product."""
    weight, terms = found["weight"], found["terms"]
    if not (isinstance(weight, Coded) and is_known(terms) and np.array_equal(found["pads"], [0, 1])):
        return None
    values = weight.values()
    sums, slack = values.sum(axis=0), 1e-4 * np.abs(values).sum(axis=0)
    if terms.shape != (2, values.shape[1]) or (np.abs(terms[0] + sums) > slack).any():
        return None
    return v.builder.apply("add", matmul(v, _by_token(v, found, attrs), weight), v.tensor(terms[1]))


_SPELLINGS: list[tuple[Pattern, Reader]] = [
    (
        call("dequantizelinear", _rows("table"), _rows("scale"), _rows("zero_point")),
        functools.partial(_coded_rows, True),
    ),
    (call("dequantizelinear", _rows("table"), "scale", "zero_point"), functools.partial(_coded_rows, False)),
    (call("dequantizelinear", _rows("table"), "scale"), functools.partial(_coded_rows, False)),
    (call("mul", call("sub", _TOKEN_CODES, _ZERO_POINT), _SCALE), _by_token),
    (
        call(
            "add",
            call("mul", call("matmul", _TOKEN_CODES, "weight"), _SCALE),
            call("matmul", call("pad", call("mul", _ZERO_POINT, _SCALE), "pads", 1, -1), "terms"),
        ),
        _product_by_token,
    ),
]
