"""Removes the blocks that cost least, over all layers at once, and corrects the weights that stay.

The least costly sparse weights are found by ADMM. It alternates between dense weights that keep the layer's outputs
and a sparse copy of them, and draws the two together while the sparsity rises. One threshold serves all layers, which
is how each gets its own share.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from octavo.compression.pruning.hessians import Hessian
from octavo.compression.pruning.layers import in_blocks, sparsity_of

_CHOOSING_ROUNDS, _SETTLING_ROUNDS = 16, 8
_PULL = 0.7  # between the dense and the sparse weights, against input variances of 1
_DAMPING = 0.03
# The estimate holds for small changes, and would remove whole layers. So each keeps this much of the average share.
_LEAST_KEPT = 0.25


class _LayerProblem:
    """The ADMM state of one layer, with its inputs scaled to a variance of 1."""

    def __init__(self, layer: Any, hessian: Hessian) -> None:
        self._layer, self._sensitivity = layer, hessian.sensitivity[:, None]
        self._mean, covariance = hessian.moments()
        variances = covariance.diagonal()
        self._spread = variances.clamp(min=max(1e-4 * float(variances.mean()), 1e-20)).sqrt()
        correlation = covariance / torch.outer(self._spread, self._spread)
        correlation.diagonal().add_(_DAMPING + _PULL)
        self._gain = _PULL * torch.linalg.inv(correlation)
        self._original = layer.weight.detach() * self._spread
        self._sparse, self._gap = self._original.clone(), torch.zeros_like(self._original)

    def relax(self) -> None:
        """Adds to the gap the dense weights that best keep the outputs while they stay near the sparse ones."""
        self._gap += self._original
        self._gap += self._sparse.sub_(self._gap) @ self._gain

    def costs(self) -> Any:
        return in_blocks(self._gap.square().mul_(self._sensitivity)).sum(1, keepdim=True)

    def project(self, kept: Any) -> None:
        torch.mul(in_blocks(self._gap), kept, out=in_blocks(self._sparse))
        self._gap -= self._sparse

    def write(self) -> None:
        weight = self._sparse / self._spread
        with torch.no_grad():
            if self._layer.bias is not None:
                self._layer.bias += (self._layer.weight - weight).mv(self._mean)
            self._layer.weight.copy_(weight)


def remove_blocks(
    layers: Mapping[str, Any], hessians: Mapping[str, Hessian], sparsity: float, fast_gemms: Callable[[], Any]
) -> None:
    start = sparsity_of(layers[path] for path in hessians)
    problems = [_LayerProblem(layers[path], hessian) for path, hessian in hessians.items()]
    kept: list[Any] = []
    with fast_gemms():
        for done in range(1, _CHOOSING_ROUNDS + _SETTLING_ROUNDS + 1):
            for problem in problems:
                problem.relax()
            if done <= _CHOOSING_ROUNDS:
                share = sparsity + (start - sparsity) * (1 - done / _CHOOSING_ROUNDS) ** 3
                kept = _blocks_to_keep([problem.costs() for problem in problems], share)
            for problem, mask in zip(problems, kept, strict=True):
                problem.project(mask)
    for problem in problems:
        problem.write()


def _blocks_to_keep(costs: list[Any], removed_share: float) -> list[Any]:
    for cost in costs:
        spared = int(_LEAST_KEPT * (1 - removed_share) * cost.numel())
        cost.view(-1)[cost.view(-1).cpu().numpy().argpartition(-spared)[cost.numel() - spared :]] = math.inf
    flat = torch.cat([cost.flatten() for cost in costs]).cpu().numpy()
    kept = torch.ones(len(flat))
    removed = min(math.ceil(removed_share * len(flat)), len(flat) - 1)
    kept[flat.argpartition(removed)[:removed]] = 0
    parts = kept.to(costs[0].device).split([cost.numel() for cost in costs])
    return [part.view_as(cost) for part, cost in zip(parts, costs, strict=True)]
