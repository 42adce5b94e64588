"""Fills the time allowed with rounds of pruning and the fine-tuning between them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from octavo.compression.pruning.distillation import Distillation
from octavo.compression.pruning.examples import Batch, Examples
from octavo.compression.pruning.hessians import measure_hessians
from octavo.compression.pruning.layers import in_blocks, kept_blocks, prunable_layers, sparsity_of
from octavo.compression.pruning.resuming import SavedState
from octavo.compression.pruning.second_order import remove_blocks
from octavo.errors import OctavoError

_LEARNING_RATE, _WARM_UP_STEPS = 2e-4, 20
_MEASURED_BATCHES = 16
_RAMP = 0.4  # the share of the time by which the full sparsity is reached
_FIRST_SHARE = 0.6  # of the sparsity, where the ramp starts
_TUNING_PER_ROUND = 4  # times as long as the round itself took, or else
_LEAST_TUNING = 0.08  # of the time
_SECONDS_BETWEEN_SAVES = 180


@dataclass(frozen=True)
class Budget:
    """How long to work: until the seconds are used up, or the steps if there is a limit on those."""

    seconds: float
    steps: int | None


@dataclass
class Progress:
    """How far a job has come."""

    seconds: float = 0.0
    steps: int = 0
    batches: int = 0
    sparsity: float = 0.0
    loss: float | None = None
    next_round: float | None = 0.0  # the share of the budget at which to prune further; None at the full sparsity


OnProgress = Callable[[str, float, Progress], None]  # with what is being done, and the share of the budget used


class Training:
    def __init__(self, distillation: Distillation, examples: Examples, sparsity: float, budget: Budget) -> None:
        self._distillation, self._examples, self._target, self._budget = distillation, examples, sparsity, budget
        student = distillation.student
        self.layers = prunable_layers(student)
        self._trained = _trainable(student)
        self._optimizer = torch.optim.Adam(self._trained.values(), betas=(0.9, 0.98), fused=True)
        self._kept: list[tuple[Any, Any]] = []
        self.progress = Progress()

    def run(self, report: OnProgress, saved: SavedState | None) -> None:
        if saved is not None and (state := saved.load(self._distillation.device)):
            self._restore(state)
            report("Resuming", self._share(), self.progress)
        progress, batches = self.progress, self._batches()
        self._began, last_save = time.monotonic() - progress.seconds, progress.seconds
        try:
            while progress.next_round is not None or self._share() < 1:
                if progress.next_round is not None and self._share() >= progress.next_round:
                    report("Choosing blocks", self._share(), progress)
                    self._prune(batches)
                else:
                    report("Fine-tuning", self._share(), progress)
                    self._step(next(batches))
                progress.seconds = time.monotonic() - self._began
                if saved is not None and progress.seconds - last_save > _SECONDS_BETWEEN_SAVES:
                    saved.save(self._state())
                    last_save = progress.seconds
        except KeyboardInterrupt:
            # A round that is cut short is still due, and is then done again from whatever it had written.
            if saved is not None and progress.sparsity:
                self._keep_zeros()
                saved.save(self._state())
            raise

    def _batches(self) -> Iterator[Batch]:
        for batch in self._examples.stream(self.progress.batches):
            self.progress.batches += 1
            yield batch

    def _share(self, later: float = 0.0) -> float:
        budget, progress = self._budget, self.progress
        by_time = (progress.seconds + later) / budget.seconds if budget.seconds else 1.0
        return min(1.0, max(by_time, progress.steps / budget.steps if budget.steps else 0.0))

    def _prune(self, batches: Iterator[Batch]) -> None:
        began = time.monotonic()
        found = measure_hessians(self._distillation, self.layers, itertools.islice(batches, _MEASURED_BATCHES))
        if not found:
            raise OctavoError("the data reaches none of the model's linear layers, so there is nothing to prune")
        self.layers = {path: self.layers[path] for path in found}
        round_seconds = 3 * (time.monotonic() - began)  # choosing takes about twice as long as measuring
        due = max(self._share((1 + _TUNING_PER_ROUND) * round_seconds), self._share() + _LEAST_TUNING)
        left = max(0.0, 1 - due / _RAMP)
        sparsity = self._target * (1 - (1 - _FIRST_SHARE) * left**2)
        remove_blocks(self.layers, found, sparsity, self._distillation.fast_gemms)
        self._note_zeros()
        self.progress.next_round = due if left else None

    def _note_zeros(self) -> None:
        self._kept = [(in_blocks(layer.weight.detach()), kept_blocks(layer).float()) for layer in self.layers.values()]
        self.progress.sparsity = sparsity_of(self.layers.values())

    def _keep_zeros(self) -> None:
        for blocks, kept in self._kept:
            blocks.mul_(kept)

    def _step(self, batch: Batch) -> None:
        progress = self.progress
        rise, fall = (progress.steps + 1) / _WARM_UP_STEPS, (1 - self._share()) / (1 - _RAMP)
        self._optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1.0, rise) * min(1.0, fall)
        self._optimizer.zero_grad()
        loss = self._distillation.loss(batch)
        if not loss.isfinite():
            raise OctavoError(f"fine-tuning gave a loss of {loss.item()}. Does the model give NaN on some of the data?")
        loss.backward()
        self._optimizer.step()
        self._keep_zeros()
        progress.steps += 1
        progress.loss = loss.item() if progress.loss is None else 0.95 * progress.loss + 0.05 * loss.item()

    def _state(self) -> dict[str, Any]:
        weights = {name: weight.detach() for name, weight in self._trained.items()}
        return {
            "weights": weights,
            "optimizer": self._optimizer.state_dict(),
            "progress": asdict(self.progress),
            "layers": list(self.layers),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._distillation.student.load_state_dict(state["weights"], strict=False)
        self._optimizer.load_state_dict(state["optimizer"])
        self.progress = Progress(**state["progress"])
        self.layers = {path: self.layers[path] for path in state["layers"]}
        self._note_zeros()


def _trainable(module: Any) -> dict[str, Any]:
    """The weights to train: all but the embedding tables, most of whose rows the data would never reach."""
    module.requires_grad_(True)
    for part in module.modules():
        if isinstance(part, torch.nn.Embedding):
            part.requires_grad_(False)
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
