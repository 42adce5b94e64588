"""Times a model on made-up inputs, as a whole and step by step."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.ir import Array, Graph, Node
from octavo.model import Model, entry_of
from octavo.runtime.cpu import measure_int8_limit
from octavo.runtime.lowering.assembler import PACKED_TOKENS, StepInfo
from octavo.runtime.signature import made_up_inputs

_USUAL_LENGTH = 128
_LEAST_TURNS, _TURN_SECONDS = 3, 0.1


def bind_shape(model: Model, shape: str | None) -> dict[str, int]:
    """Reads "8x128" as the model's varying sizes, in order. The default is one row of a usual length.

    The first input's whole shape, such as "8x3x224x224", is understood too.
    """
    limits = model.graph.limits
    if shape is None:
        return {name: allowed.nearest(1 if name == "batch" else _USUAL_LENGTH) for name, allowed in limits.items()}
    parts = shape.lower().split("x")
    whole = list(map(str, next(iter(model.graph.inputs.values())).type.shape))
    if len(limits) != len(parts) == len(whole) and set(limits) <= set(whole):
        given = list(zip(whole, parts, strict=True))
        if all(size in limits or size == part.strip() for size, part in given):
            parts = [dict(given)[name] for name in limits]
    if len(parts) != len(limits) or not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        example = "x".join(map(str, bind_shape(model, None).values()))
        raise OctavoError(
            f"the shape {shape!r} must give {' x '.join(limits) or 'nothing'}, such as {example or 'no --shape at all'}"
        )
    return dict(zip(limits, map(int, parts), strict=True))


def multiply_adds(model: Model, symbols: Mapping[str, int]) -> list[int]:
    """The multiply-adds of each step, for an input with no padding.

    Work that a step skips is not counted: the zero blocks of sparse weights, keys that are out of a query's reach,
    and what a convolution saves by Winograd's method or by skipping zeros. Only a call shows those, so a model with
    convolutions is run.
    """
    plan = entry_of(model).plan
    lowered, graph = plan.lowered, plan.lowered.graph
    tokens = sizes.product(graph.types[lowered.packing.mask].shape) if lowered.packing.mask else 0
    known = {**symbols, str(PACKED_TOKENS): sizes.evaluate(tokens, symbols)}
    attentions = {node.name: node for node in graph.nodes_of("attention")}

    def of_step(step: StepInfo) -> int:
        whole = sizes.evaluate(step.multiply_adds, known)
        attention = next((attentions[name] for name in step.nodes if name in attentions), None)
        return round(whole * _share_in_reach(graph, attention, symbols)) if attention and whole else whole

    saved = np.zeros(len(lowered.steps), np.int64)
    if any(graph.nodes_of("conv")):
        plan.run(made_up_inputs(graph, symbols), saved=saved)
    return [of_step(step) - int(fewer) for step, fewer in zip(lowered.steps, saved, strict=True)]


def _share_in_reach(graph: Graph, attention: Node, symbols: Mapping[str, int]) -> float:
    """The share of all pairs of a query and a key that causality and the window leave."""
    queries, keys = (
        sizes.evaluate(graph.types[attention.operand(name)].shape[1], symbols) for name in ("query", "key")
    )
    columns, window = attention.attrs["query_start"] + np.arange(queries), attention.attrs["window"]
    first, end = np.zeros(queries), np.full(queries, keys)
    if window is not None:
        first, end = np.maximum(first, columns - window), np.minimum(end, columns + window + 1)
    if attention.attrs["causal"]:
        end = np.minimum(end, columns + 1)
    return float(np.maximum(end - first, 0).mean() / keys)


def measure(model: Model, symbols: Mapping[str, int], seconds: float, profile: bool) -> dict[str, Any]:
    """Times one shape for about so many seconds, and compares it with the machine's int8 limit."""
    inputs, work = made_up_inputs(entry_of(model).plan.lowered.graph, symbols), multiply_adds(model, symbols)

    def timed_call() -> float:
        start = time.perf_counter()
        model.run(inputs)
        return time.perf_counter() - start

    times, limit = _in_turns_with_limit(model, timed_call, seconds)
    taken = float(times)
    report: dict[str, Any] = {
        "shape": "x".join(map(str, symbols.values())),
        "ms": 1000 * taken,
        "items_per_second": symbols.get("batch", 1) / taken,
        "multiply_adds": sum(work),
        "int8_limit": limit,
        "share_of_limit": sum(work) / taken / limit,
    }
    return report | _profile(model, inputs, work, seconds) if profile else report


def _in_turns_with_limit(model: Model, timed_call: Callable[[], float | Array], seconds: float) -> tuple[Array, float]:
    """The median of the times that a call returns, and of the int8 limit.

    The limit is measured between short turns of calls, so that a slow spell of the machine slows both.
    """
    timed_call()  # packs weights, and grows the arena
    times: list[Array] = []
    limits: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _LEAST_TURNS or time.perf_counter() < end:
        limits.append(measure_int8_limit(model.isa, model.threads))
        deadline, turn = time.perf_counter() + min(_TURN_SECONDS, seconds / _LEAST_TURNS), [timed_call()]
        while time.perf_counter() < deadline:
            turn.append(timed_call())
        times.append(np.median(np.array(turn), axis=0))
    return np.median(times, axis=0), statistics.median(limits)


def _profile(model: Model, inputs: Mapping[str, Array], work: Sequence[int], seconds: float) -> dict[str, Any]:
    """The time of each kind of step, slowest first, and of each step, in the order that they run."""
    plan = entry_of(model).plan
    steps = plan.lowered.steps

    def timed_steps() -> Array:
        times = np.zeros(len(steps))
        plan.run(inputs, seconds=times)
        return times

    times, limit = _in_turns_with_limit(model, timed_steps, seconds)

    def figures(indices: list[int]) -> dict[str, float | None]:
        taken, done = float(times[indices].sum()), sum(work[index] for index in indices)
        return {"ms": 1000 * taken, "share_of_limit": done / taken / limit if done and taken else None}

    by_kind = defaultdict(list)
    for index, step in enumerate(steps):
        by_kind[step.kind].append(index)
    slowest_first = sorted(by_kind.items(), key=lambda entry: -times[entry[1]].sum())
    return {
        "kinds": [{"kind": kind, "count": len(indices), **figures(indices)} for kind, indices in slowest_first],
        "steps": [{"kind": step.kind, "module": step.module, **figures([index])} for index, step in enumerate(steps)],
    }
