"""Times a model on made-up inputs, as a whole and step by step."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.ir import Array
from octavo.model import Model, entry_of
from octavo.runtime.lowering.assembler import PACKED_TOKENS
from octavo.runtime.signature import made_up_inputs
from octavo.support.timing import time_in_turns

_USUAL_LENGTH = 128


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
    """The multiply-adds of each step, for an input with no padding."""
    lowered = entry_of(model).plan.lowered
    tokens = sizes.product(lowered.graph.types[lowered.packing.mask].shape) if lowered.packing.mask else 0
    known = {**symbols, str(PACKED_TOKENS): sizes.evaluate(tokens, symbols)}
    return [sizes.evaluate(step.multiply_adds, known) for step in lowered.steps]


def measure(model: Model, symbols: Mapping[str, int], limit: float, seconds: float, profile: bool) -> dict[str, Any]:
    """Times one shape, and compares it with `limit`, the machine's int8 multiply-adds a second."""
    inputs, work = made_up_inputs(entry_of(model).plan.lowered.graph, symbols), multiply_adds(model, symbols)
    taken = time_in_turns({"run": lambda: model.run(inputs)}, rounds=3, turn_seconds=seconds / 3)["run"]
    report: dict[str, Any] = {
        "shape": "x".join(map(str, symbols.values())),
        "ms": 1000 * taken,
        "items_per_second": symbols.get("batch", 1) / taken,
        "share_of_limit": sum(work) / taken / limit,
    }
    if profile:
        report["steps"] = _profile(model, inputs, work, limit, seconds)
    return report


def _profile(
    model: Model, inputs: Mapping[str, Array], work: Sequence[int], limit: float, seconds: float
) -> list[dict[str, Any]]:
    steps = entry_of(model).plan.lowered.steps
    calls: list[Array] = []
    deadline = time.perf_counter() + seconds
    while len(calls) < 3 or time.perf_counter() < deadline:
        calls.append(np.zeros(len(steps)))
        entry_of(model).plan.run(inputs, seconds=calls[-1])
    return [
        {
            "kind": step.kind,
            "module": step.module,
            "ms": 1000 * taken,
            "share_of_limit": done / taken / limit if done and taken else None,
        }
        for step, taken, done in zip(steps, np.median(calls, axis=0).tolist(), work, strict=True)
    ]
