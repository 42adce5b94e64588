"""From a budget to the fastest model: tries rungs of the ladder, fine-tunes one, and confirms on held-out rows.

A task's metric on a thousand rows is about as noisy as a usual budget is wide. The distillation loss is not, and the
one grows in step with the other. So a line is fitted through all the models tried, and a model must meet the budget
both by that line and by its own figure.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from octavo.compiler.pipeline import Source, quantize_and_check
from octavo.compression.judges import Judge, draw_cases, rows_to_draw, search_and_confirmations, timed_inputs
from octavo.compression.pruning.allocation import Rung, ladder
from octavo.compression.pruning.index_check import check_index
from octavo.compression.pruning.kernel_times import parts_by_time
from octavo.compression.pruning.layers import layers_of
from octavo.compression.pruning.outcome import Found, Point, Winner
from octavo.compression.pruning.pruner import Pruner, open_pruner
from octavo.compression.pruning.request import TWO_OF_FOUR, Request
from octavo.compression.pruning.student import Student
from octavo.compression.training.data import PartedData
from octavo.compression.training.loop import runnable
from octavo.compression.training.progress import Progress
from octavo.compression.training.resuming import as_tensors, digest
from octavo.data.files import Row
from octavo.errors import OctavoError
from octavo.model import Model
from octavo.quantization.recipe import Recipe
from octavo.support.timing import speed_up

_HELD_OUT_SHARE = 0.5
_FIRST_PRICE = 1 / 1.5  # of the dense model's
_AIM, _AIM_BEFORE_TUNING = 0.9, 1.2  # shares of the room that the dense model leaves
_BY_THE_LINE, _IF_FLATTERED = 0.9, 0.6  # the share that the line may take
_EXPLORING = 0.35  # the share of the time for trying rungs, once one has met the budget
_FOR_SIZE = 0.5  # the share of that room that pruning takes, if narrower weights may have the rest
_LEAST_MOVE, _MOST_MOVE = 0.1, 5.0  # of the cost, from one try to the next
_ALIKE = 0.03  # prices this close are not worth telling apart
_MODELS_IN_AMPLE_TIME = 8
_MOST_TRIES = 5  # for each part of the rows
_PART_OF_TOKENS = 0.5  # of those that a single model is reconstructed on


@dataclass
class _Candidate:
    """A model that was tried. Its weights are in the checkpoint, and `figures` are by the part of the rows."""

    shares: list[float]
    price: float
    cost: float
    stage: str
    loss: float
    removed: float
    speed_up: float = 1.0
    seconds: float = 0.0  # that it took to make and to judge
    is_fine_tuned: bool = False
    figures: dict[int, float] = field(default_factory=dict)


def search_source(
    source: Source,
    plain: Model,
    judge: Judge,
    data: Any,
    calibration: Any,
    request: Request,
    progress: Progress,
    checkpoint: Path | None,
) -> Found:
    """Searches over all of a source's layers. Nothing is pruned if int8 misses the budget already."""
    parted = part_for_search(source, data, request)
    with open_pruner(source, layers_of(source.in_float), parted.batches(), request, progress, checkpoint) as pruner:
        return Search(pruner, source, plain, judge, parted, calibration, request).run(may_be_float=False)


def part_for_search(source: Source, data: Any, request: Request) -> PartedData:
    return PartedData(source, data, _HELD_OUT_SHARE, rows_to_draw(request.rows, request.max_drop))


