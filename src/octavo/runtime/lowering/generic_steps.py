"""Steps for the other primitives, and the way out through NumPy for a node that has no kernel."""

from __future__ import annotations

import numpy as np

from octavo import _core
from octavo.errors import OctavoError
from octavo.formats.standard import StandardFloat
from octavo.graph import sizes
from octavo.graph.casts import byte_scaling
from octavo.graph.interpreter import run_node
from octavo.graph.ir import Graph, Node, Trait, op_of
from octavo.graph.ops.record import broadcast_shapes, resized
from octavo.runtime.lowering.assembler import StepInfo
from octavo.runtime.lowering.context import EMITTERS, Context, emitter, strides_of
from octavo.support.lazy_array import is_lazy


def _info(context: Context, node: Node) -> StepInfo:
    return StepInfo(node.op, node.origin.module, node.name in context.packing)


def _require(context: Context, node: Node, at_least_zero: sizes.Size, otherwise: str) -> None:
    if not isinstance(at_least_zero, int) or at_least_zero < 0:
        context.step(node, _core.require_step, context.assembler.size(at_least_zero), otherwise, kind="check size")


def why_numpy(graph: Graph, node: Node) -> str:
    if node.carried_cast:
        return f"no kernel rounds to {node.carried_cast.format}"
    if node.casts:
        return f"no kernel applies the casts inside this {node.kind}"
    if node.has(Trait.WEIGHTED):
        return f"the weight or the bias of this {node.kind} is computed at run time"
    return f"no kernel computes {node.kind} in {graph.types[node.name].dtype}"


def numpy_step(context: Context, node: Node, kind: str | None = None) -> None:
    lazy = {name: array for name in node.operands if is_lazy(array := context.graph.constants.get(name))}
    passed = [index for index, name in enumerate(node.inputs) if name is not None and name not in lazy]
    tensors = [*(context.operand(node, index) for index in passed), context.result(node)]
    # The step must not refer back to the program, which the garbage collector could then never free.
    dtypes = [np.dtype(tensor.dtype) for tensor in tensors]
    constants = {name: context.graph.stored[name] for cast in node.casts.values() for name in cast.constants}
    if sizes.symbols_in(tuple(node.attrs.values())):
        raise OctavoError(f"{node} has no kernel and depends on the input's size")

    def compute(views: list[tuple[memoryview, list[int]]]) -> None:
        *arrays, result = (
            np.frombuffer(data, dtype).reshape(shape) for (data, shape), dtype in zip(views, dtypes, strict=True)
        )
        given = dict(zip(passed, arrays, strict=True))
        operands = [given.get(index, lazy.get(name or "")) for index, name in enumerate(node.inputs)]
        result[...] = run_node(node, operands, constants, {})

    context.step(node, _core.python_step, compute, tensors, kind=kind, native=False)


def plain_step(context: Context, node: Node) -> None:
    """The step of an operator without an emitter: `_core.<op>_step(*operands, *attributes, result)`, or else NumPy."""
    if not (make := getattr(_core, f"{node.op}_step", None)):
        return numpy_step(context, node)
    operands = [None if value is None else context.operand(node, index) for index, value in enumerate(node.inputs)]
    context.step(node, make, *operands, *(node.attrs[name] for name in op_of(node).attributes), context.result(node))


@emitter
def elementwise(context: Context, node: Node) -> None:
    operands = context.operands(node)
    dtype = _core.DType[operands[-1].dtype]
    if not context.step(node, _core.elementwise_step, node.kind, dtype, operands, context.result(node), by_row=True):
        numpy_step(context, node)


