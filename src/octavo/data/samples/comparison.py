"""Measures a graph's outputs against another way of computing them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.graph.ops.attention import real_tokens
from octavo.runtime import Engine
from octavo.support.noise import without_padding, worst_decibels
from octavo.tasks.registry import task_class

Values = Mapping[str, Array]
Run = Callable[[Values], Values]


class SideBySide(NamedTuple):
    """Both sides' outputs for one call. `items` has each item's, without padding, as pairs of theirs and ours."""

    inputs: Values
    theirs: Values
    ours: Values
    items: list[dict[str, tuple[Array, Array]]]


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

    def run(self, inputs: Values) -> Values:
        return self._plan.run(inputs)

    def items(self, inputs: Values, outputs: Values) -> list[dict[str, Array]]:
        """The outputs that the task reads, without padding, for each row of a batch, or else for all as one item."""
        return self._items(inputs, outputs, self._real_tokens(inputs))

    def _real_tokens(self, inputs: Values) -> Values:
        return self._find_masks.run(inputs) if self._find_masks else {}

    def _items(self, inputs: Values, outputs: Values, real: Values) -> list[dict[str, Array]]:
        batch, kinds = self._plan.lowered.batch, self._plan.lowered.graph.types
        rows = next((len(x) for name, x in inputs.items() if batch and kinds[name].shape[:1] == (batch,)), 0)
        is_batch = rows and all(outputs[name].shape[:1] == (rows,) for name in self._masks)
        return [
            {
                name: without_padding(outputs[name][row], real[mask][row] if mask else None)
                for name, mask in self._masks.items()
            }
            for row in (range(rows) if is_batch else [...])
        ]

    def beside(self, results: Iterable[Values]) -> Iterator[SideBySide]:
        """This graph's outputs with another's, of which there is one result for each of `inputs`."""
        for inputs, given in zip(self.inputs, results, strict=True):
            ours, theirs = self.run(inputs), dict(given)
            for name in ours.keys() & given.keys():
                if given[name].size == ours[name].size:
                    theirs[name] = np.reshape(given[name], ours[name].shape)
                elif name in self._masks:
                    raise OctavoError(
                        f"the output {name!r} has shape {given[name].shape}, but {ours[name].shape} in Octavo's graph"
                    )
            real = self._real_tokens(inputs)
            items = zip(self._items(inputs, theirs, real), self._items(inputs, ours, real), strict=True)
            yield SideBySide(inputs, theirs, ours, [{name: (a[name], b[name]) for name in a} for a, b in items])

    def decibels_as_copy_of(self, original: Run) -> float:
        return worst_decibels(self._pairs(map(original, self.inputs)))

    def decibels_of(self, results: Iterable[Values]) -> float:
        """The signal-to-noise of results against this graph's."""
        return worst_decibels((name, ours, theirs) for name, theirs, ours in self._pairs(results))

    def _pairs(self, results: Iterable[Values]) -> Iterator[tuple[str, Array, Array]]:
        return ((name, *pair) for run in self.beside(results) for item in run.items for name, pair in item.items())
