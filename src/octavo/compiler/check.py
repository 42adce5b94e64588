"""Runs a compiled model against its source, so that no recipe fails silently."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.analysis.metrics import SignalAndNoise
from octavo.analysis.timing import time_in_turns
from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Array
from octavo.graph.ops.attention import real_tokens
from octavo.model import Model

Reference = Callable[[Mapping[str, Array]], Mapping[str, Array]]

POOR_SQNR = 20.0  # dB; a cosine of 0.995
_LEAST_FLOAT_SQNR = 60.0


@dataclass(frozen=True)
class Check:
    """`sqnr` is the worst among the outputs that the task reads, over real tokens."""

    model: Model
    reference: Reference
    inputs: list[dict[str, Array]]
    checked_on: str
    sqnr: float

    @property
    def warning(self) -> str | None:
        found = f"signal-to-noise against the float model is only {self.sqnr:.1f} dB on {self.checked_on}"
        if self.model.recipe.changes_nothing:
            return (
                None
                if self.sqnr >= _LEAST_FLOAT_SQNR
                else f"{found}. The captured graph does not compute what the source does."
            )
        advice = 'Give calibration data like your real inputs, or use a recipe with more bits, such as "float".'
        return None if self.sqnr >= POOR_SQNR else f"{found}, so answers may change. {advice}"

    def speed_up(self) -> float:
        """Over the source in PyTorch, on as many threads and the same inputs."""
        import torch

        before = torch.get_num_threads()
        torch.set_num_threads(self.model.threads)
        try:
            timed = self.inputs[:: max(1, len(self.inputs) // 4)]
            runs: list[Callable[[Any], object]] = [self.reference, self.model.run]
            calls = {index: lambda run=run: list(map(run, timed)) for index, run in enumerate(runs)}
            seconds = time_in_turns(calls, rounds=2, turn_seconds=0.1, least_calls=1)
        finally:
            torch.set_num_threads(before)
        return seconds[0] / seconds[1]


def check_against_source(model: Model, reference: Reference, samples: Iterable[Any], checked_on: str) -> Check:
    graph = model.graph
    names = list(model._predictor.task.outputs() if model._predictor and model.task != "embedding" else graph.outputs)
    names = names[:1] if model.task == "embedding" else names
    masks = {name: real_tokens(graph, graph.outputs[name]) for name in names}
    find_masks = model._engine.plan({mask: mask for mask in masks.values() if mask}) if any(masks.values()) else None

    totals, inputs = {name: SignalAndNoise() for name in names}, []
    for sample in samples:
        inputs.append(dict(zip(model.inputs, model._plan.signature.bind(sample)[0], strict=True)))
        ours, real = model.run(inputs[-1]), find_masks.run(inputs[-1]) if find_masks else {}
        try:
            theirs = reference(inputs[-1])
        except Exception as error:
            raise OctavoError(f"the source model fails on {checked_on}: {first_line(error)}") from error
        for name, mask in masks.items():
            if theirs[name].size != ours[name].size:
                raise OctavoError(
                    f"the source's {name!r} has shape {theirs[name].shape}, but its graph's has {ours[name].shape}"
                )
            places: Any = ... if mask is None else real[mask]
            totals[name].add(np.reshape(theirs[name], ours[name].shape)[places], ours[name][places])
    return Check(model, reference, inputs, checked_on, min(total.decibels for total in totals.values()))
