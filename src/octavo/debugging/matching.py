"""Pairs the layers of two models: by origin, then by their weights, and then by walking both graphs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from octavo.debugging.subjects.subject import Layer, Run, Subject
from octavo.graph.ir import Array

_FINGERPRINT = 4096
_ALIKE, _SAME = 0.5, 0.9  # cosines of weights
_DEEPEST_WRAPPER = 3


@dataclass
class Pair:
    reference: Run
    model: Run
    by: str


class _Side:
    def __init__(self, subject: Subject) -> None:
        self.layers = {layer.name: layer for layer in subject.layers}
        self.pair_of: dict[str, int] = {}
        self.readers: dict[str, list[Layer]] = defaultdict(list)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.fingerprints: dict[str, Array] = {}
        self.gains: dict[str, Array] = {}
        for layer in subject.layers:
            for name in layer.after:
                self.readers[name].append(layer)
            if (weight := subject.weight((layer,))) is not None:
                self.shapes[layer.name], self.fingerprints[layer.name] = weight.shape, _fingerprint(weight)
                if weight.ndim == 1:
                    self.gains[layer.name] = weight

    def free(self) -> list[Layer]:
        return [layer for name, layer in self.layers.items() if name not in self.pair_of]

    def anchors(self, layer: Layer) -> frozenset[int]:
        """The nearest pairs that it is computed from."""
        found, seen, waiting = set(), set(), list(layer.after)
        while waiting:
            if (name := waiting.pop()) in self.pair_of:
                found.add(self.pair_of[name])
            elif name not in seen and name in self.layers:
                seen.add(name)
                waiting += self.layers[name].after
        return frozenset(found)

    def follower(self, run: Run) -> Layer | None:
        readers = self.readers[run[-1].name]
        return readers[0] if len(readers) == 1 else None


def _fingerprint(weight: Array) -> Array:
    """A unit vector of some of a weight's signs, so that neither scales nor a few outliers hide a likeness."""
    places = np.random.default_rng(0).integers(0, max(weight.size, 1), _FINGERPRINT)
    signs = np.sign(np.nan_to_num(weight.flat[places])) if weight.size else np.zeros(_FINGERPRINT)
    return signs / max(float(np.linalg.norm(signs)), 1)


