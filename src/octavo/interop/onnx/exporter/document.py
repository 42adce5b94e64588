"""Collects an ONNX graph's nodes and constants, each with its origin."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from octavo.formats import Grid, Integer
from octavo.graph import sizes
from octavo.graph.ir import Graph, Origin, Type
from octavo.interop.onnx import metadata as keys
from octavo.interop.target import claim_name
from octavo.support.version import __version__

OPSET, IR_VERSION = 21, 10
ELEMENT_TYPES = {
    "int8": ir.DataType.INT8,
    "uint8": ir.DataType.UINT8,
    "int16": ir.DataType.INT16,
    "uint16": ir.DataType.UINT16,
    "float8_e4m3": ir.DataType.FLOAT8E4M3FN,
    "float8_e5m2": ir.DataType.FLOAT8E5M2,
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
}
DTYPES = {"float32": ir.DataType.FLOAT, "int64": ir.DataType.INT64, "bool": ir.DataType.BOOL}

_SIZE_FUNCTIONS = {"add": "Add", "multiply": "Mul", "min": "Min", "max": "Max"}


def element_type(grid: Grid) -> Any:
    """The type that holds a grid's numbers, or None. A narrow integer grid gets the next wider type."""
    if isinstance(grid, Integer) and grid.bits <= 16:
        grid = Integer(8 if grid.bits <= 8 else 16, grid.signed)
    return ELEMENT_TYPES.get(str(grid))


def is_half(dtype: Any) -> bool:
    """Whether it is a 16-bit float, which Cast converts and QuantizeLinear does not."""
    return dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class Document:
    def __init__(self, graph: Graph) -> None:
        self._source = graph
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="main_graph")
        self.metadata: dict[str, str] = {}
        self.has_integer_products = False
        self._taken = {*graph.inputs, *graph.outputs, *graph.extra_outputs}
        self._constants: dict[object, Any] = {}
        self._origin, self._stem = Origin(), "value"
        self.size = functools.cache(self._size)
        self.inputs = {name: self._input(name, spec.type) for name, spec in graph.inputs.items()}

    def stand_for(self, stem: str, origin: Origin) -> None:
        self._stem, self._origin = stem, origin

    def _input(self, name: str, kind: Type) -> Any:
        value = typed(ir.Value(name=name), kind)
        value.metadata_props.update(_input_metadata("USER_INPUT", name))
        self.graph.inputs.append(value)
        return value

    def add_output(self, name: str, value: Any, kind: Type) -> None:
        result = typed(self.emit("Identity", value), kind)
        result.name = f"{name}_output" if name in self.inputs else name
        result.metadata_props.update({keys.OUTPUT_KIND: "USER_OUTPUT", keys.ORIGINAL_NAME: name})
        self.graph.outputs.append(result)

    def constant(self, values: Any, name: str | None = None, dtype: Any = None) -> Any:
        """Adds an initializer, once for equal arrays. One with a name is a parameter of the model."""
        array = np.asarray(values, dtype and dtype.numpy(), order="C")
        key = array.dtype.name, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
        if key not in self._constants:
            unique = claim_name(self._taken, name or "constant")
            value = self._constants[key] = ir.val(unique, const_value=ir.tensor(array))
            value.dtype, value.shape = value.const_value.dtype, ir.Shape(array.shape)
            if name:
                value.metadata_props.update(_input_metadata("PARAMETER", name))
            self.graph.register_initializer(value)
        return self._constants[key]

    def emit(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        """Adds a node and returns its output. An input that is a number becomes a float32, and a list int64s."""
        return self.emit_several(op, inputs, 1, **attributes)[0]

    def emit_several(self, op: str, inputs: Sequence[Any], count: int, **attributes: Any) -> Sequence[Any]:
        values = [
            x
            if x is None or isinstance(x, ir.Value)
            else self.constant(np.array(x, np.int64 if isinstance(x, list) else np.float32))
            for x in inputs
        ]
        name = claim_name(self._taken, f"{self._stem}/{op}")
        node = ir.node(op, values, attributes, num_outputs=count, name=name, metadata_props=self._provenance(op))
        for place, output in enumerate(node.outputs):
            output.name = claim_name(self._taken, f"{name}_output_{place}")
        self.graph.append(node)
        return node.outputs

    def _provenance(self, op: str) -> dict[str, str]:
        origin, classes = self._origin, self._source.module_classes
        parts = origin.module.split(".") if origin.module else []
        paths = [".".join(parts[:end]) for end in range(len(parts) + 1)]
        scopes = [(path, classes.get(path, origin.module_class if path == origin.module else "")) for path in paths]
        scopes = [(path, kind) for path, kind in scopes if kind or path in ("", origin.module)]
        name, target = origin.fx_node or self._stem, origin.operator or op
        scopes.append((name, target))
        file, _, line = origin.source_line.rpartition(":")
        return {
            keys.NAMESPACE: "/".join(f"{path}: {kind}" for path, kind in scopes),
            keys.CLASS_HIERARCHY: repr([kind for _, kind in scopes]),
            keys.NAME_SCOPES: repr([path for path, _ in scopes]),
            keys.FX_NODE: f"%{name} = call_function[target={'torch.ops.' if origin.operator else ''}{target}]",
            keys.STACK_TRACE: f'File "{file}", line {line}' if file else "",
        }

    def _size(self, size: sizes.Size) -> Any:
        """A size as a vector of one int64."""
        if isinstance(size, int):
            return self.constant(np.array([size], np.int64))
        return sizes.fold(size, self.size, self._symbol, self._join_sizes, self._scaled_size)

    def _scaled_size(self, scaled: sizes.Scaled) -> Any:
        factor = self.constant(np.array([scaled.factor], f"float{scaled.bits}"))
        product = self.emit("Mul", self.emit("Cast", self.size(scaled.size), to=factor.dtype), factor)
        return self.emit("Cast", self.emit("Floor", product), to=DTYPES["int64"])

    def _join_sizes(self, function: str, left: Any, right: Any) -> Any:
        if function == "floordiv":
            return self.floor_divide(left, right)
        return self.emit(_SIZE_FUNCTIONS[function], left, right)

    def _symbol(self, name: str) -> Any:
        source = sizes.sources_of({name: spec.type.shape for name, spec in self._source.inputs.items()})[name]
        length = self.emit("Shape", self.inputs[source.tensor], start=source.axis, end=source.axis + 1)
        length = self.emit("Sub", length, [source.offset]) if source.offset else length
        return length if source.times == 1 else self.emit("Div", length, [source.times])

    def floor_divide(self, left: Any, right: Any) -> Any:
        """Integer division that rounds down. Div truncates, and Mod takes the divisor's sign."""
        return self.emit("Div", self.emit("Sub", left, self.emit("Mod", left, right)), right)

    def shape(self, shape: sizes.Shape) -> Any:
        if all(isinstance(size, int) for size in shape):
            return self.constant(np.array(shape, np.int64))
        return self.emit("Concat", *map(self.size, shape), axis=0)

    def model(self) -> Any:
        return ir.Model(
            self.graph,
            ir_version=IR_VERSION,
            producer_name=keys.PRODUCER,
            producer_version=__version__,
            metadata_props=self.metadata,
        )


def _input_metadata(kind: str, name: str) -> dict[str, str]:
    return {keys.INPUT_KIND: kind, keys.INPUT_PERSISTENT: "None", keys.ORIGINAL_NAME: name}


def typed(value: Any, kind: Type) -> Any:
    value.dtype = DTYPES[kind.dtype]
    value.shape = ir.Shape([size if isinstance(size, int) else str(size) for size in kind.shape])
    return value
