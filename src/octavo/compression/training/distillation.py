"""The loss that keeps a model close to its original: on the outputs, and on the states between its layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch

from octavo.errors import OctavoError
from octavo.graph.ir import Array, Graph, Node
from octavo.interop.pytorch.fx.eager import Tensors
from octavo.storage.task_settings import EMBEDDING, TaskSettings
from octavo.tasks.registry import task_class

_TEMPERATURE = 2.0  # a trained model is so sure of itself that its plain probabilities say little
_EXCLUDED = -1e4  # the logit of padding, where the choice is among tokens


def real_rows(graph: Graph, inputs: Mapping[str, Array], value: torch.Tensor) -> torch.Tensor:
    """A value as a matrix with a row for each token or pixel, and none for padding."""
    real = real_places(graph, inputs, value) if value.ndim > 2 else None
    return (value if real is None else value[real]).reshape(-1, value.shape[-1])


def real_places(graph: Graph, inputs: Mapping[str, Array], value: torch.Tensor) -> torch.Tensor | None:
    """Which of a [batch, tokens, ...] value's tokens are real, if some are padding."""
    for name, mask in inputs.items():
        spec = graph.inputs[name]
        if spec.is_mask and spec.default == 1 and mask.shape == value.shape[:2] and not mask.all():
            return torch.tensor(mask != 0, device=value.device)
    return None


def residual_sum(graph: Graph, node: Node) -> Node | None:
    """The sum that adds a layer's result to an earlier value of its shape, if that is all that becomes of it."""
    user = graph.sole_user(node.name)
    while user is not None and user.op in ("dropout", "identity"):
        node, user = user, graph.sole_user(user.name)
    if user is None or user.kind != "add" or any(graph.types[name] != graph.types[node.name] for name in user.operands):
        return None
    (other,) = set(user.operands) - {node.name}
    order = list(graph.producers)
    return user if other in graph.producers and order.index(other) < order.index(node.name) else None


class Distillation:
    """What is compared between a model and its original. Losses are for each item, so that batches compare.

    The outputs are the task's answers, or else the values whose signal-to-noise is `measured`. A language model is
    always held to its probabilities, since most of its logits' power is in tokens that it would never choose.
    """

    def __init__(
        self, graph: Graph, settings: TaskSettings | None, layers: Iterable[str], measured: Sequence[str] = ()
    ) -> None:
        task = task_class(settings.task if settings else None)
        answers = {EMBEDDING: graph.extra_outputs[EMBEDDING]} if EMBEDDING in graph.extra_outputs else None
        answers = answers or task.outputs_of(graph)
        if not graph.ancestors(answers.values()).isdisjoint(graph.extra_inputs):
            answers = {name: graph.outputs[name] for name in task.source_outputs(graph)}
        self._graph = graph
        by_power = bool(measured) and not task.is_causal
        self.outputs = [
            value for value in (measured if by_power else answers.values()) if graph.types[value].dtype == "float32"
        ]
        if not self.outputs:
            raise OctavoError("training needs an output of floats to keep close to the original's, and there is none")
        takes_softmax = settings is not None and (
            task.gives_logits or task.is_causal or settings.activation == "softmax"
        )
        self._gives_choices = takes_softmax and EMBEDDING not in answers and not by_power
        self._chooses_tokens = self._gives_choices and task.per_token
        self.reached = graph.ancestors(self.outputs)
        sums = (residual_sum(graph, graph.producers[name]) for name in layers)
        self.states = [_after_norm(graph, node) for node in sums if node is not None and node.name in self.reached]

    def _answers(self, batch: Mapping[str, Array], value: torch.Tensor) -> torch.Tensor:
        if self._chooses_tokens and value.ndim == 2:
            real = real_places(self._graph, batch, value)
            return value if real is None else value.masked_fill(~real, _EXCLUDED)
        return real_rows(self._graph, batch, value) if value.ndim > 1 else value.reshape(-1, 1)

    def output_loss(self, batch: Mapping[str, Array], ours: Tensors, theirs: Tensors) -> torch.Tensor:
        """The divergence of the probabilities, or else the share of the outputs' power that is error."""

        def loss(name: str) -> torch.Tensor:
            found, expected = self._answers(batch, ours[name]), self._answers(batch, theirs[name])
            if not self._gives_choices:
                return (found - expected).square().sum() / _energy(expected)
            found, expected = ((logits / _TEMPERATURE).log_softmax(-1) for logits in (found, expected))
            return _TEMPERATURE**2 * (expected.exp() * (expected - found)).sum(-1).mean()

        return torch.stack(list(map(loss, self.outputs))).mean()

    def state_loss(self, batch: Mapping[str, Array], ours: Tensors, theirs: Tensors) -> torch.Tensor:
        """The states' error as a share of each channel's variance, since a few channels have most of the power."""

        def loss(name: str) -> torch.Tensor:
            found, expected = (real_rows(self._graph, batch, side[name]) for side in (ours, theirs))
            variances = expected.var(0, correction=0)
            floor = variances.median() + 1e-3 * expected.square().mean() + 1e-12
            return ((found - expected).square().mean(0) / (variances + floor)).mean()

        compared = [name for name in self.states if ours[name].shape == theirs[name].shape]
        return torch.stack(list(map(loss, compared))).mean() if compared else torch.zeros(())

    def probe(self, batch: Mapping[str, Array], ours: Tensors, random: torch.Generator) -> torch.Tensor:
        """A random number whose gradient has `output_loss`'s Hessian (in Gauss-Newton form) as its covariance."""

        def probe(name: str) -> torch.Tensor:
            found = self._answers(batch, ours[name])
            signs = (2.0 * torch.randint(2, found.shape, generator=random) - 1).to(found.device)
            if not self._gives_choices:
                return (found * signs).sum() * (2 / _energy(found.detach())).sqrt()
            chances = (found.detach() / _TEMPERATURE).softmax(-1)
            noise = signs * chances.sqrt()
            return (found * (noise - chances * noise.sum(-1, keepdim=True))).sum() / len(found) ** 0.5

        return torch.stack(list(map(probe, self.outputs))).sum() / len(self.outputs) ** 0.5


def _after_norm(graph: Graph, node: Node) -> str:
    user = graph.sole_user(node.name)
    return user.name if user is not None and user.op == "norm" else node.name


def _energy(values: torch.Tensor) -> torch.Tensor:
    return values.square().sum().clamp(min=1e-12)
