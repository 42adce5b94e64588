"""A pruned model as the training loop sees it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from octavo.compression.pruning.layers import Layer
from octavo.compression.pruning.student import Student
from octavo.compression.training.examples import Batch
from octavo.compression.training.loop import runnable, step_size
from octavo.compression.training.precision import run_fast
from octavo.interop.pytorch.fx.eager import EagerGraph, Tensors


class PrunedLearner:
    """Trains the layers' weights and biases. A weight that is zero stays so."""

    def __init__(self, student: Student, layers: Sequence[Layer], device: torch.device) -> None:
        old, original = student.graph.constants, student.original.constants
        self._model, self._judged = runnable(student.graph, device), runnable(student.graph, device)
        self.step_sizes = {name: step_size(original[one.weight]) for one in layers for name in one.parameters}
        self.weights = {name: torch.tensor(old[name], device=device, requires_grad=True) for name in self.step_sizes}
        self._kept = {one.weight: self.weights[one.weight] != 0 for one in layers if not old[one.weight].all()}

    def run(self, inputs: Batch, wanted: Iterable[str]) -> Tensors:
        return run_fast(self._model, inputs, wanted, self.weights)

    def constrain(self) -> None:
        for name, kept in self._kept.items():
            self.weights[name].mul_(kept)

    def with_weights(self, weights: Tensors) -> EagerGraph:
        self._judged.constants |= weights
        return self._judged
