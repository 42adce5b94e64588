"""Puts a graph's steps in order."""

from __future__ import annotations

from octavo import _core
from octavo.graph.ir import Graph, Node
from octavo.runtime.lowering import attention_steps, generic_steps, layer_steps  # noqa: F401
from octavo.runtime.lowering.assembler import StepInfo
from octavo.runtime.lowering.cache_layout import CacheLayout
from octavo.runtime.lowering.context import EMITTERS, Context
from octavo.runtime.lowering.fusion import find_products
from octavo.runtime.lowering.image_steps import ImageSteps
from octavo.runtime.lowering.packing import Packing
from octavo.runtime.lowering.support import has_kernel, has_packed_weight
from octavo.runtime.lowering.weights import Weights
from octavo.runtime.signature import value_bounds


def emit_steps(
    graph: Graph, packing: Packing, weights: Weights, cache: CacheLayout | None
) -> tuple[_core.Program, list[StepInfo]]:
    products = {node.name: product for product in find_products(graph, packing) for node in product.nodes}

    alone = [node for node in graph.nodes if has_packed_weight(node) and node.name not in products]
    weights.pack(
        [*(product.layers for product in products.values()), *((node,) for node in alone if has_kernel(graph, node))]
    )

    context = Context(graph, packing, weights, cache)
    assembler = context.assembler
    images = ImageSteps(context, products.keys())

    def emit(node: Node) -> None:
        if images.takes(node):
            images.emit(node)
        elif node.name not in products:
            native = EMITTERS.get(node.op, generic_steps.plain_step)
            (native if has_kernel(graph, node) else generic_steps.numpy_step)(context, node)
        elif node is products[node.name].nodes[-1]:
            layer_steps.product(context, products[node.name])

    for name, bounds in value_bounds(graph).items():
        assembler.add(StepInfo(f"check {name}"), _core.bounds_step, context.tensor(name), *bounds)

    # The mask comes first, since it decides how many tokens the packed steps have.
    before_layout = graph.ancestors([packing.mask]) if packing.mask and packing.operands else set()
    for node in graph.nodes:
        if node.name in before_layout:
            emit(node)
    if packing.mask and before_layout:
        pinned = [(assembler.size(start), assembler.size(count)) for start, count in packing.pinned]
        mask = context.tensor(packing.mask)
        assembler.add(StepInfo("find real tokens"), _core.layout_step, mask, pinned, packing.pins_sequences)
    for node in graph.nodes:
        if node.name not in before_layout:
            emit(node)

    for index, value in enumerate(graph.outputs.values()):
        tensor = context.tensor(value)
        if not assembler.write_to_output(tensor, index):
            output = assembler.tensor(tensor.dtype, tensor.shape, (_core.Storage.output, index))
            context.copy(StepInfo("copy output"), tensor.shape, context.strided(tensor), context.strided(output))
    assembler.finish()
    return assembler.program, assembler.steps
