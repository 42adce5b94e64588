"""Turns a graph into native steps, on first use. Only `padded_scales` may change a bit of the result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from octavo import _core
from octavo.errors import OctavoError
from octavo.graph.builder import Declined, Missed
from octavo.graph.ir import Graph
from octavo.graph.sizes import Expression
from octavo.runtime.lowering.assembler import StepInfo
from octavo.runtime.lowering.cache_layout import CacheLayout
from octavo.runtime.lowering.emulation import emulated_casts
from octavo.runtime.lowering.fusion import find_products, missed_products
from octavo.runtime.lowering.generic_steps import why_numpy
from octavo.runtime.lowering.image_fusion import find_convolutions, missed_convolutions
from octavo.runtime.lowering.independence import independent_batch
from octavo.runtime.lowering.narrowing import compute_only_used_tokens, missed_slices
from octavo.runtime.lowering.packing import Packing, plan_packing
from octavo.runtime.lowering.padded_scales import scale_by_real_tokens
from octavo.runtime.lowering.schedule import emit_steps
from octavo.runtime.lowering.weights import Weights


@dataclass(frozen=True)
class Lowered:
    """A native program, and what lowering found out about its graph."""

    source: Graph  # as it was given
    graph: Graph  # after narrowing
    program: _core.Program
    steps: list[StepInfo]
    packing: Packing
    batch: Expression | None  # the size of the first axis, if the rows along it can be run apart

    def emulated(self, stored: Graph) -> dict[str, list[str]]:
        """The slots of the stored graph's nodes that no kernel applies. A convolution applies its shortcut's."""
        groups = (group for group in find_convolutions(self.graph, ()) if group.residual_cast)
        adds = {node.name for group in groups for node in group.chain if node.kind == "add"}
        found = emulated_casts(stored).items()
        return {name: slots for name, slots in found if name not in adds or len(stored.producers[name].casts) > 1}

    def missed(self) -> Iterator[Missed]:
        """Asks each stage again, for what it nearly did and why not. Packing has its own `reasons`."""
        graph, products = self.graph, find_products(self.graph, self.packing)
        fused = {node.name for product in products for node in product.nodes}
        convolutions = find_convolutions(graph, fused)
        fused |= {node.name for group in convolutions for node in group.nodes}
        for epilogue in (*(product.epilogue for product in products), *convolutions):
            yield from (missed for missed in epilogue.missed if missed.node and missed.node.name not in fused)
        yield from missed_products(graph, self.packing, products)
        yield from missed_convolutions(graph, convolutions)
        yield from missed_slices(self.source)
        for step in self.steps:
            if not step.native:
                yield Missed(node := graph.producers[step.nodes[0]], "A step runs in NumPy", why_numpy(graph, node))
        if isinstance(batch := independent_batch(graph), Declined):
            yield Missed(None, "A batch runs whole", batch.why)


def lower(source: Graph, weights: Weights, reads_masked: bool = False, cache: CacheLayout | None = None) -> Lowered:
    """The program that runs a graph. With a `cache`, the graph is a decoding step with its page tables."""
    rescaled = scale_by_real_tokens(source)
    graph = compute_only_used_tokens(rescaled)
    if reads_masked:
        packing = Packing(reasons=("the caller reads masked positions",))
    else:
        packing = plan_packing(graph, other_masks=rescaled.types.keys() - source.types.keys())
    try:
        program, steps = emit_steps(graph, packing, weights, cache)
    except _core.RunError as error:
        raise OctavoError(f"this model cannot run: {error}") from None
    except MemoryError:
        raise OctavoError("out of memory while preparing the model's weights") from None
    return Lowered(source, graph, program, steps, packing, independent_batch(graph) or None)
