"""The loss that keeps a pruned model close to its original: on the outputs, and on the states between its blocks."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from octavo.compression.pruning.layers import blocks_of
from octavo.graph.ir import Array
from octavo.interop.pytorch.importer.torch_model import TorchModel

_TEMPERATURE = 2.0  # a trained model is so sure of itself that its plain probabilities say little
_STATES_WEIGHT = 2.0
_EXCLUDED = -1e4  # the logit of padding, where the choice is among tokens


@dataclass(frozen=True)
class _Term:
    """One compared tensor, with padding left out. It holds logits if `is_choice`, and else values to match."""

    ours: Any
    theirs: Any
    weight: float
    is_choice: bool

    def loss(self) -> Any:
        if not self.is_choice:
            return self.weight * (self.ours - self.theirs).square().sum() / self._energy()
        ours, theirs = ((logits / _TEMPERATURE).log_softmax(-1) for logits in (self.ours, self.theirs))
        return self.weight * _TEMPERATURE**2 * (theirs.exp() * (theirs - ours)).sum(-1).mean()

    def probe(self) -> Any:
        noise = torch.randn_like(self.ours)
        if not self.is_choice:
            return (self.ours * noise).sum() * (2 * self.weight / self._energy()).sqrt()
        chances = (self.ours.detach() / _TEMPERATURE).softmax(-1)
        noise = noise * chances.sqrt()
        noise = noise - chances * noise.sum(-1, keepdim=True)
        return (self.ours * noise).sum() * (self.weight / chances[..., 0].numel()) ** 0.5

    def _energy(self) -> Any:
        return self.theirs.square().sum().clamp(min=1e-12)


class Distillation:
    """The teacher, and the `student` copy of it to prune. With `gives_choices`, the outputs are softmax logits."""

    def __init__(self, source: TorchModel, gives_choices: bool, device: Any) -> None:
        self._arguments: Callable[[Mapping[str, Array]], Any] = source.arguments
        self._gives_choices, self.device = gives_choices, device
        self.student = copy.deepcopy(source.module).to(device).eval()
        self._teacher = copy.deepcopy(source.module).to(device).eval().requires_grad_(False)
        self._has_bfloat16 = (
            torch.cuda.is_bf16_supported(including_emulation=False)
            if device.type == "cuda"
            else device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        )
        if self._has_bfloat16:  # once, and not at each step
            for block in blocks_of(self._teacher):
                for layer in block.modules():
                    if type(layer) is torch.nn.Linear:
                        layer.to(torch.bfloat16)

    def fast_gemms(self) -> Any:
        """A context in which GEMMs are in bfloat16, where the hardware makes that about three times as fast."""
        return torch.autocast("cuda" if self.device.type == "cuda" else "cpu", torch.bfloat16, self._has_bfloat16)

    def _fast_attention(self) -> Any:
        """A context that avoids fused attention on a CPU, whose backward pass in bfloat16 is several times slower."""
        is_slow = self._has_bfloat16 and self.device.type == "cpu"
        return sdpa_kernel(SDPBackend.MATH) if is_slow else contextlib.nullcontext()

    def loss(self, batch: Mapping[str, Array]) -> Any:
        with torch.no_grad():
            theirs = self._run(self._teacher, batch)
        return sum(term.loss() for term in self._terms(batch, self._run(self.student, batch), theirs))

    def probe(self, batch: Mapping[str, Array]) -> Any:
        """A random number whose gradient has the loss's Hessian (in Gauss-Newton form) as its covariance."""
        ours = self._run(self.student, batch)
        return sum(term.probe() for term in self._terms(batch, ours, pytree.tree_map(torch.detach, ours)))

    def _run(self, module: Any, batch: Mapping[str, Array]) -> tuple[list[Any], list[Any]]:
        states: list[Any] = []
        hooks = [
            block.register_forward_hook(lambda _, __, result: states.extend(_float_tensors(result)[:1]))
            for block in blocks_of(module)
        ]
        arguments, options = pytree.tree_map_only(torch.Tensor, lambda x: x.to(self.device), self._arguments(batch))
        try:
            with self.fast_gemms(), self._fast_attention():
                outputs = _float_tensors(module(*arguments, **options))
        finally:
            for hook in hooks:
                hook.remove()
        # The last block need only get right what the outputs read, which for a classifier is one token.
        return outputs, states[:-1]

    def _terms(self, batch: Mapping[str, Array], ours: Any, theirs: Any) -> list[_Term]:
        real = torch.tensor(batch["attention_mask"] != 0, device=self.device) if "attention_mask" in batch else None

        def without_padding(tensor: Any, is_choice: bool) -> Any:
            if real is None or tensor.shape[:2] != real.shape:
                return tensor
            if tensor.ndim > 2:
                return tensor[real]
            return tensor.masked_fill(~real, _EXCLUDED) if is_choice and len(ours[0]) == 2 else tensor

        return [
            _Term(without_padding(one, is_choice), without_padding(other, is_choice), weight / len(group), is_choice)
            for group, others, weight, is_choice in zip(
                ours, theirs, (1.0, _STATES_WEIGHT), (self._gives_choices, False), strict=True
            )
            for one, other in zip(group, others, strict=True)
        ]


def _float_tensors(result: Any) -> list[Any]:
    return [leaf.float() for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf) and leaf.is_floating_point()]
