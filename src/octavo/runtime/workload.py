"""Estimates how much a call has to do, before it runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from octavo.graph import sizes
from octavo.graph.sizes import Shape
from octavo.runtime.lowering import Lowered
from octavo.runtime.lowering.assembler import PACKED_TOKENS

# The unit is the time of an int8 multiply-add, of which a core does about 100 G a second. These are as rough.
_WEIGHT_BYTE = 8
_VALUE = 8
_MOST_WORK = 2**62
_REMEMBERED_SIZES = 1024


class Workload:
    """A plan's multiply-adds, the weights that it reads and the values that it computes. Padding counts too."""

    def __init__(self, lowered: Lowered) -> None:
        graph, mask = lowered.graph, lowered.packing.mask
        self.steps = len(lowered.steps)
        self._names = list(graph.limits)
        self._mask_shape = graph.types[mask].shape if mask else (0,)
        self._known: dict[tuple[int, ...], int] = {}
        self._costs: Counter[Shape] = Counter((step.multiply_adds,) for step in lowered.steps)  # for each element
        for node in graph.nodes:
            self._costs[graph.types[node.name].shape] += _VALUE
            if node.op in ("linear", "conv", "recurrent"):
                self._costs[graph.types[node.weight].shape] += _WEIGHT_BYTE * (1 if node.weight in graph.codes else 4)

    def at(self, symbols: Sequence[int]) -> int:
        """The work of a call with these sizes."""
        key = tuple(symbols)
        work = self._known.get(key)
        if work is None:
            if len(self._known) >= _REMEMBERED_SIZES:
                self._known = {}
            values = dict(zip(self._names, symbols, strict=True))
            values[str(PACKED_TOKENS)] = _count(self._mask_shape, values)
            work = sum(cost * _count(shape, values) for shape, cost in self._costs.items())
            work = self._known[key] = min(max(work, 0), _MOST_WORK)
        return work


def _count(shape: Shape, values: dict[str, int]) -> int:
    return math.prod([sizes.evaluate(size, values) for size in shape])
