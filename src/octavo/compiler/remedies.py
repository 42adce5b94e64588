"""Revises a base recipe's choices by what they cost the model's final output, on its worst inputs.

A layer's own error says little about that: the layers after it may average it out, or turn it into another answer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from octavo.compiler.trials import Score, Trials
from octavo.graph import sizes
from octavo.graph.ir import Graph, Node, Trait
from octavo.quantization.bases import Integers
from octavo.quantization.linears import sharing_groups
from octavo.quantization.quantize import Quantized
from octavo.quantization.sparing import spared

MOST_TRIED_WEIGHTS = 500_000_000  # past this, trials would take far longer than the rest of compiling

_CARE_BELOW = 33  # dB
_CARE_MAY_LOSE = 0.5  # dB, which is within the chance of a trial
_WINDOWS, _MOST_CULPRITS = 6, 3
_LEAST_GAIN = 1.0  # dB
_HALF_HOLDS = 0.6  # of the noise that sparing a window takes away, if that half is where the culprit is
# The share that sparing may add to the time, or with int4 the size: in all, and for each dB while the model is poor.
_ALLOWANCE, _ALLOWANCE_PER_DECIBEL = 0.025, 0.1
_MOST_SPARED_WEIGHTS = 1 << 25  # in one layer. A vocabulary's head in float would outweigh the rest of the model
_USUAL_LENGTH = 128
_FLOAT_OVER_INT8, _INT8_OVER_INT4 = 3.0, 1.8

Unit = tuple[Node, ...]  # an attention, or the layers that share an input or a weight


class Culprit(NamedTuple):
    """Layers that would gain the worst items these dB if they had more bits, and the share that this would cost."""

    nodes: tuple[Node, ...]
    score: Score  # with them spared
    gain: float
    cost: float


@dataclass(frozen=True)
class Remedied:
    quantized: Quantized
    spared: tuple[Culprit, ...] = ()
    too_costly: Culprit | None = None
    took_care: bool = False
    is_too_large: bool = False  # for trials


def remedy(
    exact: Graph, quantize: Callable[[bool], Quantized], integers: Integers, trials: Trials, has_statistics: bool
) -> Remedied:
    """Quantizes, again carefully if that is called for, and then gives more bits where they are worth their cost."""
    found = Remedied(quantize(False))
    if not found.quantized.tentative:
        return found
    score = trials.score(found.quantized.graph, keeps_weights=True)
    if has_statistics and integers.rounding != "gptq" and score.worst < _CARE_BELOW:
        careful = Remedied(quantize(True), took_care=True)
        if (
            better := trials.score(careful.quantized.graph, keeps_weights=True)
        ).typical > score.typical - _CARE_MAY_LOSE:
            found, score = careful, better
        del careful
    allowance = _ALLOWANCE
    while score.worst < integers.fair_decibels and len(found.spared) < _MOST_CULPRITS:
        is_poor = score.worst < integers.least_decibels
        culprit = _Search(exact, found.quantized, trials, score, is_poor).culprit()
        if culprit is None:
            break
        if culprit.cost > allowance + is_poor * _ALLOWANCE_PER_DECIBEL * (culprit.gain - _LEAST_GAIN):
            return replace(found, too_costly=culprit)
        quantized = spared(exact, found.quantized, [node.name for node in culprit.nodes])
        found = replace(found, quantized=quantized, spared=(*found.spared, culprit))
        score, allowance = culprit.score, max(0, allowance - culprit.cost)
    return found


class _Search:
    """Finds the run of layers whose rounding harms most: it tries each of a few windows, and halves the best.

    In a model that is not poor, a few items jump about with any change, so a gain must show in the median too.
    """

    def __init__(self, exact: Graph, quantized: Quantized, trials: Trials, score: Score, is_poor: bool) -> None:
        self._exact, self._quantized, self._trials = exact, quantized, trials
        self._score, self._is_poor = score, is_poor
        self._sizes = {
            name: span.nearest(1 if name == "batch" else _USUAL_LENGTH) for name, span in exact.limits.items()
        }
        self._total = sum(map(self._work, exact.nodes)) or 1

    def culprit(self) -> Culprit | None:
        window, best = self._best_of(self._windows())
        if best is None or best.gain < _LEAST_GAIN:
            return None
        while len(window) > 1:
            half, inner = self._best_of([window[: len(window) // 2], window[len(window) // 2 :]])
            if inner is None or inner.gain < _LEAST_GAIN or _removed(inner.gain) < _HALF_HOLDS * _removed(best.gain):
                break
            window, best = half, inner
        return best

    def _windows(self) -> list[list[Unit]]:
        nodes = [node for node in self._exact.nodes if node.name in self._quantized.tentative]
        gemms = (node for node in nodes if node.has(Trait.GEMM))
        layers = [layer for layer in gemms if self._exact.constants[layer.weight].size <= _MOST_SPARED_WEIGHTS]
        windows: list[list[Unit]] = [[]]
        for unit in map(tuple, sharing_groups(layers, lambda layer: None)):
            if sum(self._work(node) for other in (*windows[-1], unit) for node in other) * _WINDOWS > self._total:
                windows.append([])
            windows[-1].append(unit)
        windows.append([(node,) for node in nodes if node.op == "attention"])
        return [window for window in windows if window]

    def _best_of(self, windows: Sequence[list[Unit]]) -> tuple[list[Unit], Culprit | None]:
        tried = [(window, self._tried(tuple(node for unit in window for node in unit))) for window in windows]
        return max(tried, key=lambda pair: pair[1].gain) if tried else ([], None)

    def _tried(self, nodes: tuple[Node, ...]) -> Culprit:
        score = self._trials.score(spared(self._exact, self._quantized, [node.name for node in nodes]).graph)
        worst, typical = np.subtract(score, self._score).tolist()
        gain = worst if self._is_poor else min(worst, 1.5 * typical)
        return Culprit(nodes, score, gain, sum(map(self._added_work, nodes)) / self._total)

    def _work(self, node: Node) -> int:
        """Multiply-adds, for one item of a usual length."""
        types = self._exact.types
        if node.op == "attention":
            depth = 2 * types[node.operand("key")].shape[1]
        else:
            depth = types[node.weight].shape[1] if node.has(Trait.GEMM) else 0
        return sizes.evaluate(sizes.product((*types[node.name].shape, depth)), self._sizes)

    def _added_work(self, node: Node) -> float:
        cast = self._quantized.graph.producers[node.name].casts.get("weight")
        return self._work(node) * ((_INT8_OVER_INT4 if cast and cast.format.grid.bits < 8 else _FLOAT_OVER_INT8) - 1)


def _removed(gain: float) -> float:
    """The share of the noise that a gain in dB takes away."""
    return 1 - 10 ** (-gain / 10)
