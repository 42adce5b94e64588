"""Walks an exported program and builds our graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from octavo.errors import OctavoError
from octavo.graph.builder import Builder
from octavo.graph.ir import Graph, Input, Origin, Type
from octavo.graph.ops.record import expect
from octavo.interop.pytorch.importer.aten.registry import as_value
from octavo.interop.pytorch.importer.decomposing import handler_of, in_known_operators
from octavo.interop.pytorch.importer.dtypes import dtype_name, narrowed, narrowed_arguments
from octavo.interop.pytorch.importer.lazy_tensor import as_constant
from octavo.interop.pytorch.importer.pt2e import Dequantizer, is_dequantize
from octavo.interop.pytorch.importer.selections import UNKNOWN_SIZE, Selection, involves_selection, translate_selection
from octavo.interop.pytorch.importer.symbols import Symbols, user_placeholders
from octavo.interop.pytorch.origins import source_line
from octavo.interop.quantized import with_coded_weights

_AXIS_ARGUMENTS = {"dim", "dims", "dim0", "dimension"}
# Python's arithmetic on a float that follows from sizes.
_ON_NUMBERS = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
    operator.pow: "pow",
}


def _origin(node: Any) -> Origin:
    path, kind = list((node.meta.get("nn_module_stack") or {"": ("", "")}).values())[-1]
    return Origin(path, str(kind), node.name, source_line(node.meta.get("stack_trace") or ""), str(node.target))


def _unsupported(node: Any, origin: Origin, detail: str = "") -> OctavoError:
    called = (node.meta.get("torch_fn") or ("", ""))[1].rpartition(".")[2]
    operator_name = str(node.target) + (f" (from {called})" if called and called not in str(node.target) else "")
    module = f"the module {origin.module!r}" if origin.module else "the top module"
    where = ", ".join(filter(None, [origin.module_class.rpartition(".")[2], origin.source_line]))
    remedy = "Rewrite it with other operators"
    if isinstance(node.target, torch._ops.OpOverload) and handler_of(node.target) is None and not detail:
        remedy += " (octavo.ops.register_decomposition does that without changing the model)"
    return OctavoError(
        f"Octavo does not support the operator {operator_name}{detail}, used in {module} ({where}). "
        f"{remedy}, or compile the part of the model without it."
    )


def translate(program: Any, symbols: Symbols, inputs: Mapping[str, Input], output_names: Sequence[str]) -> Graph:
    """Builds the graph. `inputs` and `output_names` are the program's tensor inputs and outputs, in order."""
    program = in_known_operators(program)
    symbols = symbols.for_program(program)
    builder = Builder()
    builder.limits = symbols.limits
    values: dict[Any, Any] = {}
    for node, (name, spec) in zip(user_placeholders(program), inputs.items(), strict=True):
        values[node] = builder.input(name, spec)

    signature = program.graph_signature
    results = []
    for spec, node in zip(signature.output_specs, program.graph.output_node().args[0], strict=True):
        if spec.kind.name == "USER_OUTPUT":
            results += [node] if isinstance(node, torch.fx.Node) and torch.is_tensor(node.meta["val"]) else []
        elif spec.kind.name != "TOKEN" and not _only_renorms_lookups(node):  # a token only orders PyTorch's checks
            raise OctavoError(f"the module changes {spec.target!r} while it runs, and a compiled model keeps no state")
    stored = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    tensors = {**program.state_dict, **program.constants}
    by_storage: dict[object, str] = {}
    placeholders = program.graph.find_nodes(op="placeholder")
    pt2e = Dequantizer(builder, {node: tensors[stored[node.name]] for node in placeholders if node.name in stored})

    def type_of(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [type_of(part) for part in value]
        return None if value is None else Type(dtype_name(value.dtype), symbols.shape(value))

    def translate_node(node: Any) -> Any:
        value = node.meta.get("val")
        if node.op == "placeholder":
            if node.name not in stored:
                return value
            tensor = tensors[stored[node.name]]
            key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)  # tied weights are stored once
            if key not in by_storage:
                by_storage[key] = builder.constant(as_constant(tensor), stored[node.name])
            return by_storage[key]
        if _is_size(node):
            try:
                return symbols.size(value)
            except OctavoError as error:
                raise _unsupported(node, _origin(node), f" in this form ({error})") from None
        if isinstance(value, torch.SymFloat) and node.target in _ON_NUMBERS:
            operands = torch.fx.node.map_arg(node.args, values.__getitem__)
            return builder.apply(_ON_NUMBERS[node.target], *(as_value(builder, x, "float32") for x in operands))
        if node.target is torch.sym_float:
            return as_value(builder, values[node.args[0]], "float32")
        if node.target is operator.getitem:
            source, index = node.args
            if index >= len(values[source]):
                raise _unsupported(source, _origin(source), f" where its result number {index + 1} is used")
            return values[source][index]
        handler, origin = handler_of(node.target), _origin(node)
        if handler is None and not is_dequantize(node) and node.target is not torch.ops.aten.masked_select.default:
            raise _unsupported(node, origin)

        def build() -> Any:
            if is_dequantize(node):
                return pt2e.translate(node, values.__getitem__)
            arguments, options = torch.fx.node.map_arg((narrowed_arguments(node), node.kwargs), values.__getitem__)
            call = functools.partial(_call, builder, node, options)
            if involves_selection(builder, node, arguments):
                return translate_selection(builder, node, arguments, options, call)
            has_selection = any(isinstance(values[operand], Selection) for operand in node.all_input_nodes)
            expect(not has_selection, UNKNOWN_SIZE)
            return call(type_of(value), arguments)

        try:
            return builder.compose(builder.fresh_name(node.name), origin, build)
        except OctavoError as error:
            raise _unsupported(node, origin, f" in this form ({error})") from None

    needed = _ancestors(results, pt2e)
    for node in program.graph.nodes:
        if node in needed and node not in values and node.op != "get_attr":
            if node.op == "call_function" and any(operand.op == "get_attr" for operand in node.all_input_nodes):
                raise _unsupported(node, _origin(node))
            values[node] = translate_node(node)
    if unsized := next((node for node in results if isinstance(values[node], Selection)), None):
        raise _unsupported(unsized, _origin(unsized), " as an output, whose size would depend on the data")
    stacks = [node.meta.get("nn_module_stack") or {} for node in program.graph.nodes]
    classes = {path: str(kind) for stack in stacks for path, kind in stack.values()}
    graph = builder.graph(dict(zip(output_names, map(values.__getitem__, results), strict=True)))
    return with_coded_weights(replace(graph, module_classes=classes), pt2e.coded)


