"""Builds our graph from an ONNX model: its inputs, its nodes by way of a `Scope`, and its outputs."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence

import onnx_ir as ir

from octavo.errors import OctavoError, blaming
from octavo.graph import sizes
from octavo.graph.ir import INPUT_DEFAULTS, Array, Graph, Input, Limits, Type
from octavo.graph.ops.record import expect
from octavo.interop.onnx import metadata as keys
from octavo.interop.onnx.importer import text_inputs
from octavo.interop.onnx.importer.call import Typed
from octavo.interop.onnx.importer.input_sizes import InputSizes, equations_behind
from octavo.interop.onnx.importer.scope import Reading, Scope, array_of
from octavo.interop.onnx.importer.values import Halves, Values, dtype_for
from octavo.interop.quantized import with_coded_weights
from octavo.support import limits

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_MOST_READINGS = 16


def translate(model: ir.Model, first_position: int | None = None) -> Graph:
    """Our graph for a model. With a `first_position`, it takes only what a tokenizer gives, where that is possible."""
    limits.check(len(model.graph), limits.NODES, "the graph", "nodes")
    inputs = [value for value in model.graph.inputs if value.name not in model.graph.initializers]
    for value in inputs:
        is_tensor = isinstance(value.type, ir.TensorType) and value.shape is not None
        expect(is_tensor, f"the input {value.name!r} is not a tensor of known rank")
        expect(value.dtype != ir.DataType.STRING, f"the input {value.name!r} is text")
    supplied = [] if first_position is None else text_inputs.suppliable(inputs)
    inputs = [value for value in inputs if value not in supplied]
    outputs = [value for value in model.graph.outputs if not (supplied and text_inputs.is_cache_output(value))]
    expect(outputs, "it has no outputs")

    input_sizes, arrays, readings = InputSizes(inputs), dict[ir.TensorProtocol, Array](), 0
    stored = sum(array_of(tensor, arrays).size for tensor in _stored_tensors(model))
    while True:
        v, readings = Values(stored, _halves_in(model)), readings + 1
        reading = Reading(v, model.functions, arrays)
        given = _declared(v, inputs, input_sizes)
        given |= {str(x.name): Typed(text_inputs.supplied(v, x, first_position or 0), x.dtype) for x in supplied}
        _read_limits(v, model)
        try:
            results = Scope(reading, model.graph, model.opset_imports, given).results(outputs)
            named = {str(value.name): v.tensor(result.value) for value, result in zip(outputs, results, strict=True)}
            return with_coded_weights(v.builder.graph(named), v.coded)
        except OctavoError as error:
            if readings == _MOST_READINGS or not input_sizes.solve(equations_behind(error)):
                raise


def _stored_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    in_nodes = [
        attribute.value
        for node in model.graph.all_nodes()
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None
    ]
    stored = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    return in_nodes + [tensor for tensor in stored if tensor is not None]


def _halves_in(model: ir.Model) -> Halves:
    """A file works in 16 bits if a layer reads such a weight as it is. One that only stores them so casts them."""
    if model.producer_name == keys.PRODUCER:
        return Halves.OUR_CASTS
    stored = [value for graph in model.graphs() for value in graph.initializers.values() if value.dtype in _HALVES]
    uses = [(use.node.op_type, len(value.shape or ())) for value in stored for use in value.uses()]
    is_read = any(op.startswith("MatMul") or (rank > 1 and op not in ("Cast", "Gather")) for op, rank in uses)
    return Halves.WORKING_PRECISION if is_read else Halves.ROUNDINGS


def _declared(v: Values, inputs: Sequence[ir.Value], input_sizes: InputSizes) -> dict[str, Typed]:
    given = {}
    for value in inputs:
        name, shape = str(value.name), input_sizes.shape(value)
        assert value.dtype is not None
        with blaming(f"the input {name!r}"):
            kind = Type(dtype_for(value.dtype), shape)
        v.builder.limits |= {symbol: Limits() for symbol in sorted(sizes.symbols_in(shape))}
        is_mask = name == "attention_mask" and len(shape) == 2
        spec = Input(kind, INPUT_DEFAULTS.get(name) if len(shape) == 2 else None, is_mask)
        given[name] = Typed(v.builder.input(name, spec), value.dtype)
    return given


def _read_limits(v: Values, model: ir.Model) -> None:
    with contextlib.suppress(ValueError, AttributeError):
        for name, most in json.loads(model.metadata_props.get(keys.LIMITS, "{}")).items():
            if name in v.builder.limits and type(most) is int:
                v.limit(name, most)
