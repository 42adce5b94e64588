"""Runs an encoder-decoder's encoder on the sources of the searches that start together."""

from __future__ import annotations

import numpy as np

from octavo.errors import unknown
from octavo.graph import sizes
from octavo.graph.ir import Array
from octavo.graph.stepping import Step
from octavo.runtime import Engine
from octavo.runtime.signature import value_bounds


class Encoder:
    def __init__(self, engine: Engine, output: str, decoder: Step) -> None:
        if output not in engine.graph.outputs:
            raise unknown("output of the encoder", output, engine.graph.outputs)
        self._plan = engine.plan({"states": engine.graph.outputs[output]})
        graph, lowered = self._plan.lowered.graph, self._plan.lowered
        self._ids = next(iter(graph.inputs))
        self._mask = next((name for name, spec in graph.inputs.items() if spec.is_mask), None)
        self._may_pad = self._mask and lowered.batch and not lowered.packing.depends_on_length
        self.id_bounds = value_bounds(graph).get(self._ids)
        own = graph.limits.get(sizes.symbol_name(graph.types[self._ids].shape[-1]) or "")
        self.longest = min(filter(None, (own.most if own else None, decoder.longest_source)), default=None)

    def __call__(self, sources: list[list[int]]) -> list[Array]:
        if not (self._may_pad and self._mask):
            return [self._plan.run({self._ids: [ids]})["states"][0] for ids in sources]
        lengths = np.array(list(map(len, sources)))
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(sources)
        states = self._plan.run({self._ids: ids, self._mask: mask})["states"]
        return [row[:length] for row, length in zip(states, lengths, strict=True)]
