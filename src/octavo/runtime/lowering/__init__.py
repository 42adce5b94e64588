"""Turns a graph into native steps, at load time. Nothing here may change a bit of the result."""

from __future__ import annotations

from dataclasses import dataclass

from octavo import _core
from octavo.errors import OctavoError
from octavo.graph.ir import Graph
from octavo.graph.sizes import Expression
from octavo.runtime.lowering.assembler import StepInfo
from octavo.runtime.lowering.independence import independent_batch
from octavo.runtime.lowering.narrowing import compute_only_used_tokens
from octavo.runtime.lowering.packing import Packing, plan_packing
from octavo.runtime.lowering.schedule import emit_steps
from octavo.runtime.lowering.weights import Weights


@dataclass(frozen=True)
class Lowered:
    """`batch` is the size of the first axis, if the rows along it can be run apart."""

    graph: Graph
    program: _core.Program
    steps: list[StepInfo]
    packing: Packing
    batch: Expression | None


def lower(graph: Graph, weights: Weights) -> Lowered:
    graph = compute_only_used_tokens(graph)
    packing = plan_packing(graph)
    try:
        program, steps = emit_steps(graph, packing, weights)
    except _core.RunError as error:
        raise OctavoError(f"this model cannot run: {error}") from None
    except MemoryError:
        raise OctavoError("out of memory while preparing the model's weights") from None
    return Lowered(graph, program, steps, packing, independent_batch(graph))
