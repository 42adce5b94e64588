"""Checks that a graph is well formed. It runs after every pass, and on every file before C++ sees it."""

from __future__ import annotations

from collections.abc import Mapping

from octavo.errors import OctavoError, unknown
from octavo.graph import sizes
from octavo.graph.ir import DTYPES, MAX_RANK, Array, Cast, Graph, Node, Type, is_codes, type_of
from octavo.graph.ops.record import ATTRIBUTE_KINDS, Op, expect, op_of


def infer_type(node: Node, types: Mapping[str, Type], constants: Mapping[str, Array]) -> Type:
    """The type of a node's result, after checking the node against its operator's record."""
    op = op_of(node)
    try:
        _check_attributes(node, op)
        _check_operands(node, op, types)
        result = op.infer(*(None if name is None else types[name] for name in node.inputs), **node.attrs)
        _check_type(result)
        _check_casts(node, op, types, constants)
    except OctavoError as error:
        raise OctavoError(f"{node.op} {node.name!r}: {error}") from None
    return result


def _check_type(kind: Type) -> None:
    expect(kind.dtype in DTYPES, f"the dtype {kind.dtype!r} is not one of {DTYPES}")
    expect(kind.rank <= MAX_RANK, f"{kind} has more than {MAX_RANK} axes")
    expect(all(size >= 0 for size in kind.shape if isinstance(size, int)), f"{kind} has a negative size")


def _check_attributes(node: Node, op: Op) -> None:
    for name in node.attrs:
        if name not in op.attributes:
            raise unknown("attribute", name, op.attributes)
    for name, kind in op.attributes.items():
        expect(name in node.attrs, f"the attribute {name!r} is missing")
        expect(ATTRIBUTE_KINDS[kind](node.attrs[name]), f"the attribute {name!r} must be {kind}")


def _check_operands(node: Node, op: Op, types: Mapping[str, Type]) -> None:
    repeats = bool(op.operands) and op.operands[-1].endswith("*")
    count, declared = len(node.inputs), len(op.operands)
    expect(count >= declared if repeats else count == declared, f"it takes {declared} operands, not {count}")
    for index, name in enumerate(node.inputs):
        if name is None:
            expect(op.operands[min(index, declared - 1)].endswith("?"), f"operand {index} is missing")
        else:
            expect(name in types, f"it reads {name!r}, which is not defined before it")


def _check_casts(node: Node, op: Op, types: Mapping[str, Type], constants: Mapping[str, Array]) -> None:
    for slot in node.casts:
        if slot not in op.slots:
            raise unknown("cast slot", slot, op.slots)
    if op.inner_casts:
        expect(not any(cast.constants for cast in node.casts.values()), "its casts must be dynamic")
    for slot, name in zip(op.operand_names(len(node.inputs)), node.inputs, strict=True):
        cast = node.casts.get(slot)
        if name is not None and name in constants and is_codes(constants[name]):
            expect(cast and cast.scale and not cast.offset, f"the codes {name!r} need a cast with a stored scale")
        if cast is not None and name is not None and not op.inner_casts:
            _check_cast(cast, types[name], constants)


def _check_cast(cast: Cast, operand: Type, constants: Mapping[str, Array]) -> None:
    expect(not cast.centred, "only attention centres its operands")
    expect((cast.offset is None) == (cast.multiplier is None), "smoothing needs both an offset and a multiplier")
    expect(cast.scale is None or cast.format.signed, f"{cast.format} cannot have a stored scale")
    features = operand.shape[-1:]
    for name, shape in ((cast.scale, operand.shape[:-1]), (cast.offset, features), (cast.multiplier, features)):
        if name is not None:
            fits = name in constants and constants[name].dtype == "float32" and constants[name].shape == shape
            expect(fits, f"a cast needs {name!r} to be a constant float32{list(shape)}")


def infer_types(graph: Graph) -> dict[str, Type]:
    """Checks the whole graph, and returns the type of every value."""
    types = {name: spec.type for name, spec in graph.inputs.items()}
    bound = {
        sizes.symbol_name(size) for name, kind in types.items() if name not in graph.extra_inputs for size in kind.shape
    }
    for name, limits in graph.limits.items():
        expect(name in bound, f"no input has the size {name!r}")
        expect(
            limits.least >= 0 and (limits.most is None or limits.most >= limits.least), f"{name!r} has no valid size"
        )
    for name, array in graph.constants.items():
        expect(name not in types, f"{name!r} is defined twice")
        types[name] = type_of(array)
    for kind in types.values():
        _check_type(kind)
        expect(sizes.symbols_in(kind.shape) <= graph.limits.keys(), f"{kind} has a size that is not declared")
    for node in graph.nodes:
        expect(node.name not in types, f"{node.name!r} is defined twice")
        types[node.name] = infer_type(node, types, graph.constants)
        used = sizes.symbols_in(tuple(node.attrs.values()))
        expect(used <= graph.limits.keys(), f"{node} uses a size that is not declared")
    expect(graph.outputs, "the graph has no outputs")
    expect(set(graph.extra_inputs) <= graph.inputs.keys(), "an extra input is not among the inputs")
    for value in graph.results:
        expect(value in types, f"the output {value!r} is not defined")
        expect(not (value in graph.constants and is_codes(graph.constants[value])), f"the output {value!r} is codes")
    return types


def verify(graph: Graph) -> None:
    for name, kind in infer_types(graph).items():
        expect(graph.types.get(name) == kind, f"{name!r} is recorded as {graph.types.get(name)}, but is {kind}")
