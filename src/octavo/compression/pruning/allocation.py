"""Shares the cuts out: a ladder of ever cheaper models, on which each step saves the most for what it costs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from octavo.compression.pruning.costs import Curve
from octavo.graph.ir import Array

Knob = TypeVar("Knob", bound=Hashable)  # something that can be cut: a group of units, or a layer's blocks


@dataclass(frozen=True)
class Part(Generic[Knob]):
    """A share of a model's price, in weights or seconds. Each knob scales it, by a factor for each of its cuts."""

    price: float
    factors: Mapping[Knob, Array]


class Rung(NamedTuple):
    """A model on the ladder: each knob's place on its curve, and the whole price and cost."""

    levels: tuple[int, ...]
    price: float
    cost: float


def ladder(curves: Mapping[Knob, Curve], parts: Sequence[Part[Knob]], least_price: float = 0.0) -> Iterator[Rung]:
    """Rungs from the whole model down, until nothing can be saved or the price is just under `least_price`.

    A step may skip levels, since a sparse kernel saves nothing until it is sparse enough.
    """
    levels = dict.fromkeys(curves, 0)
    scaled = {knob: [part for part in parts if knob in part.factors] for knob in curves}

    def price_of(part: Part[Knob], without: Knob | None = None) -> float:
        return part.price * math.prod(by[levels[knob]] for knob, by in part.factors.items() if knob != without)

    def best_step(knob: Knob) -> tuple[float, int]:
        level, costs = levels[knob], curves[knob].costs
        prices = sum((price_of(part, knob) * part.factors[knob] for part in scaled[knob]), np.zeros(len(costs)))
        saved = np.minimum(prices[level] - prices[level:], price - least_price)
        with np.errstate(all="ignore"):
            rates = np.where(saved > 0, (costs[level:] - costs[level]) / saved, np.inf)
        return float(rates.min()), level + int(rates.argmin())

    while True:
        price, cost = sum(map(price_of, parts)), sum(curves[knob].costs[level] for knob, level in levels.items())
        yield Rung(tuple(levels.values()), float(price), float(cost))
        steps = {knob: best_step(knob) for knob in curves}
        knob = min(steps, key=steps.__getitem__)
        if math.isinf(steps[knob][0]):
            return
        levels[knob] = steps[knob][1]