class Matcher:
    def __init__(self, reference: Subject, model: Subject) -> None:
        self.ours, self.theirs = _Side(reference), _Side(model)
        self.pairs: list[Pair] = []

    def match(self) -> list[Pair]:
        """The pairs of layers, in the reference's order."""
        same_origin = self._same_origins()
        for one, other in same_origin:
            if _is_weighted(self.ours, one) and not self._is_contradicted(one, other):
                self._join(one, other, "origin")
        self._by_weights()
        by_origin = {one.name: other for one, other in same_origin}
        for one in self.ours.layers.values():
            if one.name not in self.ours.pair_of:
                self._by_walking(one, by_origin.get(one.name))
        order = {name: place for place, name in enumerate(self.ours.layers)}
        return sorted(self.pairs, key=lambda pair: order[pair.reference[-1].name])

    def _fits(self, one: Layer, other: Layer) -> bool:
        shapes = self.ours.shapes.get(one.name), self.theirs.shapes.get(other.name)
        is_free = one.name not in self.ours.pair_of and other.name not in self.theirs.pair_of
        return is_free and one.family == other.family and (None in shapes or shapes[0] == shapes[1])

    def _likeness(self, one: Layer, other: Layer) -> float:
        ours, theirs = self.ours.fingerprints.get(one.name), self.theirs.fingerprints.get(other.name)
        return 0.0 if ours is None or theirs is None or not self._fits(one, other) else float(ours @ theirs)

    def _is_contradicted(self, one: Layer, other: Layer) -> bool:
        """Whether the weights belie a shared path, as when a stub is put first in a Sequential."""
        return self._likeness(one, other) < _ALIKE and any(
            self._likeness(one, rival) > _SAME for rival in self.theirs.free()
        )

    def _same_origins(self) -> list[tuple[Layer, Layer]]:
        """The pairs with one module path, allowing for a wrapper that puts its names before all of one side's."""
        depths = [(0, 0), *((a, b) for depth in range(1, _DEEPEST_WRAPPER + 1) for a, b in ((0, depth), (depth, 0)))]
        tries = []
        for our_depth, other_depth in depths:
            ours = _by_origin(self.ours.layers.values(), our_depth)
            theirs = _by_origin(self.theirs.layers.values(), other_depth)
            alike = [(ours[key], theirs[key]) for key in ours if len(ours[key]) == len(theirs.get(key, ()))]
            tries.append([pair for groups in alike for pair in zip(*groups, strict=True) if self._fits(*pair)])
        return max(tries, key=len)

    def _by_weights(self) -> None:
        ours, theirs = ([one for one in side.free() if _is_weighted(side, one)] for side in (self.ours, self.theirs))
        scored = [(self._likeness(one, other), one, other) for one in ours for other in theirs]
        for likeness, one, other in sorted(scored, key=lambda entry: -entry[0]):
            if likeness > _ALIKE and self._fits(one, other):
                self._join(one, other, "weights")

    def _by_walking(self, one: Layer, of_same_origin: Layer | None) -> None:
        """Pairs a layer with one of its family that is computed from the partners of what it is computed from."""
        anchors = self.ours.anchors(one)
        rivals = {other: self.theirs.anchors(other) for other in self.theirs.free() if self._fits(one, other)}
        exact = [other for other, upstream in rivals.items() if upstream == anchors]
        if of_same_origin in rivals and (of_same_origin in exact or not exact):
            self._join(one, of_same_origin, "origin")
        elif near := exact or [other for other, upstream in rivals.items() if upstream & anchors]:
            self._join(one, min(near, key=functools.partial(self._distance, one)), "graph")

    def _distance(self, one: Layer, other: Layer) -> float:
        """The distance between two norms' gains, which tells a norm from a twin with smoothing folded in."""
        gains = self.ours.gains.get(one.name), self.theirs.gains.get(other.name)
        return 0.0 if gains[0] is None or gains[1] is None else float(np.linalg.norm(gains[0] - gains[1]))

    def _join(self, one: Layer, other: Layer, by: str) -> None:
        if not self._fits(one, other):
            return
        ours = _up_to_same_point(self.ours, one, self.theirs, other)
        theirs = _up_to_same_point(self.theirs, other, self.ours, one)
        self.ours.pair_of |= {layer.name: len(self.pairs) for layer in ours}
        self.theirs.pair_of |= {layer.name: len(self.pairs) for layer in theirs}
        self.pairs.append(Pair(ours, theirs, by))


def _is_weighted(side: _Side, layer: Layer) -> bool:
    """Whether it has a weight matrix. Norms' gains are too alike to match by, and may have been folded away."""
    return len(side.shapes.get(layer.name, ())) > 1


def _by_origin(layers: Iterable[Layer], dropped: int) -> dict[tuple[str, str], list[Layer]]:
    groups = defaultdict(list)
    for layer in layers:
        groups[".".join(layer.module.split(".")[dropped:]), layer.family].append(layer)
    return groups


def _up_to_same_point(side: _Side, layer: Layer, other_side: _Side, other: Layer) -> Run:
    """The layer, and those after it that the other side has fused or folded into its own."""
    run: Run = (layer,)
    next_there = other_side.follower((other,))
    hidden = [family for family in other.may_hide if next_there is None or next_there.family != family]
    wanted: Sequence[str] = [family for family in (*hidden, *other.fused) if family not in layer.fused]
    while (follower := side.follower(run)) and follower.family in wanted and follower.name not in side.pair_of:
        run, wanted = (*run, follower), [family for family in wanted if family != follower.family]
    return run
