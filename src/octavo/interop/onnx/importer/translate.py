"""Walks an ONNX graph and builds ours."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from octavo.errors import OctavoError, first_line
from octavo.graph import sizes
from octavo.graph.ir import INPUT_DEFAULTS, Array, Graph, Input, Limits, Node, Origin, Type
from octavo.graph.ops.record import expect
from octavo.graph.patterns import match
from octavo.interop.onnx import metadata as keys
from octavo.interop.onnx.importer import quantization
from octavo.interop.onnx.importer.arithmetic import ARITHMETIC, on_sizes
from octavo.interop.onnx.importer.layers import LAYERS
from octavo.interop.onnx.importer.shapes import MOVEMENT
from octavo.interop.onnx.importer.values import Call, Values, is_known
from octavo.interop.pytorch.origins import TOKEN_INPUTS, source_line
from octavo.interop.quantized import cast_dynamically, with_coded_weights
from octavo.support import limits

_OLDEST_OPSET = 11
_OPERATORS = {**MOVEMENT, **ARITHMETIC, **LAYERS, **quantization.QUANTIZATION}


@dataclass
class _Matchable:
    """The file's graph in the form that the pattern matcher reads."""

    producers: dict[str, Node] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)
    types: dict[str, Type] = field(default_factory=dict)


def translate(model: Any) -> Graph:
    limits.check(len(model.graph), limits.NODES, "the graph", "nodes")
    opset = model.opset_imports.get("", 0)
    expect(opset >= _OLDEST_OPSET, f"it has opset {opset}, and Octavo reads {_OLDEST_OPSET} and later")
    try:
        return _Translator(model, opset, joins_batches=False).graph()
    except OctavoError:  # first axes of different names may have to be one size
        return _Translator(model, opset, joins_batches=True).graph()


def _array(tensor: Any) -> Array:
    try:
        return np.array(tensor.numpy())
    except Exception as error:
        raise OctavoError(f"the tensor {tensor.name!r} cannot be read: {first_line(error)}") from error


def _attributes(node: Any) -> dict[str, Any]:
    return {
        name: _array(attribute.value) if attribute.type == ir.AttributeType.TENSOR else attribute.value
        for name, attribute in node.attributes.items()
    }


def _origin(node: Any) -> Origin:
    """A node's origin, from PyTorch's metadata or else from a name like /encoder/layer.0/dense/MatMul."""
    notes, name = node.metadata_props, node.name or node.op_type
    line = source_line(notes.get(keys.STACK_TRACE, ""))
    with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        (*_, path, fx_node), (*_, kind, target) = (
            ast.literal_eval(notes[key]) for key in (keys.NAME_SCOPES, keys.CLASS_HIERARCHY)
        )
        return Origin(str(path), str(kind), str(fx_node), line, str(target))
    return Origin(name.rpartition("/")[0].strip("/").replace("/", "."), "", name, line)


