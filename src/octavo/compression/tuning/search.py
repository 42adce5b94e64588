"""Finds a cheap mix of choices that passes a test, taking each unit's error to add to the others'."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key")
_MOST_TAKEN_BACK = 4  # tries, each of which runs the model


class Offer(NamedTuple):
    choice: str
    price: float
    noise: float


Mix = dict[Key, Offer]


def _worth_having(offers: Sequence[Offer]) -> list[Offer]:
    """The Pareto front of the offers, by rising price and falling noise."""
    kept: list[Offer] = []
    for offer in sorted(offers, key=lambda offer: (offer.price, offer.noise)):
        if not kept or offer.noise < kept[-1].noise:
            kept.append(offer)
    return kept


def _gain(before: Offer, after: Offer) -> float:
    return (before.noise - after.noise) / (after.price - before.price) if after.price > before.price else math.inf


class Search(Generic[Key]):
    """A greedy search. `ladder` runs from the cheapest mix to `safest`, by the best value for the price."""

    def __init__(self, offers: Mapping[Key, Sequence[Offer]], safest: Mix[Key]) -> None:
        self._offers = {key: _worth_having(rivals) for key, rivals in offers.items()}
        mix = {key: front[0] for key, front in self._offers.items()}
        self.ladder = [mix]
        while steps := [
            (key, offer) for key, front in self._offers.items() for offer in front if offer.noise < mix[key].noise
        ]:
            key, offer = max(steps, key=lambda step: _gain(mix[step[0]], step[1]))
            self.ladder.append(mix := {**mix, key: offer})
        if mix != safest:
            self.ladder.append(safest)

    def cheapest(self, passes: Callable[[Mix[Key]], bool]) -> Mix[Key]:
        """The cheapest mix found to pass, by bisecting the ladder. If none does, its last rung."""
        low, high = -1, len(self.ladder) - 1
        while high - low > 1:
            middle = 0 if low < 0 else (low + high) // 2
            low, high = (low, middle) if passes(self.ladder[middle]) else (middle, high)
        return self._taken_back(self.ladder[high], self.ladder[low], passes) if high else self.ladder[0]

    def _taken_back(self, mix: Mix[Key], failed: Mix[Key], passes: Callable[[Mix[Key]], bool]) -> Mix[Key]:
        """Undoes some small steps of the ladder, for which a large last step may have left room."""
        limit, room = _noise(failed), 0.5
        for _ in range(_MOST_TAKEN_BACK):
            trial, allowed = dict(mix), _noise(mix) + room * (limit - _noise(mix))
            while steps := [
                (key, offer)
                for key, front in self._offers.items()
                for offer in front
                if offer.price < trial[key].price and _noise(trial) - trial[key].noise + offer.noise <= allowed
            ]:
                key, offer = min(steps, key=lambda step: _gain(step[1], trial[step[0]]))
                trial[key] = offer
            if trial == mix:
                room = (1 + room) / 2
            elif passes(trial):
                mix = trial
            else:
                limit, room = _noise(trial), 0.5
        return mix


def _noise(mix: Mapping[Key, Offer]) -> float:
    return sum(offer.noise for offer in mix.values())
