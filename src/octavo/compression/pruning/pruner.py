"""The stages of pruning a graph: survey it, cut and reconstruct, and fine-tune. Each resumes from the checkpoint."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from octavo.compiler.pipeline import Source
from octavo.compression.pruning.allocation import Part, Rung, ladder
from octavo.compression.pruning.costs import Curve
from octavo.compression.pruning.hessians import measure_hessians
from octavo.compression.pruning.layers import Layer, zero_share
from octavo.compression.pruning.learner import PrunedLearner
from octavo.compression.pruning.patterns import Blocks, Pattern, TwoOfFour, Unchanged
from octavo.compression.pruning.reconstruction import Reconstruction, steps_of, work_of
from octavo.compression.pruning.request import TWO_OF_FOUR, Request
from octavo.compression.pruning.scope import Knob, Scope, find_scope
from octavo.compression.pruning.student import Student
from octavo.compression.pruning.survey import Survey, ranking_work, survey
from octavo.compression.training.distillation import Distillation
from octavo.compression.training.examples import Batch, Examples
from octavo.compression.training.loop import HeldOut, Training
from octavo.compression.training.precision import choose_device
from octavo.compression.training.progress import RESUMING, Allowance, Progress
from octavo.compression.training.resuming import SURVEY, SavedWork, State, as_arrays, as_tensors, digest, saved_work
from octavo.errors import OctavoError
from octavo.formats.codes import BLOCK_ROWS
from octavo.graph.ir import Graph
from octavo.interop.pytorch.fx.eager import EagerGraph, as_tensor
from octavo.runtime.lowering.independence import independent_batch

Shares = Mapping[Knob, float]  # how much each knob removes

# Tokens for each input of the widest layer, and the fewest and most in all.
_SURVEYED, _RECONSTRUCTED = (5, 8192, 1 << 15), (16, 1 << 16, 1 << 17)
_BATCH_TOKENS = 1024
_CAME_SPARSE = 0.01
_LEAST_KEPT = 0.1  # of the average share. The estimate holds for small changes, and would remove whole layers


@dataclass(eq=False)
class Pruner:
    graph: Graph
    scope: Scope
    distillation: Distillation
    examples: Examples
    device: torch.device
    progress: Progress
    saved: SavedWork
    steps: int = 0  # of fine-tuning

    def _tokens(self, for_each_input: int, least: int, most: int) -> int:
        depth = max(self.graph.constants[layer.weight].shape[1] for layer in self.scope.layers)
        return min(max(for_each_input * depth, least), most, self.examples.token_count)

    @functools.cached_property
    def held_out(self) -> HeldOut:
        return HeldOut(self.graph, self.distillation, self.examples, self.device)

    @functools.cached_property
    def survey(self) -> Survey:
        graph, scope, progress = self.graph, self.scope, self.progress
        if state := self.saved.load(SURVEY):
            progress.resume_at(state["seconds"])
            return Survey.from_saved(state, scope)
        tokens = self._tokens(*_SURVEYED)
        batches, work = self.examples.some(tokens, _BATCH_TOKENS), work_of(graph, scope.layers, tokens, {})
        later = work_of(graph, scope.layers, self._tokens(*_RECONSTRUCTED), dict.fromkeys(scope.thinned, Blocks(0)))
        progress.expect(work + sum(ranking_work(graph, scope).values()) + later)
        counted = functools.partial(progress.advance, work / len(batches))
        progress.start("Measuring what each layer matters")
        hessians = measure_hessians(EagerGraph(graph, self.device), self.distillation, scope.layers, batches, counted)
        progress.start("Pricing each cut")
        found = survey(graph, hessians, scope, progress.advance)
        self.saved.save(SURVEY, found.to_saved() | {"seconds": progress.seconds})
        return found

    def by_weights(self) -> list[Part[Knob]]:
        found, constants = self.survey, self.graph.constants
        zeros = {layer: 1 - found.curves[layer].shares for layer in self.scope.thinned}
        return [found.part(layer.nodes[0], constants[layer.weight].size, zeros) for layer in self.scope.layers]

    def shares_at(self, rung: Rung) -> dict[Knob, float]:
        curves = self.survey.curves.items()
        return {knob: float(curve.shares[level]) for (knob, curve), level in zip(curves, rung.levels, strict=True)}

    def shares_for(self, sparsity: float) -> Shares:
        """The cheapest cuts that remove this share of the layers' weights."""
        parts, curves = self.by_weights(), dict(self.survey.curves)
        for layer in self.scope.thinned:
            count = np.searchsorted(curves[layer].shares, 1 - _LEAST_KEPT * (1 - sparsity), "right")
            curves[layer] = Curve(*(column[:count] for column in curves[layer]))
        parts = [Part(one.price, {k: by[: len(curves[k].costs)] for k, by in one.factors.items()}) for one in parts]
        whole = sum(part.price for part in parts)
        *_, before, rung = (None, *ladder(curves, parts, (1 - sparsity) * whole))
        assert rung is not None
        if (spare := (1 - sparsity) * whole - rung.price) < -0.5 or before is None:
            raise OctavoError(
                f"sparsity {sparsity} is out of reach: at most {1 - rung.price / whole:.1%} can be removed"
            )
        shares = self.shares_at(rung)
        last = next(knob for knob, share in self.shares_at(before).items() if share != shares[knob])
        if isinstance(last, Layer) and self.scope.structure != TWO_OF_FOUR:  # blocks can hit the mark exactly
            shares[last] -= spare / self.graph.constants[last.weight].size
        return shares

    def student_from(self, shares: Shares, state: State | None) -> Student:
        return Student(self.graph, self.survey.kept_units(shares), as_arrays(state["weights"]) if state else {})

    def reconstructed(self, shares: Shares, stage: str, part_of_tokens: float = 1.0) -> Student:
        state, progress = self.saved.load(stage), self.progress
        student, done = self.student_from(shares, state), state["done"] if state else 0
        if state:
            progress.resume_at(state["seconds"])
        steps, patterns = steps_of(self.graph, self.scope.layers), self._patterns(shares)
        tokens = self._tokens(*(int(part_of_tokens * count) for count in _RECONSTRUCTED))
        progress.expect(work_of(self.graph, [layer for step in steps[done:] for layer in step], tokens, patterns))
        batches = self.examples.some(tokens, _BATCH_TOKENS)
        work = Reconstruction(batches, tokens, patterns, self.survey.sensitivities, self.device, progress.advance)
        progress.start(f"Reconstructing: step {done + 1} of {len(steps)}")
        for student in work.run(student, steps[done:]):  # noqa: B020
            done += 1
            state = {"weights": as_tensors(student.weights), "done": done, "seconds": progress.seconds}
            self.saved.note(stage, state.copy)
            progress.start(f"Reconstructing: step {min(done + 1, len(steps))} of {len(steps)}")
        self.saved.flush()
        return student

    def removed(self, student: Student) -> dict[str, float]:
        """The share of each layer's weights that is gone, and under "" that of them all."""
        whole = student.at_full_size(self.scope.layers)
        weights = {layer.path: whole[layer.weight] for layer in self.scope.layers}
        every = zero_share([whole[layer.weight] for layer in self.scope.layers])
        return {"": every} | {path: zero_share([weight]) for path, weight in weights.items()}

    def _patterns(self, shares: Shares) -> dict[Layer, Pattern]:
        cut, patterns = self.student_from(shares, None).graph, dict[Layer, Pattern]()
        for layer in self.scope.layers:
            weight, share = cut.constants[layer.weight], shares.get(layer, 0.0)
            if zero_share([weight]) > max(share, _CAME_SPARSE) and not (share and self.scope.structure == TWO_OF_FOUR):
                patterns[layer] = Unchanged(as_tensor(weight != 0, self.device))
            elif share and self.scope.structure == TWO_OF_FOUR:
                patterns[layer] = TwoOfFour()
            elif share and len(weight) % BLOCK_ROWS == 0:  # the heads that are left may not fill whole blocks
                patterns[layer] = Blocks(share)
        return patterns

    def fine_tuned(self, student: Student, allowance: Allowance, stage: str) -> Student:
        if allowance.until <= self.progress.seconds and self.saved.load(stage) is None:
            return student
        learner = PrunedLearner(student, self.scope.layers, self.device)
        training = Training(learner, self.distillation, self.examples, self.held_out)
        best, self.steps = training.run(allowance, self.progress, self.saved, stage), training.steps
        return student.with_weights(as_arrays(best))


@contextlib.contextmanager
def open_pruner(
    source: Source,
    layers: Sequence[Layer],
    batches: Iterable[Batch],
    request: Request,
    progress: Progress,
    checkpoint: Path | None,
) -> Iterator[Pruner]:
    """A pruner of some layers of the source's float graph, with its checkpoint open."""
    graph, settings, device = source.in_float, source.imported.settings, choose_device(request.device)
    distillation = Distillation(graph, settings, [name for layer in layers for name in layer.nodes])
    reached = [layer for layer in layers if distillation.reached.issuperset(layer.nodes)]
    scope = find_scope(source.imported.name, graph, reached, request.structure)
    progress.start("Reading the data")
    examples = Examples(batches, settings, bool(independent_batch(graph.extract(graph.outputs))))
    identity = {"model": digest(graph.constants.values()), "data": digest(examples.arrays()), **request.identity}
    with saved_work(checkpoint, identity, device) as saved, torch.inference_mode(False), torch.enable_grad():
        if saved.was_resumed:
            progress.start(RESUMING)
        yield Pruner(graph, scope, distillation, examples, device, progress, saved)
