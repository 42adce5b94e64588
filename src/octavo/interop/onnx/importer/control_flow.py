"""Branches and loops. A graph of ours has neither, so a branch is chosen now and a loop is written out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from octavo.graph.ops.record import expect
from octavo.interop.onnx.importer.call import Call, Translator, Typed
from octavo.interop.onnx.importer.shapes import concatenated, reshaped
from octavo.interop.onnx.importer.values import Values, holds_sizes


def _if(v: Values, c: Call) -> list[Typed]:
    """Takes the branch of a known condition. Otherwise both are computed, and one's results are selected."""
    b, branches, condition = v.builder, (c.attrs["then_branch"], c.attrs["else_branch"]), v.known(c.inputs[0])
    if condition is not None and not holds_sizes(condition):
        return c.run_subgraph(branches[not condition.item()], [])
    flag, results = b.reshape(v.tensor(c.inputs[0]), ()), []
    for (chosen, element_type), (other, _) in zip(*(c.run_subgraph(branch, []) for branch in branches), strict=True):
        expect(
            v.shape(chosen) == v.shape(other), "its condition depends on the inputs, and its branches differ in shape"
        )
        results.append(Typed(b.apply("where", flag, v.tensor(chosen), v.tensor(other)), element_type))
    return results


def _stacked(v: Values, parts: Sequence[Typed], axis: int) -> Typed:
    shape = v.shape(parts[0].value)
    axis = v.axis(axis, len(shape) + 1)
    slices = [reshaped(v, part.value, (*shape[:axis], 1, *shape[axis:])) for part in parts]
    return Typed(concatenated(v, slices, axis), parts[0].element_type)


def _scan(v: Values, c: Call) -> list[Typed]:
    body, count, operands = c.attrs["body"], c.attrs["num_scan_inputs"], list(map(c.typed, range(len(c.inputs))))
    states, scanned = operands[:-count], operands[-count:]
    kept = len(states)

    def settings(side: str, count: int) -> list[tuple[int, int]]:
        axes, backwards = (c.attrs.get(f"scan_{side}_{name}", [0] * count) for name in ("axes", "directions"))
        return list(zip(axes, backwards, strict=True))

    reads = [
        (x, v.axis(axis, v.rank(x.value)), back)
        for x, (axis, back) in zip(scanned, settings("input", count), strict=True)
    ]
    length, *others = {v.shape(x.value)[axis] for x, axis, _ in reads}
    expect(not others and isinstance(length, int) and length, "it does not have a fixed number of steps")
    assert isinstance(length, int)

    def item(x: Typed, axis: int, place: int) -> Typed:
        shape, taken = v.shape(x.value), v.builder.slice(v.tensor(x.value), axis, place, 1)
        return x._replace(value=v.builder.reshape(taken, (*shape[:axis], *shape[axis + 1 :])))

    steps = []
    for step in range(length):
        items = [item(x, axis, length - 1 - step if back else step) for x, axis, back in reads]
        results = c.run_subgraph(body, [*states, *items])
        states = results[:kept]
        steps.append(results[kept:])
    writes = zip(zip(*steps, strict=True), settings("output", len(steps[0])), strict=True)
    return [*states, *(_stacked(v, parts[::-1] if back else parts, axis) for parts, (axis, back) in writes)]


def _loop(v: Values, c: Call) -> list[Typed]:
    body, states, steps = c.attrs["body"], list(map(c.typed, range(2, len(c.inputs)))), list[list[Typed]]()
    most = None if c.optional(0) is None else v.number(c.inputs[0], "number of steps")
    expect(most is None or isinstance(most, int), "its number of steps depends on the input's size")
    going: Any = np.asarray(True) if c.optional(1) is None else c.inputs[1]
    while (most is None or len(steps) < most) and v.number(going, "condition"):
        counters = Typed(np.asarray(len(steps), np.int64), ir.DataType.INT64), Typed(going, ir.DataType.BOOL)
        (going, _), *results = c.run_subgraph(body, [*counters, *states])
        states, outputs = results[: len(states)], results[len(states) :]
        steps.append(outputs)
    return [*states, *(_stacked(v, parts, 0) for parts in zip(*steps, strict=True))]


CONTROL_FLOW: dict[str, Translator] = {"If": _if, "Loop": _loop, "Scan": _scan}
