"""Fine-tunes a pruned or rounded model towards its original, and keeps whichever weights do best on held-out data.

Minutes on a CPU are a few hundred steps of a few items each, so the gradients are mostly noise. The rate is therefore
small beside each layer's weights, steps are clipped, and what is judged is a running average of the weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import torch

from octavo.compression.training.distillation import Distillation
from octavo.compression.training.examples import Batch, Examples
from octavo.compression.training.precision import as_float32, run_fast
from octavo.compression.training.progress import Allowance, Progress
from octavo.compression.training.resuming import SavedWork, State
from octavo.graph.ir import Array, Graph
from octavo.interop.pytorch.fx.eager import EagerGraph, Tensors
from octavo.runtime.lowering.narrowing import compute_only_used_tokens

_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
# Adam's noise grows with its rate and a layer's width, and must stay below the error that it is to mend. So the rate is
# this share of a layer's typical weight at this width, times the states' relative error. Four times as much does harm.
_RATE, _AT_WIDTH = 2e-3, 768
_HARM, _AFTER_HARM = 1.05, 0.5  # a loss this far above the least is not by chance, and does this to the rate
_STATES_OVER_OUTPUTS = 3  # their shares of the loss. The states' gradient is far less noisy
_WARM_UP_STEPS, _CHECKS, _LEAST_STEPS_A_CHECK = 10, 8, 25
_FALLING = 0.5  # the last share of the time, in which the rate falls to zero
_REMEMBERED_BYTES = 1 << 26


class Runnable(Protocol):
    def run(self, inputs: Batch, wanted: Iterable[str]) -> Tensors: ...


class Learner(Runnable, Protocol):
    """A model in training. `step_sizes` has, for each of its `weights`, what a rate of 1 would move it by."""

    weights: Tensors
    step_sizes: dict[str, float]

    def constrain(self) -> None:
        """Brings its weights back among those that it may have, after a step."""

    def with_weights(self, weights: Tensors) -> Runnable:
        """The model as it would be delivered with these weights."""


class HeldOut:
    """The loss on the outputs, for examples that nothing is fitted to."""

    def __init__(self, original: Graph, distillation: Distillation, examples: Examples, device: torch.device) -> None:
        self.teacher, self._distillation = runnable(original, device), distillation
        self._batches = examples.held_out(_BATCH_TOKENS[device.type])
        self._shares = torch.tensor([float(len(next(iter(batch.values())))) for batch in self._batches])
        self._expected: list[Tensors] = []

    def __len__(self) -> int:
        return len(self._batches)

    def loss(self, model: Runnable) -> float:
        outputs, losses = self._distillation.outputs, []
        for index, batch in enumerate(self._batches):
            with torch.no_grad():
                theirs = self._expected[index] if index < len(self._expected) else self.teacher.run(batch, outputs)
                losses.append(float(self._distillation.output_loss(batch, model.run(batch, outputs), theirs)))
            size = sum(value.nbytes for value in theirs.values()) * len(self._batches)
            if index == len(self._expected) and size < _REMEMBERED_BYTES:
                self._expected.append(theirs)
        found = float(torch.tensor(losses) @ self._shares / self._shares.sum())
        return found if math.isfinite(found) else math.inf


@dataclass
class _Course:
    """Where the training stands. `balance` weighs the states' loss against the outputs'."""

    began: float
    least_loss: float
    steps: int = 0
    checked_at: int = 0
    checks: int = 0
    rate: float = 0.0
    balance: float = 0.0
    usual_norm: float = 0.0


class Training:
    def __init__(
        self,
        learner: Learner,
        distillation: Distillation,
        examples: Examples,
        held_out: HeldOut,
        states_over_outputs: float = _STATES_OVER_OUTPUTS,
    ) -> None:
        self._states_over_outputs = states_over_outputs
        self._learner, self._distillation, self._examples, self._held_out = learner, distillation, examples, held_out
        self._weights, self._device = learner.weights, held_out.teacher.device
        self._averages = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._best: Tensors = {}
        groups = [{"params": [weight], "size": learner.step_sizes[name]} for name, weight in self._weights.items()]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), eps=1e-12, fused=True)
        self.steps = 0

    def run(self, allowance: Allowance, progress: Progress, saved: SavedWork, stage: str) -> Tensors:
        """The best weights that it came by, or none if those that it started from are."""
        progress.start("Fine-tuning")
        state, before = saved.load(stage), progress.seconds
        course = self._restored(state) if state else _Course(before, self._averaged_loss())
        if state:
            progress.resume_at(state["seconds"])
        batch_tokens = _BATCH_TOKENS[self._device.type]
        passes = math.inf if allowance.passes is None else allowance.passes
        most_steps = max(allowance.least_steps, passes * self._examples.token_count / batch_tokens)
        steps_a_check = max(_LEAST_STEPS_A_CHECK, 3 * len(self._held_out))  # so that checks take little of the time
        reserved = max(0.0, progress.until - allowance.until)  # for whatever follows

        def share() -> float:
            by_time = (progress.seconds - course.began) / max(allowance.until - course.began, 1e-9)
            return max(by_time, course.steps / most_steps)

        for batch in self._examples.stream(batch_tokens, course.steps):
            if share() >= 1:
                break
            self._step(batch, course, share())
            if share() * _CHECKS >= course.checks + 1 and course.steps >= course.checked_at + steps_a_check:
                self._check(course, share())
            left = (progress.seconds - course.began) * max(0.0, 1 / share() - 1)
            progress.until = min(allowance.until, progress.seconds + left) + reserved
            progress.start(f"Fine-tuning: step {course.steps:,}, held-out loss {course.least_loss:.3g}")
            saved.note(stage, lambda: self._state(course, progress.seconds))
        if course.steps > course.checked_at:
            self._check(course, 1.0)
        self.steps = course.steps
        return self._best

    def _step(self, batch: Batch, course: _Course, share: float) -> None:
        distillation, weights = self._distillation, list(self._weights.values())
        wanted = [*distillation.outputs, *distillation.states]
        with torch.no_grad():
            theirs = as_float32(run_fast(self._held_out.teacher, batch, wanted))
        ours = as_float32(self._learner.run(batch, wanted))
        on_outputs, on_states = (
            distillation.output_loss(batch, ours, theirs),
            distillation.state_loss(batch, ours, theirs),
        )
        if not course.steps:
            error = max(float(on_states.detach()) or course.least_loss, 1e-12)
            course.balance, course.rate = (
                self._states_over_outputs * course.least_loss / error,
                _RATE * min(error, 1) ** 0.5,
            )
        self._optimizer.zero_grad()
        (on_outputs + course.balance * on_states).backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        course.steps += 1
        if not norm.isfinite():
            return
        usual = course.usual_norm or float(norm)
        course.usual_norm = 0.9 * usual + 0.1 * min(float(norm), 2 * usual)
        torch.nn.utils.clip_grads_with_norm_(weights, course.usual_norm, norm)
        for group in self._optimizer.param_groups:
            group["lr"] = course.rate * group["size"] * min(1.0, course.steps / _WARM_UP_STEPS, (1 - share) / _FALLING)
        self._optimizer.step()
        with torch.no_grad():
            self._learner.constrain()
            for name, weight in self._weights.items():
                self._averages[name].lerp_(weight, min(1.0, 8 / (course.steps + 8)))

    def _averaged_loss(self) -> float:
        return self._held_out.loss(self._learner.with_weights(self._averages))

    def _check(self, course: _Course, share: float) -> None:
        loss = self._averaged_loss()
        if loss < course.least_loss:
            self._best = {name: values + 0.0 for name, values in self._averages.items()}  # a copy, with no -0
            course.least_loss = loss
        elif loss > _HARM * course.least_loss:
            course.rate *= _AFTER_HARM
        course.checks, course.checked_at = int(share * _CHECKS), course.steps

    def _state(self, course: _Course, seconds: float) -> State:
        return {
            "best": self._best,
            "weights": {name: weight.detach() for name, weight in self._weights.items()},
            "averages": self._averages,
            "optimizer": self._optimizer.state_dict(),
            "course": asdict(course),
            "seconds": seconds,
        }

    def _restored(self, state: Mapping[str, Any]) -> _Course:
        self._best = state["best"]
        for name, weight in self._weights.items():
            weight.detach().copy_(state["weights"][name])
            self._averages[name].copy_(state["averages"][name])
        self._optimizer.load_state_dict(state["optimizer"])
        return _Course(**state["course"])


def step_size(weight: Array) -> float:
    """That of a layer's weight and bias."""
    return float(weight.std()) * _AT_WIDTH / max(min(weight.shape), 32)


def runnable(graph: Graph, device: torch.device) -> EagerGraph:
    return EagerGraph(compute_only_used_tokens(graph), device)