def _expect_faithful(node: Any) -> None:
    """Refuses an operator whose meaning rests on what our types leave out: a memory layout, or bytes as a mask."""
    if "as_strided" in str(node.target):
        source = node.args[0].meta["val"]
        expect(source.is_contiguous() and not source.storage_offset(), "on a view, whose memory is laid out otherwise")
    if "index_put" in str(node.target):
        dtypes = [index.meta["val"].dtype for index in node.args[1] if index is not None]
        expect(torch.uint8 not in dtypes, "with a mask of bytes, which should be booleans")


def _call(b: Builder, node: Any, options: Mapping[str, Any], out: Any, arguments: Sequence[Any]) -> Any:
    """A handler's results, as the types that PyTorch gives them. Along an axis, a 0-d tensor is a vector of one."""
    parameters, given = node.target._schema.arguments, out
    _expect_faithful(node)
    takes_axis = any(parameter.name in _AXIS_ARGUMENTS for parameter in parameters)
    if takes_axis and str(parameters[0].type) == "Tensor" and b.types[arguments[0]].rank == 0:
        arguments = [b.with_rank(arguments[0], 1), *arguments[1:]]
        given = pytree.tree_map(lambda kind: replace(kind, shape=kind.shape or (1,)), out)

    def finished(result: str, kind: Type, traced: Any) -> str:
        return narrowed(b, b.reshape(result, kind.shape) if kind.rank == 0 else result, traced.dtype)

    handler = handler_of(node.target)
    assert handler is not None
    results = handler(b, given, *arguments, **options)
    if isinstance(out, list):
        return list(map(finished, results, out, node.meta["val"]))
    return finished(results, out, node.meta["val"])


def _only_renorms_lookups(node: Any) -> bool:
    """Whether a table changes only through `max_norm`, and nothing reads a row that was not just shortened."""
    renorm, detach = torch.ops.aten.embedding_renorm.default, torch.ops.aten.detach.default
    if node.target is not renorm:
        return False
    limit = node.args[2:]
    while node.op != "placeholder":
        if node.target not in (renorm, detach) or (node.target is renorm and node.args[2:] != limit):
            return False
        node = node.args[0]

    def is_read_safely(table: Any) -> bool:
        return all(
            is_read_safely(user)
            if user.target in (renorm, detach)
            else user.op == "output" or ("embedding" in str(user.target) and table.target is renorm)
            for user in table.users
        )

    return is_read_safely(node)


def _is_size(node: Any) -> bool:
    value = node.meta.get("val")
    return isinstance(value, int) or (isinstance(value, torch.SymInt) and value.node.has_hint())


def _ancestors(results: Sequence[Any], pt2e: Dequantizer) -> set[Any]:
    """What the results need. A size is read from its expression, so it needs nothing."""
    needed, waiting = set(), list(results)
    while waiting:
        node = waiting.pop()
        if node not in needed:
            needed.add(node)
            waiting.extend(() if _is_size(node) else pt2e.needs(node) if is_dequantize(node) else node.all_input_nodes)
    return needed