@emitter
def identity(context: Context, node: Node) -> None:
    cast = node.casts.get("input")
    if cast is None:
        context.define(node.name, context.operand(node))
    elif isinstance(cast.format, StandardFloat) and cast.is_pointwise:
        format, facts = cast.format, cast.format.facts
        grid = _core.FloatGrid(facts.nmant, float(facts.smallest_normal), format.highest, format.saturates)
        context.step(
            node, _core.round_step, grid, context.operand(node), context.result(node), kind=f"cast to {format}"
        )
    elif cast.is_pointwise and (scaling := byte_scaling(cast, context.graph.stored)):
        tensors = context.operand(node), context.result(node)
        context.step(node, _core.round_to_codes_step, _core.RowScale(*scaling), *tensors, kind=f"cast to {cast.format}")
    else:
        numpy_step(context, node, f"cast to {cast.format}")


EMITTERS["dropout"] = identity


@emitter
def convert(context: Context, node: Node) -> None:
    context.step(node, _core.convert_step, context.operand(node), context.result(node))


@emitter
def reshape(context: Context, node: Node) -> None:
    source, shape = context.operand(node), context.shape(node.name)
    surplus = sizes.product(source.shape) - sizes.product(shape)
    _require(context, node, -(surplus * surplus), f"{list(source.shape)} cannot be reshaped to {list(shape)}")
    context.define(node.name, context.assembler.view(source, shape))


@emitter
def transpose(context: Context, node: Node) -> None:
    source, result = context.operand(node), context.result(node)
    strides = [strides_of(source.shape)[axis] for axis in node.attrs["order"]]
    context.copy(_info(context, node), result.shape, context.strided(source, strides), context.strided(result))


@emitter
def broadcast(context: Context, node: Node) -> None:
    context.define(node.name, context.broadcast(context.operand(node), context.shape(node.name), node.origin.module))


@emitter
def slice_(context: Context, node: Node) -> None:
    axis, start, length, step = (node.attrs[name] for name in ("axis", "start", "length", "step"))
    if node.input in context.packing and (axis, step) == (1, 1):
        context.define(node.name, context.unpack(node.input, start, context.shape(node.name)))
        return
    source, result = context.operand(node), context.result(node)
    room = source.shape[axis] - (start + (length - 1) * step + 1)
    otherwise = f"{length} places from {start} do not fit in {source.shape[axis]}"
    _require(context, node, sizes.apply("min", start, room), otherwise)
    strides = strides_of(source.shape)
    view = context.strided(source, resized(tuple(strides), axis, strides[axis] * step), start * strides[axis])
    context.copy(_info(context, node), result.shape, view, context.strided(result))


@emitter
def concat(context: Context, node: Node) -> None:
    parts, result, axis = context.operands(node), context.result(node), node.attrs["axis"]
    offset: sizes.Size = 0
    for part in parts:
        context.copy(_info(context, node), part.shape, context.strided(part), context.strided(result, offset=offset))
        offset += part.shape[axis] * strides_of(result.shape)[axis]


@emitter
def gather(context: Context, node: Node) -> None:
    source, *indices = context.operands(node)
    shape = broadcast_shapes(*(index.shape for index in indices))
    indices = [context.broadcast(index, shape, node.origin.module) for index in indices]
    context.step(node, _core.gather_step, source, indices, node.attrs["axis"], context.result(node))


@emitter
def range_(context: Context, node: Node) -> None:
    context.step(
        node, _core.range_step, context.assembler.size(node.attrs["start"]), node.attrs["step"], context.result(node)
    )


@emitter
def matmul(context: Context, node: Node) -> None:
    batch = context.shape(node.name)[:-2]
    left, right = (context.broadcast(x, (*batch, *x.shape[-2:]), node.origin.module) for x in context.operands(node))
    work = sizes.product(left.shape) * right.shape[-1]
    context.step(node, _core.matmul_step, left, right, context.result(node), kind="float matmul", multiply_adds=work)


@emitter
def reduce(context: Context, node: Node) -> None:
    kind, axis, source = node.attrs["reduction"], node.attrs["axis"], context.operand(node)
    context.step(node, _core.reduce_step, _core.Reduction[kind], source, axis, context.result(node), kind=kind)
