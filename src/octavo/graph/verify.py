"""Checks that a graph is well formed. It runs after every pass, and on every file before C++ sees it."""

from __future__ import annotations

import math
from collections.abc import Mapping

from octavo.errors import OctavoError, unknown
from octavo.formats import Codes, Grid
from octavo.graph import hadamard, sizes
from octavo.graph.casts import OUTPUT, block_axis, slots_of, value_in
from octavo.graph.ir import DTYPES, Cast, Graph, Node, Op, Stored, Type, op_of, type_of
from octavo.graph.ops.record import ATTRIBUTE_KINDS, expect
from octavo.support import limits


def infer_type(node: Node, types: Mapping[str, Type], stored: Stored) -> Type:
    """The type of a node's result, after checking the node against its operator's record."""
    op = op_of(node)
    try:
        _check_attributes(node, op)
        _check_operands(node, op, types)
        result = op.infer(*(None if name is None else types[name] for name in node.inputs), **node.attrs)
        _check_type(result)
        _check_casts(node, op, result, types, stored)
    except OctavoError as error:
        raise OctavoError(f"{node.op} {node.name!r}: {error}") from None
    return result


def _check_type(kind: Type) -> None:
    expect(kind.dtype in DTYPES, f"the dtype {kind.dtype!r} is not one of {DTYPES}")
    limits.check(kind.rank, limits.RANK, "a tensor", "axes")
    fixed = [size for size in kind.shape if isinstance(size, int)]
    expect(all(size >= 0 for size in fixed), f"{kind} has a negative size")
    limits.check(math.prod(filter(None, fixed)), limits.ELEMENTS, "a tensor", "elements")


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


def _check_casts(node: Node, op: Op, result: Type, types: Mapping[str, Type], stored: Stored) -> None:
    slots = slots_of(node)
    for slot in node.casts:
        if slot not in slots:
            raise unknown("cast slot", slot, slots)
    by_operand = {slots[slot]: cast for slot, cast in node.casts.items() if block_axis(node, slot) == -1}
    for index, name in enumerate(node.inputs):
        if isinstance(codes := stored.get(name or ""), Codes):
            cast = None if op.inner_casts else by_operand.get(index)
            expect(cast and cast.format.grid.bits == codes.bits, f"the codes {name!r} need a cast of {codes.bits} bits")
            whole = cast and not cast.offset and (cast.scale or cast.format.scale_grid is None)
            expect(whole, f"the codes {name!r} need a cast with a stored scale and no smoothing")
    for slot, cast in node.casts.items():
        expect(not cast.offset or slot == op.smoothed_slot, "only a linear layer's input is smoothed")
        if op.inner_casts and slot != OUTPUT:
            expect(not cast.scale or cast.format.whole_tensor, "a stored scale inside it must be for the whole tensor")
            _check_cast(cast, (1,), stored)
            continue
        value = value_in(node, slot)
        operand = result if slot == OUTPUT else types.get(value or "")
        expect(operand and operand.dtype == "float32" and operand.rank, f"its {slot} is no tensor of floats to cast")
        expect(not cast.centred, "only attention centres its operands")
        assert operand is not None
        *others, length = operand.shape
        if block_axis(node, slot) == -2:
            others[-1], length = length, others[-1]
        _check_cast(cast, (*others, length), stored)


