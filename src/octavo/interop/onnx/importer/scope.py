"""Walks the nodes of one ONNX graph: the model's, a branch, a loop's body or a function's."""

from __future__ import annotations

import ast
import contextlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Array, Origin
from octavo.graph.ops.record import expect
from octavo.interop.onnx import metadata as keys
from octavo.interop.onnx.importer.call import ABSENT, Call, Typed, WatchedAttributes, WatchedInputs
from octavo.interop.onnx.importer.definitions import Definition, definition_of, opset_of, refuse_unread
from octavo.interop.onnx.importer.operators import settled, translator_for
from octavo.interop.onnx.importer.spellings import Spelling, SpellingFinder
from octavo.interop.onnx.importer.values import Values
from octavo.interop.pytorch.origins import source_line
from octavo.interop.quantized import cast_dynamically
from octavo.support import limits

# What a node with operands or attributes that make no sense raises on its way through a translator.
_FAULTS = (OctavoError, LookupError, ValueError, TypeError, ArithmeticError, AttributeError, RuntimeError)
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_MOST_VISITS = 4 * limits.NODES


@dataclass
class Reading:
    """What the scopes of one pass over a file share."""

    values: Values
    functions: Mapping[Any, ir.Function]
    arrays: dict[ir.TensorProtocol, Array]  # each stored tensor, read once
    visits: int = 0


def array_of(tensor: ir.TensorProtocol, arrays: dict[ir.TensorProtocol, Array]) -> Array:
    if tensor not in arrays:
        expect(tensor.dtype != ir.DataType.STRING, f"the tensor {tensor.name!r} is text")
        try:
            arrays[tensor] = np.array(tensor.numpy())
        except Exception as error:
            raise OctavoError(f"the tensor {tensor.name!r} cannot be read: {first_line(error)}") from error
    return arrays[tensor]


def _origin(node: ir.Node) -> Origin:
    """A node's origin, from PyTorch's metadata or else from a name like /encoder/layer.0/dense/MatMul."""
    notes, name = node.metadata_props, node.name or node.op_type
    line = source_line(notes.get(keys.STACK_TRACE, ""))
    with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        (*_, path, fx_node), (*_, kind, target) = (
            ast.literal_eval(notes[key]) for key in (keys.NAME_SCOPES, keys.CLASS_HIERARCHY)
        )
        return Origin(str(path), str(kind), str(fx_node), line, str(target))
    return Origin(name.rpartition("/")[0].strip("/").replace("/", "."), "", name, line)


def _names(values: Sequence[ir.Value | None]) -> list[str]:
    return [value.name or "" if value else "" for value in values]


def _read_by(node: ir.Node) -> Iterator[str]:
    """The names that a node reads, with those that its subgraphs do."""
    yield from _names(node.inputs)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and attribute.value is not None:
            yield from _names(attribute.value.outputs)
            for inner in attribute.value:
                yield from _read_by(inner)


@dataclass(frozen=True)
class _Caller:
    """The node that a subgraph or a function runs for."""

    prefix: str = ""
    origin: Origin | None = None  # for nodes that have no name
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)  # that a function's nodes may refer to
    depth: int = 0


