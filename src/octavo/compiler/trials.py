"""Measures what rounding costs a model's final output, item by item."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octavo.compiler.fidelity import ItemNoise
from octavo.data.samples.comparison import Comparison
from octavo.graph.ir import Array, Graph
from octavo.quantization.stages import Prepare, Sample, run_in_stages
from octavo.runtime import Engine
from octavo.runtime.cpu import choose_isa
from octavo.runtime.lowering.weight_store import WeightStore
from octavo.support.system import trim_heap

_WORST_SHARE = 0.25
_WIDEST_OUTPUT, _TOP_LOGITS = 4096, 64


def preparing(threads: int | None) -> Prepare:
    return lambda part: Engine(part, threads).plan().run


class Score(NamedTuple):
    """Signal-to-noise in dB: the mean of the worst quarter of the items, and the median of all."""

    worst: float
    typical: float


class Trials:
    """Scores rounded forms of one float graph."""

    def __init__(self, exact: Graph, task: str | None, samples: Sequence[Sample], threads: int | None) -> None:
        self._task, self._inputs, self._threads = task, [sample.inputs for sample in samples], threads
        self._store = WeightStore(choose_isa())
        self._exact = exact.extract(exact.outputs), samples
        self._expected: list[list[dict[str, tuple[Array | None, Array]]]] = []

    def score(self, graph: Graph, keeps_weights: bool = False) -> Score:
        """How close a graph's outputs are to the float one's.

        With `keeps_weights`, later trials share this one's packed weights, and no earlier one's.
        """
        if keeps_weights:
            self._store = WeightStore(self._store.isa)
        trim_heap()
        store = self._store if keeps_weights else self._store.fork()
        comparison = Comparison(Engine(graph, self._threads, store=store), self._task, self._inputs)
        if not self._expected:
            results = run_in_stages(*self._exact, preparing(self._threads))
            self._expected = [
                [
                    {name: _telling_part(values) for name, values in item.items()}
                    for item in comparison.items(inputs, found)
                ]
                for inputs, found in zip(comparison.inputs, results, strict=True)
            ]
        noise = ItemNoise()
        for inputs, expected in zip(comparison.inputs, self._expected, strict=True):
            for wanted, found in zip(expected, comparison.items(inputs, comparison.run(inputs)), strict=True):
                for name, (places, values) in wanted.items():
                    noise.add(name, values, _telling_part(found[name], places)[1])
        ranked = noise.by_item
        return Score(float(np.mean(ranked[: math.ceil(_WORST_SHARE * len(ranked))])), float(np.median(ranked)))


def _telling_part(values: Array, places: Array | None = None) -> tuple[Array | None, Array]:
    """An output whole. Of a vocabulary's logits, only the float model's highest, centred as a softmax sees them."""
    if values.ndim < 2 or values.shape[-1] <= _WIDEST_OUTPUT:
        return None, values
    places = np.argpartition(values, -_TOP_LOGITS)[..., -_TOP_LOGITS:].copy() if places is None else places
    top = np.take_along_axis(values, places, -1)
    return places, top - top.mean(axis=-1, keepdims=True)
