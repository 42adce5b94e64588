"""Wins accuracy back by training a quantized model through its casts, towards the float one."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from octavo.compiler.pipeline import Source, checked_model
from octavo.compiler.simulating import starts_of
from octavo.compression.judges import Case, Judge, NoiseJudge, draw_cases, judged_outputs, timed_inputs
from octavo.compression.training import loop
from octavo.compression.training.data import PartedData
from octavo.compression.training.distillation import Distillation
from octavo.compression.training.examples import Examples
from octavo.compression.training.precision import choose_device
from octavo.compression.training.progress import RESUMING, Allowance, Progress
from octavo.compression.training.resuming import SavedWork, digest, saved_work
from octavo.compression.tuning.learner import RoundedLearner
from octavo.compression.tuning.outcome import Training, Tuned, speed_over
from octavo.compression.tuning.tuner import Tuner
from octavo.debugging.subjects.graph_subject import GraphSubject
from octavo.errors import BudgetError
from octavo.graph.ir import Trait
from octavo.model import Model
from octavo.quantization.recipe import Recipe
from octavo.runtime.lowering.independence import independent_batch

_HELD_OUT_SHARE, _HELD_OUT_SHARE_FOR_SEARCH = 0.1, 0.5
_FEWEST_HELD_OUT = 2
_CALIBRATION_TOKENS = 1 << 15
_STATES_OVER_OUTPUTS = 10  # more than pruning has, since a rounded model can stay near all of its states
_OVERSPENDING = 1.6  # times the budget's error, which is about what training wins back
_TIME_FOR_CHEAPER = 0.75  # the rest is for the mix that meets the budget untrained, should the cheaper one not


@dataclass(frozen=True)
class Recovery:
    """One run of training through a model's casts.

    The `cases` are rows that neither calibration nor training sees, if `is_apart`.
    """

    source: Source
    plain: Model
    judge: Judge
    cases: list[Case]
    is_apart: bool
    calibration: Any
    examples: Examples
    progress: Progress
    saved: SavedWork
    device: torch.device

    def of_recipe(self, recipe: Recipe, seconds: float) -> Tuned:
        tuned = self._trained(recipe, seconds, self.cases)
        if self.judge.slack(tuned.searched) < 0:
            raise BudgetError(
                f"the budget was not met: after training, {recipe} has {self.judge.spell(tuned.searched)}"
            )
        return tuned

    def within_budget(self, prefer: str, margin: float, seconds: float) -> Tuned:
        """Trains a mix that is too cheap for the budget. If it still misses, trains the one that the search found."""
        tuner = Tuner(self.source, self.plain, self.judge, self.cases, self.calibration, self.progress.start)
        tuner.check_float()
        search = tuner.search(judged_outputs(self.plain), prefer)
        found = tuner.confirmed(search, margin)
        recipe, choices = tuner.overspending(search, _OVERSPENDING)
        unseen = self.cases[len(self.cases) // 2 :]
        if recipe != found.model.recipe:
            cheaper = self._trained(recipe, _TIME_FOR_CHEAPER * seconds, unseen)
            if result := self._if_within_budget(cheaper, margin):
                return replace(result, choices=choices)
            seconds *= 1 - _TIME_FOR_CHEAPER
        if not found.model.graph.codes:
            return found
        result = self._if_within_budget(self._trained(found.model.recipe, seconds, unseen), 0.0)
        return replace(result, choices=found.choices) if result else found

    def _if_within_budget(self, tuned: Tuned, margin: float) -> Tuned | None:
        rows = len(self.cases) // 2
        searched = self.judge.figure(tuned.model, self.cases[:rows])
        is_within = self.judge.slack(searched) >= margin / 2 and self.judge.slack(tuned.searched) >= 0
        return replace(tuned, searched=searched, searched_rows=rows) if is_within else None

    def _trained(self, recipe: Recipe, seconds: float, cases: list[Case]) -> Tuned:
        """The recipe's model after training, or before it if that does better on the cases."""
        source, judge, threads = self.source, self.judge, self.plain.threads
        self.progress.start(f"Quantizing to {recipe}")
        samples = source.samples(self.calibration)
        remedied = source.remedied(recipe, samples, threads)
        start = remedied.quantized.graph
        learner = RoundedLearner(start, starts_of(source, start, recipe), threads, self.device)
        before = figure = judge.figure(source.model(start, recipe, threads), cases)
        best, steps = self._best_weights(
            learner,
            seconds,
            f"training-{digest([start.constants[name] for name in sorted(start.constants)], recipe.to_yaml())[:12]}",
        )
        self.progress.start("Confirming on held-out data")
        is_kept = False
        if best:
            graph = learner.graph_with(best)
            after = judge.figure(source.model(graph, recipe, threads), cases)
            if is_kept := after >= before if isinstance(judge, NoiseJudge) else after <= before:
                remedied, figure = replace(remedied, quantized=replace(remedied.quantized, graph=graph)), after
        model = checked_model(source, remedied, recipe, samples, threads).model
        gain = speed_over(self.plain, model, list(timed_inputs(cases)))
        held_out, rows = (figure, len(cases)) if self.is_apart else (None, 0)
        training = Training(steps, before, is_kept)
        return Tuned(model, _weight_formats(model), figure, 0, held_out, rows, judge.spell, gain, training=training)

    def _best_weights(self, learner: RoundedLearner, seconds: float, stage: str) -> tuple[dict[str, torch.Tensor], int]:
        if not seconds:
            return {}, 0
        graph, outputs = self.source.in_float, GraphSubject(self.plain).outputs
        layers = [node.name for node in graph.nodes if node.has(Trait.GEMM)]
        measured = [outputs[name] for name in judged_outputs(self.plain)] if isinstance(self.judge, NoiseJudge) else []
        distillation = Distillation(graph, self.source.imported.settings, layers, measured)
        held_out = loop.HeldOut(graph, distillation, self.examples, self.device)
        training = loop.Training(learner, distillation, self.examples, held_out, _STATES_OVER_OUTPUTS)
        self.progress.until = self.progress.seconds + seconds
        return training.run(Allowance(self.progress.until), self.progress, self.saved, stage), training.steps


