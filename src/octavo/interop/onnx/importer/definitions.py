"""What ONNX defines an operator to be at an opset, and the checks that leave no part of a node unaccounted for."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from octavo.errors import OctavoError
from octavo.graph.ops.record import expect
from octavo.interop.onnx.importer.call import WatchedAttributes, WatchedInputs

# The translators were written against each operator's versions from the first of these opsets to the second. Raise
# the newest only after reading what it changes.
_OLDEST_OPSET, _NEWEST_OPSET = 7, 29
_OLDEST_VERSIONS = {"Clip": 11, "Pad": 11, "Resize": 11, "Scan": 9, "Slice": 10, "TopK": 10}
_NEWEST_OPSETS = {"": _NEWEST_OPSET, "ai.onnx.preview": 1, "com.microsoft": 1}

# Attributes that cannot change a result which Octavo gives, each with the operators that have it.
_HARMLESS = {
    # The precision inside an operator, which here is always float32.
    "stash_type": ("GroupNormalization", "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    "softmax_precision": ("Attention",),
    "precision": ("QuantizeLinear",),
    # For training.
    "momentum": ("BatchNormalization",),
    "seed": ("Dropout",),
    "training_mode": ("MatMulBnb4",),
    # For an output that is refused if anything reads it.
    "storage_order": ("MaxPool",),
    "qk_matmul_output_mode": ("Attention",),
    # It only allows any order.
    "sorted": ("TopK",),
}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


@dataclass(frozen=True)
class Definition:
    """One version of an operator of ONNX's."""

    schema: Any
    attribute_types: Mapping[str, int]
    defaults: Mapping[str, Any]
    input_names: Sequence[str]
    input_types: Sequence[str]  # type variables, such as "T"
    output_types: Sequence[str]
    only_types: Mapping[str, ir.DataType]  # of the variables that allow just one

    def check(self, attributes: Mapping[str, ir.Attr], input_count: int) -> None:
        version = f"version {self.schema.since_version} of the operator"
        for name, attribute in attributes.items():
            expect(name in self.attribute_types, f"it has the attribute {name}, which {version} lacks")
            expect(attribute.type == self.attribute_types[name], f"its attribute {name} has the wrong type")
        fits = self.schema.min_input <= input_count <= self.schema.max_input
        expect(fits, f"it has {input_count} inputs, which {version} does not take")

    def is_default(self, name: str, value: Any) -> bool:
        return name in self.defaults and np.array_equal(self.defaults[name], value)

    def result_type(
        self, place: int, given: Sequence[ir.DataType | None], attrs: Mapping[str, Any]
    ) -> ir.DataType | None:
        """An output's element type, where the operator's signature decides it."""
        variable = self.output_types[min(place, len(self.output_types) - 1)]
        alike = (found for name, found in zip(self.input_types, given, strict=False) if name == variable and found)
        named = (ir.DataType(attrs[name]) for name in _TYPE_ATTRIBUTES if attrs.get(name))
        return next(alike, None) or self.only_types.get(variable) or next(named, None)

    def function(
        self, node: ir.Node, attributes: Mapping[str, ir.Attr], opset: int, given: Sequence[onnx.TypeProto]
    ) -> ir.Function | None:
        """The body of simpler operators that defines it for inputs of these types, if it has one."""
        schema = self.schema
        fixed, versions = schema.function_opset_versions, schema.context_dependent_function_opset_versions
        if not (versions := fixed or versions):
            return None
        version = max((version for version in versions if version <= opset), default=min(versions))
        if fixed:
            body = schema.get_function_with_opset_version(version)
        else:
            asked = ir.serde.serialize_node(node)
            asked.ClearField("attribute")  # which may be references, inside another function
            for name, attribute in attributes.items():
                asked.attribute.append(ir.serde.serialize_attribute(ir.Attr(name, attribute.type, attribute.value)))
            body = schema.get_context_dependent_function_with_opset_version(
                version, asked.SerializeToString(), [found.SerializeToString() for found in given]
            )
        if not body:
            return None
        function = onnx.FunctionProto.FromString(body)
        defined = {*function.input, *(name for inner in function.node for name in inner.output)}
        function.input.extend(name for name in function.output if name not in defined)  # absent, as for the node
        function.ClearField("attribute")
        function.attribute_proto.extend(
            attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.name
        )
        return ir.serde.deserialize_function(function)


def opset_of(domain: str, opsets: Mapping[str, int]) -> int:
    """The version of a domain that a file imports, if it is one that Octavo can read."""
    opset = opsets.get(domain) or (None if domain else opsets.get("ai.onnx"))
    name = domain or "ai.onnx"
    expect(domain in _NEWEST_OPSETS, f"Octavo does not support the domain {name}")
    if opset is None:
        raise OctavoError(f"the file names no opset for its domain {name}")
    # A later onnx package can tell which operators a later opset leaves as they were.
    newest = _NEWEST_OPSETS[domain] if domain else max(_NEWEST_OPSET, onnx.defs.onnx_opset_version())
    expect(1 <= opset <= newest, f"it is from opset {opset} of {name}, and Octavo reads up to {_NEWEST_OPSETS[domain]}")
    return opset


@functools.lru_cache(4096)
def definition_of(domain: str, op: str, opset: int) -> Definition | None:
    """An operator's definition, or None if ONNX has none at this opset."""
    if not onnx.defs.has(op, opset, domain):
        return None
    schema = onnx.defs.get_schema(op, opset, domain)
    version, oldest = schema.since_version, _OLDEST_VERSIONS.get(op, 1)
    if not domain and onnx.defs.has(op, _OLDEST_OPSET, domain):
        oldest = max(oldest, onnx.defs.get_schema(op, _OLDEST_OPSET, domain).since_version)
    expect(
        oldest <= version <= _NEWEST_OPSET,
        f"opset {opset} has version {version} of it, and Octavo reads versions {oldest} to {_NEWEST_OPSET}",
    )
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    only = {"tensor(bool)": ir.DataType.BOOL, "tensor(int32)": ir.DataType.INT32, "tensor(int64)": ir.DataType.INT64}
    only |= {"tensor(uint8)": ir.DataType.UINT8, "tensor(float)": ir.DataType.FLOAT}
    return Definition(
        schema,
        {name: int(attribute.type) for name, attribute in schema.attributes.items()},
        {
            name: ir.serde.deserialize_attribute(attribute.default_value).value
            for name, attribute in schema.attributes.items()
            if attribute.default_value.name
        },
        [parameter.name for parameter in schema.inputs],
        [parameter.type_str for parameter in schema.inputs],
        [parameter.type_str for parameter in schema.outputs],
        only | {name: only[types[0]] for name, types in allowed.items() if len(types) == 1 and types[0] in only},
    )


def refuse_unread(op: str, definition: Definition | None, inputs: WatchedInputs, attrs: WatchedAttributes) -> None:
    """Raises for an input that a node's translator did not read, or such an attribute that could matter."""
    for name, value in attrs.unread.items():
        is_harmless = op in _HARMLESS.get(name, ()) or (definition and definition.is_default(name, value))
        spelled = f"={value!r:.60}" if isinstance(value, int | float | str | list | tuple) else ""
        expect(is_harmless, f"Octavo does not support its attribute {name}{spelled}")
    if inputs.unread:
        place, names = min(inputs.unread), definition.input_names if definition else ()
        name = names[place] if place < len(names) else f"number {place + 1}"
        raise OctavoError(f"Octavo does not support its input {name}")