class _Translator:
    def __init__(self, model: Any, opset: int, joins_batches: bool) -> None:
        self._joins_batches = joins_batches
        self._model, self._opset, self._source = model, opset, _Matchable()
        self._done: dict[str, Any] = {}
        self._nodes: dict[str, Any] = {}
        self._symbols: dict[object, str] = {}
        for name, value in model.graph.initializers.items():
            self._remember(name, _array(value.const_value))
        input_names = {value.name for value in model.graph.inputs}
        for node in model.graph:
            inputs, attrs = tuple(value and value.name for value in node.inputs), _attributes(node)
            if node.op_type == "Constant" and attrs and "sparse_value" not in attrs:
                self._remember(node.outputs[0].name, np.asarray(next(iter(attrs.values()))))
                continue
            for name in filter(None, inputs):
                is_defined = name in self._done or name in self._nodes or name in input_names
                expect(is_defined, f"the {node.op_type} {node.name!r} reads {name!r}, which nothing before it defines")
            for place, output in enumerate(node.outputs):
                op = f"{node.domain}{node.op_type.lower()}{place or ''}"
                self._source.producers[output.name] = Node(
                    output.name, op, inputs, {"axis": 0, **attrs} if op == "gather" else attrs
                )
                self._nodes[output.name] = node
        self._values = Values(sum(array.size for array in self._source.constants.values()))
        self._values.names = {id(array): (array, name) for name, array in self._source.constants.items()}

    def _remember(self, name: str, array: Array) -> None:
        self._done[name] = self._source.constants[name] = array

    def graph(self) -> Graph:
        builder, source = self._values.builder, self._model.graph
        for value in source.inputs:
            if value.name not in self._done:
                self._done[value.name] = builder.input(value.name, self._input(value))
        with contextlib.suppress(ValueError, AttributeError):
            for name, most in json.loads(self._model.metadata_props.get(keys.LIMITS, "{}")).items():
                builder.limits |= {name: Limits(most=most)} if name in builder.limits and type(most) is int else {}
        expect(source.outputs, "it has no outputs")
        for name, spelling in self._needed([value.name for value in source.outputs]):
            self._translate(name, spelling)
        outputs = {value.name: self._values.tensor(self._done[value.name]) for value in source.outputs}
        return with_coded_weights(builder.graph(outputs), self._values.coded)

    def _input(self, value: Any) -> Input:
        name, dtype = value.name, value.dtype
        expect(dtype is not None and value.shape is not None, f"the input {name!r} is not a tensor of known rank")
        expect(dtype != ir.DataType.STRING, f"the input {name!r} is text")
        kind = "bool" if dtype == ir.DataType.BOOL else "int64" if dtype.is_integer() else "float32"
        shape = [
            size if isinstance(size, int) and size >= 0 else sizes.symbol(self._symbol(name, axis, size))
            for axis, size in enumerate(value.shape)
        ]
        self._values.builder.limits |= {symbol: Limits() for symbol in sorted(sizes.symbols_in(tuple(shape)))}
        is_mask = name == "attention_mask" and len(shape) == 2
        return Input(Type(kind, tuple(shape)), INPUT_DEFAULTS.get(name) if len(shape) == 2 else None, is_mask)

    def _symbol(self, name: str, axis: int, size: Any) -> str:
        """Names an input's dynamic axis. Different labels differ, but a text model's inputs share batch and tokens."""
        label = None if isinstance(size, int) else size.value
        key = label or (name, axis)
        if key not in self._symbols:
            inputs = self._model.graph.inputs
            is_text = name in TOKEN_INPUTS and axis < 2 and not any("past" in value.name for value in inputs)
            is_shared = is_text or (axis == 0 and self._joins_batches)
            labels = {getattr(length, "value", None) for value in inputs for length in value.shape or ()}
            plain = re.sub(r"\W|^(?=\d)", "_", label or f"{name}_{axis}", flags=re.ASCII)
            wanted = ("batch", "tokens")[axis] if is_shared or (axis == 0 and "batch" not in labels) else plain
            while not is_shared and wanted in self._symbols.values():
                wanted = plain if wanted == "batch" != plain else f"{wanted}_"
            self._symbols[key] = wanted
        return self._symbols[key]

    def _needed(self, outputs: list[str]) -> list[tuple[str, Any]]:
        """The values to translate, in order, each with any spelling that ends in it and stands for its inner nodes."""
        needed, found = set(outputs), []
        for name in outputs:
            expect(name in self._done or name in self._nodes, f"nothing defines the output {name!r}")
        for name, node in reversed(self._source.producers.items()):
            if name in needed:
                matches = (
                    (bound, reader)
                    for pattern, reader in quantization.SPELLINGS
                    if (bound := match(self._source, name, pattern))
                )
                spelling = next(matches, None)
                needed.update(spelling[0].values() if spelling else node.operands)
                found.append((name, spelling))
        return found[::-1]

    def _translate(self, name: str, spelling: Any) -> None:
        node, builder = self._nodes[name], self._values.builder
        if name in self._done:
            return
        origin = _origin(node)
        try:
            result = builder.compose(builder.fresh_name(name), origin, lambda: self._result(name, node, spelling))
        except (OctavoError, LookupError, ValueError, TypeError, ArithmeticError, AttributeError) as error:
            reason = str(error) if isinstance(error, OctavoError) else f"it is not valid ({first_line(error)})"
            raise OctavoError(f"the {node.op_type} {node.name or name!r}: {reason}") from None
        results = result if isinstance(result, list) else [result]
        self._done |= dict(zip((output.name for output in node.outputs), results, strict=False))
        expect(name in self._done, f"Octavo gives only the first output of the {node.op_type} {node.name!r}")

    def _result(self, name: str, node: Any, spelling: Any) -> Any:
        values, op, read = self._values, node.op_type, self._source.producers[name]
        if spelling is not None:
            result = spelling[1](values, {key: self._done[value] for key, value in spelling[0].items()}, read.attrs)
            expect(result is not None, "its quantized operands are not constants")
            return result
        if node.domain or op not in _OPERATORS:
            is_fused = node.domain == "com.microsoft"
            advice = " Give the model as it was before ONNX Runtime's optimizer fused it." if is_fused else ""
            raise OctavoError(f"Octavo does not support the operator {f'{node.domain}.'.lstrip('.')}{op}.{advice}")
        call = Call([value and self._done[value] for value in read.inputs], read.attrs, self._opset, len(node.outputs))
        to_half = op == "Cast" and call.attrs["to"] in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
        if to_half and not is_known(call.inputs[0]):
            return quantization.to_half(values, call)
        has_dropped_casts = keys.DROPPED_CASTS in node.metadata_props
        if has_dropped_casts and op == "MatMul":
            rows = cast_dynamically(values.builder, values.tensor(call.inputs[0]), "token", False)
            call = replace(call, inputs=[rows, call.inputs[1]])
        for result in (on_sizes(op, call), quantization.on_codes(op, values, call)):
            if result is not None:
                return result
        result = _OPERATORS[op](values, call)
        if has_dropped_casts and op == "Softmax":
            return cast_dynamically(values.builder, result, "token", False)
        return result
