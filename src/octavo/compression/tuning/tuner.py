"""Prices each choice, searches for a mix on part of the data, and confirms it on the rest."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from octavo.compiler.pipeline import Source, quantize_and_check
from octavo.compression.judges import Case, Judge, search_and_confirmations, timed_inputs
from octavo.compression.tuning.outcome import Tuned, speed_over
from octavo.compression.tuning.search import Offer, Search
from octavo.compression.tuning.units import (
    AS_BASE,
    BASE,
    FLOAT,
    NARROWER,
    PLAIN,
    SMOOTHED,
    Unit,
    find_units,
    recipe_for,
)
from octavo.compression.tuning.variants import Option, Variants
from octavo.errors import BudgetError
from octavo.model import Model
from octavo.quantization.recipe import Recipe

MARGIN = 0.6  # dB that the search keeps in hand, so that held-out data is likely to agree
_WORTH_NARROWING = 0.9  # narrower weights are tried for speed if they take less than this share of the base's time

Choices = Mapping[Unit, str]


class Tuner:
    """Searches on half of the data. Each quarter that is left confirms the result, or else joins the search."""

    def __init__(
        self,
        source: Source,
        plain: Model,
        judge: Judge,
        cases: list[Case],
        calibration: Any,
        on_stage: Callable[[str], None],
    ) -> None:
        self._source, self._plain, self._judge, self._cases = source, plain, judge, cases
        self._calibration, self._on_stage = calibration, on_stage
        self._cuts = search_and_confirmations(cases)
        self._units = find_units(source.in_float, calibration is not None)
        self._variants = Variants(source, self._units, calibration, plain.threads)
        self._figures: dict[object, float] = {}
        self._priced = list(timed_inputs(cases[: self._cuts[0]]))

    def check_float(self) -> None:
        self._on_stage("Running the float model")
        unrounded = self._variants.model_of(self._source.in_float)
        figure = self._judge.figure(unrounded, self._cases[: self._cuts[0]])
        if self._judge.slack(figure) < 0:
            raise self._cannot(figure)

    def _cannot(self, figure: float) -> BudgetError:
        return BudgetError(
            f"the budget cannot be met: even with every layer in float, the model has {self._judge.spell(figure)}"
        )

    def _figure(self, choices: Choices, rows: int) -> float:
        key = tuple(choices.values()), rows
        if key not in self._figures:
            self._on_stage(f"Trying mix {len(self._figures) + 1}")
            model = self._variants.model_of(self._variants.mixed(choices))
            self._figures[key] = self._judge.figure(model, self._cases[:rows])
        return self._figures[key]

    def _passes(self, rows: int, margin: float, mix: Mapping[Unit, Offer]) -> bool:
        return self._judge.slack(self._figure(_choices(mix), rows)) >= margin

    def search(self, outputs: Sequence[str], prefer: str) -> Search[Unit]:
        variants, as_base = self._variants, dict.fromkeys(self._units, AS_BASE)
        self._on_stage(f"Quantizing to {BASE}")
        variants.graphs[AS_BASE] = variants.quantize(AS_BASE)
        has_room = self._judge.slack(self._figure(as_base, self._cuts[0])) >= 0
        choices = [] if has_room else [PLAIN, SMOOTHED] if variants.has_data else [PLAIN]
        choices += [choice for choice in NARROWER if prefer == "size" or (has_room and self._is_faster(choice))]
        for choice in choices:
            self._on_stage(f"Quantizing to {choice}")
            variants.graphs[choice] = variants.quantize(choice)
        done = iter(range(1, len(self._priced) + 1))
        self._on_stage("Pricing each layer")
        options = variants.options(
            self._priced, outputs, lambda: self._on_stage(f"Pricing each layer: {next(done)} of {len(self._priced)}")
        )
        offers = {
            unit: [Offer(one.choice, _price(one, options[unit], prefer), one.noise) for one in options[unit]]
            for unit in self._units
        }
        return Search(offers, {unit: rivals[0] for unit, rivals in offers.items()})

    def _is_faster(self, choice: str) -> bool:
        """Whether narrower weights run enough faster than the base's to be worth pricing."""
        if not any(unit.allows(choice) for unit in self._units):
            return False
        self._on_stage(f"Timing {choice}")
        graphs = self._variants.quantize(choice, carefully=False), self._variants.graphs[AS_BASE]
        narrow, wide = (sum(self._variants.seconds(graph, self._priced).values()) for graph in graphs)
        return narrow < _WORTH_NARROWING * wide

    def confirmed(self, search: Search[Unit], margin: float) -> Tuned:
        judge = self._judge
        # A compiled recipe can fall short of its mix, so all the rows get more tries. The last takes the safest mix.
        ends = [*self._cuts, *[self._cuts[-1]] * 3]
        for left, (rows, end) in zip(reversed(range(len(ends) - 1)), itertools.pairwise(ends), strict=True):
            margin = margin if left else math.inf
            mix = search.cheapest(functools.partial(self._passes, rows, margin))
            choices, held_out = _choices(mix), self._cases[rows:end]
            self._on_stage("Compiling the recipe")
            recipe = self._recipe_for(choices)
            samples = self._source.samples(self._calibration)
            model = quantize_and_check(self._source, recipe, samples, self._plain.threads).model
            self._on_stage("Confirming on held-out data")
            searched = judge.figure(model, self._cases[:rows])
            figure = judge.figure(model, held_out) if held_out else None
            if judge.slack(searched) >= 0 and (figure is None or judge.slack(figure) >= 0):
                break
            margin = max(2 * margin, margin - judge.slack(searched))
        else:
            raise self._cannot(searched)
        gain = speed_over(self._plain, model, self._priced)
        return Tuned(model, _counted(choices), searched, rows, figure, len(held_out), judge.spell, gain)

    def overspending(self, search: Search[Unit], times: float) -> tuple[Recipe, dict[str, int]]:
        """The cheapest mix whose error is within so many times the budget's, and how many layers have each choice."""
        mix = search.cheapest(lambda mix: self._judge.spent(self._figure(_choices(mix), self._cuts[0])) <= times)
        return self._recipe_for(_choices(mix)), _counted(_choices(mix))

    def _recipe_for(self, choices: Choices) -> Recipe:
        """A layer that the base leaves in float by itself needs no rule."""
        base = self._variants.graphs[AS_BASE].producers
        is_float = {unit: not any(base[name].casts for name in unit.nodes) for unit in choices}
        said = {unit: AS_BASE if choice == FLOAT and is_float[unit] else choice for unit, choice in choices.items()}
        return recipe_for(said, self._variants.has_data)


def _price(option: Option, rivals: Sequence[Option], prefer: str) -> float:
    """An option's bytes or seconds. Timings are noisy, so a quantized form is never taken to be slower than float."""
    if prefer == "size":
        return float(option.bytes)
    return min(option.seconds, rivals[0].seconds) + 1e-13 * option.bytes


def _choices(mix: Mapping[Unit, Offer]) -> Choices:
    return {unit: offer.choice for unit, offer in mix.items()}


def _counted(choices: Choices) -> dict[str, int]:
    return dict(Counter(choice for unit, choice in choices.items() for _ in unit.nodes))