class Search:
    def __init__(
        self,
        pruner: Pruner,
        source: Source,
        plain: Model,
        judge: Judge,
        data: PartedData,
        calibration: Any,
        request: Request,
    ) -> None:
        self._pruner, self._source, self._plain, self._judge, self._data = pruner, source, plain, judge, data
        self._calibration, self._request, self._progress = calibration, request, pruner.progress
        if len(data.held_out) < 2:
            raise OctavoError("pruning to a budget needs at least 4 items, so as to hold some out. A batch counts as 1")
        self._cases = draw_cases(plain, data.held_out, rows_to_draw(request.rows, request.max_drop))
        ends = search_and_confirmations(self._cases)
        self._parts = [self._cases[start:end] for start, end in itertools.pairwise([0, *ends])]
        self._timed, self._recipe = list(timed_inputs(self._parts[0])), Recipe("int8")
        self._tried: list[_Candidate] = []
        self._compiled: tuple[str, Model] | None = None
        self._dense_figure = 0.0
        self._judged_by = ""  # a digest of all that the figures depend on
        self._judging_seconds = 0.0
        if state := pruner.saved.load("search"):
            self._progress.resume_at(state["seconds"])
            self._tried = [_Candidate(**fields) for fields in state["tried"]]
            self._dense_figure, self._judged_by = state["dense"], state["judged_by"]

    def run(self, may_be_float: bool) -> Found:
        """Judges models in int8, or with `may_be_float`, in float where int8 itself misses the budget."""
        self._progress.start("Measuring the dense model")
        self._dense = self._compile(self._source)
        self._judged_by, before = self._digest(), self._judged_by
        if self._judged_by != before:
            self._dense_figure = float(self._judge.figure(self._dense, self._parts[0]))
            for candidate in self._tried:
                candidate.figures.clear()
            self._save()
        figure, timed_graph = self._dense_figure, self._dense.graph
        if self._judge.slack(figure) < 0 and may_be_float:
            self._recipe, self._dense = Recipe("float"), self._plain
            figure = self._judge.figure(self._plain, self._parts[0])
        for candidate in self._tried:
            self._figure(candidate, 0)
        self._floor = min(max(self._judge.spent(figure), 0.0), 1.0)
        self._limit = self._floor + _FOR_SIZE * (1 - self._floor) if self._request.for_size else 1.0
        best, dense = None, Point(0.0, 1.0, figure, self._judge.slack(figure) >= 0)
        if dense.is_within_budget:
            survey = self._pruner.survey
            self._progress.start("Timing the kernels")
            parts = (
                self._pruner.by_weights()
                if self._request.for_size or self._request.structure == TWO_OF_FOUR
                else parts_by_time(timed_graph, survey, self._timed, self._plain.threads)
            )
            whole, *rungs = ladder(survey.curves, parts)
            self._rungs = [rung._replace(price=rung.price / whole.price) for rung in rungs]
            best = self._confirmed() if rungs else None
        points = [self._point(one, best is not None and one is best[0]) for one in self._tried]
        curve = [replace(dense, is_chosen=best is None), *sorted(points, key=lambda point: point.removed)]
        budget = self._request.max_drop if self._request.min_sqnr is None else self._request.min_sqnr
        winner = best and self._winner(*best)
        searched = self._cases, len(self._parts[0]), self._request.max_drop is None, budget or 0.0
        return Found(curve, winner, *searched, self._index_items, self._recipe.changes_nothing)

    def _digest(self) -> str:
        """A digest of the held-out rows, their labels and the calibration, which a resumed search may change."""
        inputs = (array for case in self._cases for arrays in case.inputs for array in arrays.values())
        labels = repr([case.row.fields for case in self._cases])
        return digest(itertools.chain(inputs, self._dense.graph.constants.values()), labels)

    @functools.cached_property
    def _index_items(self) -> list[Any]:
        if not self._data.is_embedder:
            return []
        items = [one for item in self._data.held_out for one in self._data.inputs_in(item)]
        return [one.fields if isinstance(one, Row) else one for one in items]

    def _confirmed(self) -> tuple[_Candidate, int | None] | None:
        """The fastest model, and the part of the rows that confirmed it. A part that does not joins the search."""
        for known in range(1, len(self._parts) + 1):
            if known == 1:
                self._explore(known, _EXPLORING)
                self._fine_tune()
            self._explore(known, 1)  # with any time that was too short for fine-tuning
            if (best := self._fastest(known)) is None:
                return None
            self._progress.start("Confirming on held-out rows")
            if known == len(self._parts) or self._judge.slack(self._figure(best, known)) >= 0:
                return best, known if known < len(self._parts) else None
        raise AssertionError

    def _explore(self, known: int, share_of_time: float) -> None:
        for _ in range(_MOST_TRIES):
            longest = max((one.seconds for one in self._tried if not one.is_fine_tuned), default=0)
            until = self._request.allowance.until * share_of_time
            if self._progress.seconds + longest > until > 0 and self._fastest(known):
                return
            rung = self._next_rung(_AIM, known)
            if self._tried_near(rung):
                return
            self._try(rung)

    def _tried_near(self, rung: Rung) -> _Candidate | None:
        near = (one for one in self._tried if abs(math.log(one.price / rung.price)) < _ALIKE)
        return next(near, None)

    def _next_rung(self, aim: float, known: int) -> Rung:
        """The rung that should use this share of the room, going by the model that came nearest to that."""
        tried = [one for one in self._tried if not one.is_fine_tuned]
        if not tried:
            return min(self._rungs, key=lambda rung: abs(rung.price - _FIRST_PRICE))
        room = max(aim * (self._limit - self._floor), 1e-6)
        moves = [(room / max(self._spent(one, known) - self._floor, 1e-9), one) for one in tried]
        move, nearest = min(moves, key=lambda entry: (abs(math.log(entry[0])), entry[1].price))
        wanted = max(nearest.cost, 1e-30) * min(max(move, _LEAST_MOVE), _MOST_MOVE)
        rung = min(self._rungs, key=lambda rung: abs(math.log(max(rung.cost, 1e-30) / wanted)))
        if (near := self._tried_near(rung)) and aim < 1 and self._fastest(known) is None:
            slowest = max(near.price, *(one.price for one in tried))
            return min(self._rungs, key=lambda rung: abs(rung.price - slowest * (1 + 2 * _ALIKE)))
        return rung

    def _try(self, rung: Rung) -> _Candidate:
        began, shares, stage = self._progress.seconds, self._pruner.shares_at(rung), f"model-{len(self._tried) + 1}"
        with self._progress.within(f"Model {len(self._tried) + 1}, for {1 / rung.price:.2f}x"):
            shares = self._planned(stage, shares)
            student = self._pruner.reconstructed(shares, stage, _PART_OF_TOKENS)
            return self._add(_Candidate(list(shares.values()), rung.price, rung.cost, stage, 0, 0), student, began)

    def _planned(self, stage: str, shares: dict[Any, float]) -> dict[Any, float]:
        """The cuts that an interrupted run had begun on, since its timings, and so its ladder, were not these."""
        if state := self._pruner.saved.load(f"{stage}-cuts"):
            return dict(zip(shares, state["shares"], strict=True))
        self._pruner.saved.save(f"{stage}-cuts", {"shares": list(shares.values())})
        return shares

    def _fine_tune(self) -> None:
        """Spends the time that is left on a model that is a little too fast for the budget."""
        if any(one.is_fine_tuned for one in self._tried):
            return
        allowance, longest = self._request.allowance, max(one.seconds for one in self._tried)
        is_ample = allowance.until > _MODELS_IN_AMPLE_TIME * longest  # for one more model, if this one misses
        allowance = allowance._replace(until=allowance.until - 3 * self._judging_seconds - is_ample * longest)
        if begun := self._pruner.saved.load("fine-tuning-of"):
            start = self._tried[begun["place"]]
        elif allowance.until - self._progress.seconds > 1.5 * longest:
            rung = self._next_rung(_AIM_BEFORE_TUNING, 1)
            start = self._tried_near(rung) or self._try(rung)
            self._pruner.saved.save("fine-tuning-of", {"place": self._tried.index(start)})
        else:
            return
        student = self._student(start)
        tuned = self._pruner.fine_tuned(student, allowance, "fine-tuning")
        if tuned is not student:
            copy = replace(start, stage="fine-tuned", is_fine_tuned=True, figures={})
            self._add(copy, tuned, self._progress.seconds)

    def _add(self, candidate: _Candidate, student: Student, began: float) -> _Candidate:
        self._progress.start("Measuring")
        made = self._progress.seconds
        self._pruner.saved.save(f"{candidate.stage}-done", {"weights": as_tensors(student.weights)})
        candidate.loss, candidate.removed = (
            self._pruner.held_out.loss(runnable(student.graph, self._pruner.device)),
            self._pruner.removed(student)[""],
        )
        turns = {"rounds": 7, "turn_seconds": 0.05, "settling_seconds": 0}
        candidate.speed_up = speed_up(self._dense.run, self._model(candidate).run, self._timed, **turns)
        candidate.figures[0] = float(self._judge.figure(self._model(candidate), self._parts[0]))
        candidate.seconds, self._judging_seconds = self._progress.seconds - began, self._progress.seconds - made
        self._tried.append(candidate)
        self._save()
        self._pruner.saved.discard(candidate.stage)
        return candidate

    def _save(self) -> None:
        state = {
            "tried": list(map(asdict, self._tried)),
            "dense": self._dense_figure,
            "judged_by": self._judged_by,
            "seconds": self._progress.seconds,
        }
        self._pruner.saved.save("search", state)

    def _student(self, candidate: _Candidate) -> Student:
        shares = dict(zip(self._pruner.survey.curves, candidate.shares, strict=True))
        return self._pruner.student_from(shares, self._pruner.saved.load(f"{candidate.stage}-done"))

    def _compile(self, source: Source) -> Model:
        quantized = source.quantized(self._recipe, source.samples(self._calibration), self._plain.threads)
        return source.model(quantized.graph, self._recipe, self._plain.threads)

    def _model(self, candidate: _Candidate) -> Model:
        if self._compiled is None or self._compiled[0] != candidate.stage:
            self._compiled = candidate.stage, self._compile(self._source.with_graph(self._student(candidate).graph))
        return self._compiled[1]

    def _figure(self, candidate: _Candidate, part: int) -> float:
        if part not in candidate.figures:
            candidate.figures[part] = float(self._judge.figure(self._model(candidate), self._parts[part]))
            self._save()
        return candidate.figures[part]

    def _by_the_line(self, candidate: _Candidate) -> float:
        seen = [(one, part, len(self._parts[part])) for one in self._tried for part in one.figures]
        excess = sum(rows * (self._judge.spent(one.figures[part]) - self._floor) for one, part, rows in seen)
        losses = sum(rows * one.loss for one, _, rows in seen)
        share = _IF_FLATTERED if self._judge.may_flatter(self._parts[0]) else _BY_THE_LINE
        return self._floor + max(excess, 0.0) * candidate.loss / max(losses, 1e-30) / share

    def _by_its_figures(self, candidate: _Candidate, known: int) -> float:
        parts = [part for part in candidate.figures if part < known]
        spent = [self._judge.spent(candidate.figures[part]) for part in parts]
        return float(np.average(spent, weights=[len(self._parts[part]) for part in parts]))

    def _spent(self, candidate: _Candidate, known: int) -> float:
        own = self._by_its_figures(candidate, known)
        return own if self._request.max_drop is None else max(own, self._by_the_line(candidate))

    def _fastest(self, known: int) -> _Candidate | None:
        for candidate in sorted(self._tried, key=lambda one: (one.price, one.loss)):
            if self._spent(candidate, known) <= self._limit:
                for part in range(known):
                    self._figure(candidate, part)
                if self._spent(candidate, known) <= self._limit:
                    return candidate
        return None

    def _point(self, candidate: _Candidate, is_chosen: bool) -> Point:
        is_within = is_chosen or self._spent(candidate, len(self._parts)) <= self._limit
        return Point(
            candidate.removed, candidate.speed_up, candidate.figures[0], is_within, candidate.is_fine_tuned, is_chosen
        )

    def _winner(self, best: _Candidate, part: int | None) -> Winner:
        self._progress.start("Compiling")
        student = self._student(best)
        source = self._source.with_graph(student.graph)
        model = quantize_and_check(source, self._recipe, source.samples(self._calibration), self._plain.threads).model
        index = check_index(self._plain, model, self._index_items)
        figure, rows = (None, 0) if part is None else (best.figures[part], len(self._parts[part]))
        cuts = _in_words(student, best.shares)
        return Winner(self._point(best, True), student, source, model, cuts, figure, rows, index)


def _in_words(student: Student, shares: Sequence[float]) -> dict[str, str]:
    gone, had = Counter[str](), Counter[str]()
    for group, kept in student.kept.items():
        gone[group.kind] += group.count - int(kept.sum())
        had[group.kind] += group.count
    words = {kind: f"{gone[kind]:,} of {had[kind]:,} {kind}" for kind in had if gone[kind]}
    if thinned := [share for share in shares[len(student.kept) :] if share]:
        words["zeros"] = f"{min(thinned):.0%} to {max(thinned):.0%} of what is left of {len(thinned)} layers"
    return words
