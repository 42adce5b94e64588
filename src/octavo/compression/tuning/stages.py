"""The stages of `tune`: price each choice, search on part of the data, and confirm on the rest."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from octavo.compiler.pipeline import Source, naming_failures, quantize_and_check
from octavo.compression.judges import (
    UNCONFIRMED,
    Case,
    Judge,
    check_budget,
    draw_cases,
    judge_for,
    judged_outputs,
    rows_to_draw,
    search_and_confirmations,
    timed_inputs,
)
from octavo.compression.pruning.index_check import check_index
from octavo.compression.pruning.outcome import Found, Winner
from octavo.compression.pruning.progress import OnStatus, Progress
from octavo.compression.pruning.request import Request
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
from octavo.debugging.subjects.subject import Arrays
from octavo.errors import BudgetError, OctavoError, unknown
from octavo.interop.imported import SourceOptions
from octavo.interop.sources import import_source
from octavo.model import Model
from octavo.quantization.recipe import Recipe
from octavo.support.extras import importing_extra
from octavo.support.timing import speed_up

PREFERENCES = ("speed", "size")
_MARGIN = 0.6  # dB that the search keeps in hand, so that held-out data is likely to agree
_WORTH_NARROWING = 0.9  # narrower weights are tried for speed if they take less than this share of the base's time

Choices = Mapping[Unit, str]


@dataclass(frozen=True)
class Tuned:
    """What tuning found. `held_out` is the figure on the rows that confirmed it; with none, `warning` says so."""

    model: Model
    choices: dict[str, int]
    searched: float
    searched_rows: int
    held_out: float | None
    held_out_rows: int
    spell: Callable[[float], str]
    speed_up: float
    pruning: Found | None = None

    @property
    def warning(self) -> str | None:
        of_pruning = [one for one in self.pruning.warnings if one != UNCONFIRMED] if self.pruning else []
        return next(iter(of_pruning), None) if self.held_out_rows else UNCONFIRMED


def tune_source(
    source: Any,
    example: Any = None,
    *,
    data: Any,
    max_drop: float | None = None,
    min_sqnr: float | None = None,
    prefer: str = "speed",
    rows: int | None = None,
    calibration: Any = None,
    threads: int | None = None,
    prune: bool = False,
    minutes: float | None = None,
    on_status: OnStatus = lambda status: None,
    checkpoint: Path | None = None,
    **source_options: Any,
) -> Tuned:
    """With `prune`, the search removes weights first. `on_status` and `checkpoint` serve that longer work."""
    check_budget(max_drop, min_sqnr)
    if prefer not in PREFERENCES:
        raise unknown("preference", prefer, PREFERENCES)
    known = [field.name for field in fields(SourceOptions) if field.name != "with_decoder"]
    if strange := source_options.keys() - known:
        raise unknown("option for tune", min(strange), ["calibration", "threads", *known])
    if minutes is not None and not prune:
        raise OctavoError("minutes is the time for pruning, so it needs prune")
    most = rows_to_draw(rows, max_drop)
    request = Request(max_drop=max_drop, min_sqnr=min_sqnr, minutes=minutes, rows=most, for_size=prefer == "size")
    progress = request.progress(on_status) if prune else Progress(on_status)
    if isinstance(calibration, Iterator):
        calibration = list(calibration)  # it is read once for each choice
    progress.start("Capturing the model")
    with naming_failures(source):
        opened = Source.of(import_source(source, example, SourceOptions(**source_options)))
        opened.imported.refuse_routes("tuning")
        opened = opened.checked(opened.samples(calibration), threads)
    plain = opened.model(opened.in_float, Recipe("float"), threads)
    judge, found = judge_for(opened, plain, max_drop, min_sqnr), None
    if prune:
        with importing_extra("pruning", "torch"):
            from octavo.compression.pruning.search import search_source

        found = search_source(opened, plain, judge, data, calibration, request, progress, checkpoint)
        if found.best is not None and prefer == "speed":
            return _as_tuned(found, found.best, plain, judge)
    cases = draw_cases(plain, data, most) if found is None else found.cases
    chosen = opened if found is None or found.best is None else found.best.source
    tuner = _Tuner(chosen, plain, judge, cases, calibration, progress.start)
    tuner.check_float()
    tuned = tuner.confirmed(tuner.search(judged_outputs(plain), prefer), 0.0 if min_sqnr is None else _MARGIN)
    if found and found.best:  # the verdict must be on the narrower model
        found = replace(found, best=replace(found.best, index=check_index(plain, tuned.model, found.index_items)))
    return replace(tuned, pruning=found)


def _as_tuned(found: Found, best: Winner, plain: Model, judge: Judge) -> Tuned:
    nodes = best.model.graph.producers
    layers = (nodes[name] for unit in find_units(best.source.in_float, False) for name in unit.nodes)
    choices = Counter(AS_BASE if layer.casts else FLOAT for layer in layers)
    gain = _speed_over(plain, best.model, list(timed_inputs(found.cases)))
    confirmed = best.held_out, best.held_out_rows
    return Tuned(
        best.model, dict(choices), best.point.figure, found.searched_rows, *confirmed, judge.spell, gain, found
    )


def _speed_over(plain: Model, model: Model, inputs: Sequence[Arrays]) -> float:
    return speed_up(plain.run, model.run, inputs, rounds=3, turn_seconds=0.05, settling_seconds=0)


class _Tuner:
    """Searches on half of the data. Each quarter that is left confirms the result, or else joins the search."""

    def __init__(
        self, source: Source, plain: Model, judge: Judge, cases: list[Case], calibration: Any, on_stage: Any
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
        for rows, end in zip(self._cuts, [*self._cuts[1:], None], strict=True):
            mix = search.cheapest(functools.partial(self._passes, rows, margin))
            choices, held_out = _choices(mix), self._cases[rows:end]
            self._on_stage("Compiling the recipe")
            recipe = recipe_for(self._as_written(choices), self._variants.has_data)
            samples = self._source.samples(self._calibration)
            model = quantize_and_check(self._source, recipe, samples, self._plain.threads).model
            self._on_stage("Confirming on held-out data")
            searched = judge.figure(model, self._cases[:rows])
            figure = judge.figure(model, held_out) if held_out else None
            if judge.slack(searched) >= 0 and (figure is None or judge.slack(figure) >= 0):
                break
            margin *= 2
        else:
            if set(choices.values()) <= {FLOAT}:
                raise self._cannot(searched)
            raise BudgetError(f"the budget was not met: the best recipe found has {judge.spell(searched)}")
        counts = Counter(choice for unit, choice in choices.items() for _ in unit.nodes)
        gain = _speed_over(self._plain, model, self._priced)
        return Tuned(model, dict(counts), searched, rows, figure, len(held_out), judge.spell, gain)

    def _as_written(self, choices: Choices) -> Choices:
        """The choices that the recipe must state. A layer that the base leaves in float by itself needs no rule."""
        base = self._variants.graphs[AS_BASE].producers
        is_float = {unit: not any(base[name].casts for name in unit.nodes) for unit in choices}
        return {unit: AS_BASE if choice == FLOAT and is_float[unit] else choice for unit, choice in choices.items()}


def _price(option: Option, rivals: Sequence[Option], prefer: str) -> float:
    """An option's bytes or seconds. Timings are noisy, so a quantized form is never taken to be slower than float."""
    if prefer == "size":
        return float(option.bytes)
    return min(option.seconds, rivals[0].seconds) + 1e-13 * option.bytes


def _choices(mix: Mapping[Unit, Offer]) -> Choices:
    return {unit: offer.choice for unit, offer in mix.items()}
