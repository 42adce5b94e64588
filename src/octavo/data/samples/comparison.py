"""Measures a graph's outputs against another way of computing them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.graph.ops.attention import real_tokens
from octavo.runtime import Engine
from octavo.support.noise import without_padding, worst_decibels
from octavo.tasks.registry import task_class

Run = Callable[[Mapping[str, Array]], Mapping[str, Array]]


def outputs_read(names: Iterable[str], task: str | None) -> list[str]:
    """The outputs that the task reads, or with no task, all of them."""
    return list(names)[: len(task_class(task).output_ranks) or 1] if task else list(names)


class Comparison:
    """Measures signal-to-noise in dB on samples: the worst among the outputs that the task reads, on real tokens."""

    def __init__(self, engine: Engine, task: str | None, samples: Iterable[Any]) -> None:
        graph, self._plan = engine.graph, engine.plan()
        self._masks = {name: real_tokens(graph, graph.outputs[name]) for name in outputs_read(graph.outputs, task)}
        masks = {mask: mask for mask in self._masks.values() if mask}
        self._find_masks = engine.plan(masks) if masks else None
        names = self._plan.lowered.graph.inputs
        self.inputs = [dict(zip(names, self._plan.signature.bind(sample)[0], strict=True)) for sample in samples]

    def decibels_as_copy_of(self, original: Run) -> float:
        return worst_decibels((name, theirs, ours) for name, ours, theirs in self._pairs(map(original, self.inputs)))

    def decibels_of(self, results: Iterable[Mapping[str, Array]]) -> float:
        """The signal-to-noise of results against this graph's. There is one result for each of `inputs`."""
        return worst_decibels(self._pairs(results))

    def _pairs(self, results: Iterable[Mapping[str, Array]]) -> Iterator[tuple[str, Array, Array]]:
        for inputs, theirs in zip(self.inputs, results, strict=True):
            ours, real = self._plan.run(inputs), self._find_masks.run(inputs) if self._find_masks else {}
            for name, mask in self._masks.items():
                if theirs[name].size != ours[name].size:
                    raise OctavoError(
                        f"the output {name!r} has shape {theirs[name].shape}, but {ours[name].shape} in Octavo's graph"
                    )
                tokens, reshaped = real.get(mask or ""), np.reshape(theirs[name], ours[name].shape)
                yield name, without_padding(ours[name], tokens), without_padding(reshaped, tokens)