def _weight_formats(model: Model) -> dict[str, int]:
    layers = (node for node in model.graph.nodes if node.has(Trait.WEIGHTED))
    return dict(
        Counter(str(node.casts["weight"].format.grid) if "weight" in node.casts else "float" for node in layers)
    )


@contextlib.contextmanager
def open_recovery(
    source: Source,
    plain: Model,
    judge: Judge,
    data: Any,
    calibration: Any,
    rows: int,
    recipe: Recipe | None,
    progress: Progress,
    checkpoint: Path | None,
) -> Iterator[Recovery]:
    """Parts the data, and opens the checkpoint. With no `recipe`, more is held out, for the search."""
    graph, device = source.in_float, choose_device(None)
    progress.start("Reading the data")
    share = _HELD_OUT_SHARE if recipe else _HELD_OUT_SHARE_FOR_SEARCH
    parted = PartedData(source, data, share, rows, _FEWEST_HELD_OUT, "training")
    may_regroup = bool(independent_batch(graph.extract(graph.outputs)))
    examples = Examples(parted.batches(), source.imported.settings, may_regroup)
    cases = draw_cases(plain, parted.held_out, rows)
    calibration = examples.singly(_CALIBRATION_TOKENS) if calibration is None else calibration
    identity = {"model": digest(graph.constants.values()), "data": digest(examples.arrays())}
    with saved_work(checkpoint, identity, device) as saved, torch.inference_mode(False), torch.enable_grad():
        if saved.was_resumed:
            progress.start(RESUMING)
        yield Recovery(source, plain, judge, cases, parted.is_apart, calibration, examples, progress, saved, device)
