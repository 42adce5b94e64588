"""Estimates the loss's Hessian for each layer: how much a change to its weights would raise the loss.

The estimate is Kronecker-factored: changing row r by d costs `sensitivity[r] * d C d'`, where C is the covariance of
the layer's inputs. It is in the loss's own units, so it compares blocks across layers.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from octavo.compression.pruning.distillation import Distillation
from octavo.errors import OctavoError
from octavo.graph.ir import Array


class Hessian:
    """One layer's Hessian, as its two factors, summed over the rows that it has seen."""

    def __init__(self, layer: Any) -> None:
        outputs, inputs = layer.weight.shape
        zeros = functools.partial(torch.zeros, device=layer.weight.device)
        self.sensitivity = zeros(outputs)
        self._gram, self._sums, self._count = zeros(inputs, inputs), zeros(inputs), 0.0
        self._is_centred = layer.bias is not None  # only a bias can make up for a change in the mean
        self._shift: Any = None

    def add(self, inputs: Any, gradients: Any) -> None:
        precision = gradients.dtype
        inputs, gradients = (tensor.reshape(-1, tensor.shape[-1]).float() for tensor in (inputs, gradients))
        squares = gradients.square()
        self.sensitivity += squares.sum(0)
        # Rows that the loss depends on count more. All count a little, or the covariance would rest on too few.
        pull = squares.sum(1).sqrt()
        shares = 0.25 + pull / pull.mean().clamp(min=1e-30)
        if self._shift is None:  # near the mean, so that the Gram matrix can be computed in low precision
            self._shift = inputs.mean(0) * self._is_centred
        centred = inputs - self._shift
        weighted = (centred * shares.sqrt()[:, None]).to(precision)
        self._gram += weighted.T @ weighted
        self._sums += shares @ centred
        self._count += float(shares.sum())

    @property
    def was_reached(self) -> bool:
        return self._count > 0

    def moments(self) -> tuple[Any, Any]:
        """The inputs' mean, which is zero for a layer without a bias, and their covariance about it."""
        offset = self._sums / self._count * self._is_centred
        return self._shift + offset, self._gram / self._count - torch.outer(offset, offset)


def measure_hessians(
    distillation: Distillation, layers: Mapping[str, Any], batches: Iterable[Mapping[str, Array]]
) -> dict[str, Hessian]:
    """The Hessian of each layer that the batches reach."""
    found = {path: Hessian(layer) for path, layer in layers.items()}
    calls: list[tuple[str, Any, Any]] = []

    def record(path: str, _: Any, inputs: Any, named: Any, output: Any) -> Any:
        if output.requires_grad:
            calls.append((path, (*inputs, *named.values())[0].detach(), output))
        return output.clone()  # an activation in place must not change what was recorded

    hooks = [
        layer.register_forward_hook(functools.partial(record, path), with_kwargs=True) for path, layer in layers.items()
    ]
    try:
        for batch in batches:
            probe = distillation.probe(batch)
            if not (torch.is_tensor(probe) and probe.requires_grad):
                raise OctavoError("pruning needs gradients, and no output of the model has any. Is it under no_grad?")
            if not probe.isfinite():
                raise OctavoError("the model gives NaN or infinity on some of the data")
            gradients = torch.autograd.grad(probe, [call[2] for call in calls], materialize_grads=True) if calls else ()
            for (path, inputs, _), gradient in zip(calls, gradients, strict=True):
                found[path].add(inputs, gradient)
            calls.clear()
    finally:
        for hook in hooks:
            hook.remove()
    return {path: hessian for path, hessian in found.items() if hessian.was_reached}
