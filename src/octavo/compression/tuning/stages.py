"""The stages of `tune`: open the source, and then prune it, search for a mix of formats, or train through them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from octavo.compiler.pipeline import Source, naming_failures
from octavo.compression.judges import (
    Judge,
    check_budget,
    draw_cases,
    judge_for,
    judged_outputs,
    rows_to_draw,
    timed_inputs,
)
from octavo.compression.pruning.index_check import check_index
from octavo.compression.pruning.outcome import Found, Winner
from octavo.compression.pruning.request import Request
from octavo.compression.training.progress import OnStatus, Progress, check_minutes
from octavo.compression.tuning.outcome import Tuned, speed_over
from octavo.compression.tuning.tuner import MARGIN, Tuner
from octavo.compression.tuning.units import AS_BASE, FLOAT, find_units
from octavo.errors import OctavoError, unknown
from octavo.interop.imported import checked_source_options
from octavo.interop.sources import import_source
from octavo.model import Model
from octavo.quantization.recipe import Recipe, as_recipe
from octavo.support.extras import importing_extra

PREFERENCES = ("speed", "size")
_TRAINED_BY_DEFAULT = "int4"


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
    recipe: Any = None,
    on_status: OnStatus = lambda status: None,
    checkpoint: Path | None = None,
    **source_options: Any,
) -> Tuned:
    """Does the work of `tune`, for both the function and the command.

    `minutes` are for pruning, or without `prune` for training. `on_status` and `checkpoint` serve such work.
    """
    check_minutes(minutes)
    trains, has_budget = minutes is not None and not prune, (max_drop, min_sqnr) != (None, None)
    if has_budget or not trains:
        check_budget(max_drop, min_sqnr)
    if recipe is not None and not trains:
        raise OctavoError("a recipe is for tune to train through, so it needs minutes, and no prune")
    recipe = None if recipe is None and has_budget else as_recipe(_TRAINED_BY_DEFAULT if recipe is None else recipe)
    if prefer not in PREFERENCES:
        raise unknown("preference", prefer, PREFERENCES)
    options = checked_source_options("tune", source_options, ["calibration", "threads"])
    most = rows_to_draw(rows, max_drop)
    request = (
        Request(None, max_drop, min_sqnr, minutes=minutes, rows=most, for_size=prefer == "size") if prune else None
    )
    progress = request.progress(on_status) if request else Progress(on_status)
    if isinstance(calibration, Iterator):
        calibration = list(calibration)  # it is read once for each choice
    progress.start("Capturing the model")
    with naming_failures(source):
        opened = Source.of(import_source(source, example, options))
        opened.imported.refuse_routes("tuning")
        opened = opened.checked(opened.samples(calibration), threads)
    plain = opened.model(opened.in_float, Recipe("float"), threads)
    judge, found = judge_for(opened, plain, max_drop, min_sqnr if has_budget else -math.inf), None
    margin = 0.0 if min_sqnr is None else MARGIN
    if trains:
        with importing_extra("training", "torch"):
            from octavo.compression.tuning.recovery import open_recovery

        seconds = 60 * float(minutes or 0)
        with open_recovery(opened, plain, judge, data, calibration, most, recipe, progress, checkpoint) as recovery:
            return recovery.of_recipe(recipe, seconds) if recipe else recovery.within_budget(prefer, margin, seconds)
    if request:
        with importing_extra("pruning", "torch"):
            from octavo.compression.pruning.search import search_source

        found = search_source(opened, plain, judge, data, calibration, request, progress, checkpoint)
        if found.best is not None and prefer == "speed":
            return _as_tuned(found, found.best, plain, judge)
    cases = draw_cases(plain, data, most) if found is None else found.cases
    chosen = opened if found is None or found.best is None else found.best.source
    tuner = Tuner(chosen, plain, judge, cases, calibration, progress.start)
    tuner.check_float()
    tuned = tuner.confirmed(tuner.search(judged_outputs(plain), prefer), margin)
    if found and found.best:  # the verdict must be on the narrower model
        found = replace(found, best=replace(found.best, index=check_index(plain, tuned.model, found.index_items)))
    return replace(tuned, pruning=found)


def _as_tuned(found: Found, best: Winner, plain: Model, judge: Judge) -> Tuned:
    nodes = best.model.graph.producers
    layers = (nodes[name] for unit in find_units(best.source.in_float, False) for name in unit.nodes)
    choices = Counter(AS_BASE if layer.casts else FLOAT for layer in layers)
    gain = speed_over(plain, best.model, list(timed_inputs(found.cases)))
    confirmed = best.held_out, best.held_out_rows
    return Tuned(
        best.model, dict(choices), best.point.figure, found.searched_rows, *confirmed, judge.spell, gain, found
    )