def _check_cast(cast: Cast, shape: sizes.Shape, stored: Stored) -> None:
    """Checks a cast's constants against an operand whose blocks run along the last axis of `shape`."""
    format, length = cast.format, shape[-1]

    def check(name: str | None, shapes: list[sizes.Shape], grid: Grid | None = None) -> None:
        constant = stored.get(name or "")
        coded = isinstance(constant, Codes)
        fits = constant is not None and type_of(constant).dtype == "float32" and constant.shape in shapes
        fits = fits and (not coded or (grid is not None and getattr(constant, "bits", 0) == grid.bits))
        expect(name is None or fits, f"a cast needs {name!r} to be a constant float32{list(shapes[-1])}")

    expect((cast.offset is None) == (cast.multiplier is None), "smoothing needs both an offset and a multiplier")
    can_rotate = cast.offset and not cast.scale and not format.whole_tensor and hadamard.can_rotate(length)
    expect(can_rotate or not cast.rotated, f"rotation needs smoothing, scales by row and runs of {hadamard.RUN}")
    expect(cast.scale or not format.is_static, f"{format} needs a stored scale")
    expect(not cast.scale or format.scale_grid, f"{format} has no scale to store")
    expect(bool(cast.zero_point) == bool(cast.scale and format.has_zero_point), f"the zero point does not fit {format}")
    if cast.scale:
        expect(format.block is None or isinstance(length, int), f"{format} needs an axis of fixed length")
        blocks = format.block_count(length) if isinstance(length, int) else 1
        shapes: list[sizes.Shape] = [(blocks,)] if format.whole_tensor or format.is_static else [(*shape[:-1], blocks)]
        if format.tile_rows > 1:
            expect(len(shape) == 2 and isinstance(shape[0], int), f"{format} needs a matrix of fixed size")
            shapes = [(-(-sizes.evaluate(shape[0], {}) // format.tile_rows), blocks)]
        check(cast.scale, shapes, format.scale_grid)
        check(cast.zero_point, shapes, format.grid)
    has_second = format.has_second_scale and (cast.second_scale or cast.scale)
    expect(bool(cast.second_scale) == bool(has_second), f"the second scale does not fit {format}")
    check(cast.second_scale, [(1,)])
    check(cast.offset, [(length,)])
    check(cast.multiplier, [(length,)])


def infer_types(graph: Graph) -> dict[str, Type]:
    """Checks the whole graph, and returns the type of every value."""
    limits.check(len(graph.nodes), limits.NODES, "the graph", "nodes")
    types = {name: spec.type for name, spec in graph.inputs.items()}
    bound = sizes.sources_of({name: kind.shape for name, kind in types.items() if name not in graph.extra_inputs})
    for name, allowed in graph.limits.items():
        expect(name in bound, f"no input has the size {name!r}")
        expect(
            allowed.least >= 0 and (allowed.most is None or allowed.most >= allowed.least),
            f"{name!r} has no valid size",
        )
    for name, array in graph.stored.items():
        expect(name not in types, f"{name!r} is defined twice")
        types[name] = type_of(array)
    for kind in types.values():
        _check_type(kind)
        expect(sizes.symbols_in(kind.shape) <= graph.limits.keys(), f"{kind} has a size that is not declared")
    for node in graph.nodes:
        expect(node.name not in types, f"{node.name!r} is defined twice")
        types[node.name] = infer_type(node, types, graph.stored)
        used = sizes.symbols_in(tuple(node.attrs.values()))
        expect(used <= graph.limits.keys(), f"{node} uses a size that is not declared")
    expect(graph.outputs, "the graph has no outputs")
    expect(set(graph.extra_inputs) <= graph.inputs.keys(), "an extra input is not among the inputs")
    for value in graph.results:
        expect(value in types, f"the output {value!r} is not defined")
        expect(value not in graph.codes, f"the output {value!r} is codes")
    for value, seen in graph.ranges.items():
        expect(value in types and len(seen) == 2 and seen[0] <= seen[1], f"the range of {value!r} is not valid")
    for value, peaks in graph.peaks.items():
        width = types[value].shape[-1] if value in types and types[value].rank else 0
        fits = isinstance(width, int) and all(key.isdecimal() and len(key) < 10 and int(key) < width for key in peaks)
        expect(fits and all(map(math.isfinite, peaks.values())), f"the peaks of {value!r} are not valid")
    return types


def verify(graph: Graph) -> None:
    for name, kind in infer_types(graph).items():
        expect(graph.types.get(name) == kind, f"{name!r} is recorded as {graph.types.get(name)}, but is {kind}")