class Scope:
    def __init__(
        self,
        reading: Reading,
        graph: ir.Graph,
        opsets: Mapping[str, int],
        given: Mapping[str, Typed],
        caller: _Caller | None = None,
    ) -> None:
        self._reading, self._values, self._opsets, self._caller = reading, reading.values, opsets, caller or _Caller()
        reading.visits += len(graph) + 1
        limits.check(reading.visits, _MOST_VISITS, "the graph, with its loops and functions written out,", "nodes")
        limits.check(self._caller.depth, limits.NESTING, "the graph", "levels of subgraphs and functions")
        self._done: ChainMap[str, Typed] = ChainMap({"": ABSENT}, given)  # type: ignore[arg-type]
        self._nodes: dict[str, ir.Node] = {}  # by each of their outputs
        self._needed: set[str] = set()
        self._spellings = SpellingFinder()
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            self._remember(name, array_of(value.const_value, reading.arrays))
        for node in graph:
            self._enter(node)

    def _remember(self, name: str, array: Array) -> None:
        self._done[name] = Typed(array, ir.DataType.from_numpy(array.dtype))
        self._spellings.constants[name] = array
        self._values.names.setdefault(id(array), (array, name))

    def _enter(self, node: ir.Node) -> None:
        for name in _names(node.inputs):
            is_defined = name in self._done or name in self._nodes
            expect(is_defined, f"the {node.op_type} {node.name!r} reads {name!r}, which nothing before it defines")
        outputs = _names(node.outputs)
        if (node.domain, node.op_type, len(outputs)) == ("", "Constant", 1):
            with self._blaming(node, outputs[0]):
                self._remember(outputs[0], self._constant(node))
            return
        self._nodes |= dict.fromkeys(filter(None, outputs), node)
        with contextlib.suppress(*_FAULTS):  # such a node is in no spelling, and is refused if it is needed
            if definition := self._definition(node):
                self._spellings.add(node, definition, self._attribute_values(node))

    def _constant(self, node: ir.Node) -> Array:
        self._definition(node)
        ((name, value),) = self._attribute_values(node).items()
        expect(name == "value" or name in _CONSTANT_TYPES, f"Octavo does not support its attribute {name}")
        return np.asarray(value, _CONSTANT_TYPES.get(name))

    def _attributes(self, node: ir.Node) -> dict[str, ir.Attr]:
        """A node's attributes, with a function's arguments in place of references to them."""
        found = {
            name: self._caller.attributes.get(str(attribute.ref_attr_name)) if attribute.is_ref() else attribute
            for name, attribute in node.attributes.items()
        }
        return {name: attribute for name, attribute in found.items() if attribute and attribute.value is not None}

    def _attribute_values(self, node: ir.Node) -> dict[str, Any]:
        return {
            name: array_of(found.value, self._reading.arrays) if found.type == ir.AttributeType.TENSOR else found.value
            for name, found in self._attributes(node).items()
        }

    def _definition(self, node: ir.Node) -> Definition | None:
        definition = definition_of(node.domain, node.op_type, opset_of(node.domain, self._opsets))
        if definition:
            definition.check(self._attributes(node), len(node.inputs))
        return definition

    def results(self, outputs: Sequence[ir.Value]) -> list[Typed]:
        """Translates what these values need, and gives them."""
        names, steps = _names(outputs), []
        for name in names:
            expect(name in self._done or name in self._nodes, f"nothing defines the output {name!r}")
        self._needed.update(names)
        for name, node in reversed(self._nodes.items()):
            if name in self._needed:
                spelling = self._spellings.ending_in(name)
                self._needed.update(spelling.bound.values() if spelling else _read_by(node))
                steps.append((name, spelling))
        for name, spelling in reversed(steps):
            self._translate(name, spelling)
        return [self._done[name] for name in names]

    @contextlib.contextmanager
    def _blaming(self, node: ir.Node, name: str) -> Iterator[None]:
        try:
            yield
        except _FAULTS as error:
            reason = str(error) if isinstance(error, OctavoError) else f"it is not valid ({first_line(error)})"
            raise OctavoError(f"the {node.op_type} {node.name or name!r}: {reason}") from error

    def _translate(self, name: str, spelling: Spelling | None = None) -> None:
        if name not in self._nodes or name in self._done.maps[0]:
            return
        node, b = self._nodes[name], self._values.builder
        origin = _origin(node) if node.name or self._caller.origin is None else self._caller.origin
        stem = b.fresh_name(self._caller.prefix + name)
        if spelling is not None:
            operands = {key: self._done[value].value for key, value in spelling.bound.items()}
            with self._blaming(node, name):
                result = b.compose(stem, origin, lambda: spelling.read(self._values, operands, spelling.attrs))
            if result is not None:
                self._done[name] = Typed(result, ir.DataType.FLOAT)
                return
        for operand in _names(node.inputs):  # any that a spelling was to stand for
            self._needed.add(operand)
            self._translate(operand)
        results: list[Typed] = []

        def build() -> Any:
            results.extend(self._node_results(node, replace(self._caller, prefix=f"{stem}/", origin=origin)))
            return results[0].value if len(results) == 1 and isinstance(results[0].value, str) else None

        with self._blaming(node, name):
            if renamed := b.compose(stem, origin, build):
                results[0] = results[0]._replace(value=renamed)
            given = zip(_names(node.outputs), results, strict=False)
            self._done.update({output: result for output, result in given if output and result.value is not None})
            for place, output in enumerate(_names(node.outputs)):
                is_lacking = output in self._needed and output not in self._done
                expect(not is_lacking, f"Octavo does not give its output number {place + 1}, {output!r}")

    def _node_results(self, node: ir.Node, caller: _Caller) -> list[Typed]:
        operands = [self._done[name] for name in _names(node.inputs)]
        caller = replace(caller, depth=caller.depth + 1)
        if function := self._reading.functions.get(node.op_identifier()):
            for name in node.attributes:
                expect(name in function.attributes, f"it has the attribute {name}, which its function lacks")
            return self._inlined(function, node, operands, caller)
        definition, opset = self._definition(node), opset_of(node.domain, self._opsets)
        translator = translator_for(node.domain, node.op_type, is_defined=definition is not None)
        types, attrs = [operand.element_type for operand in operands], self._attribute_values(node)

        def run_subgraph(graph: ir.Graph, arguments: Sequence[Typed]) -> list[Typed]:
            given = self._done.new_child(dict(zip(_names(graph.inputs), arguments, strict=True)))
            inner = replace(caller, prefix=f"{caller.prefix}{self._reading.visits}/")
            return Scope(self._reading, graph, self._opsets, given, inner).results(graph.outputs)

        inputs, watched = WatchedInputs(self._with_dropped_casts(node, operands)), WatchedAttributes(attrs)
        wanted = [bool(name) and name in self._needed for name in _names(node.outputs)]
        call = Call(inputs, types, watched, opset, wanted, run_subgraph)
        result = translator(self._values, call) if translator else None
        if result is None:
            function = definition and definition.function(
                node, self._attributes(node), opset, list(map(self._type_of, operands))
            )
            if function is None:
                name = f"{node.domain}.{node.op_type}".lstrip(".")
                when = "" if definition or node.domain else f", which opset {opset} does not have"
                raise OctavoError(f"Octavo does not support the operator {name}{when}.")
            return self._inlined(function, node, operands, caller)
        refuse_unread(node.op_type, definition, inputs, watched)
        if keys.DROPPED_CASTS in node.metadata_props and node.op_type == "Softmax":
            result = cast_dynamically(self._values.builder, result, "token", False)
        return [
            settled(
                self._values, node.op_type, operands, value, definition and definition.result_type(at, types, attrs)
            )
            for at, value in enumerate(result if isinstance(result, list) else [result])
        ]

    def _type_of(self, operand: Typed) -> onnx.TypeProto:
        if operand.element_type is None:
            return onnx.TypeProto()
        shape = [size if isinstance(size, int) else str(size) for size in self._values.shape(operand.value)]
        return onnx.helper.make_tensor_type_proto(operand.element_type, shape)

    def _with_dropped_casts(self, node: ir.Node, operands: Sequence[Typed]) -> list[Any]:
        inputs, v = [operand.value for operand in operands], self._values
        if keys.DROPPED_CASTS in node.metadata_props and node.op_type == "MatMul":
            inputs[0] = cast_dynamically(v.builder, v.tensor(inputs[0]), "token", False)
        return inputs

    def _inlined(self, function: ir.Function, node: ir.Node, operands: Sequence[Typed], caller: _Caller) -> list[Typed]:
        names = _names(function.inputs)
        expect(all(operand is ABSENT for operand in operands[len(names) :]), "it has more inputs than its function")
        given = dict.fromkeys(names, ABSENT) | dict(zip(names, operands, strict=False))
        caller = replace(caller, attributes={**function.attributes, **self._attributes(node)})
        scope = Scope(self._reading, function.graph, {**self._opsets, **function.opset_imports}, given, caller)
        pairs = zip(function.outputs, _names(node.outputs), strict=False)
        wanted = {place: value for place, (value, name) in enumerate(pairs) if name and name in self._needed}
        results = dict(zip(wanted, scope.results(list(wanted.values())), strict=True))
        return [results.get(place, ABSENT) for place in range(len(node.outputs))]
