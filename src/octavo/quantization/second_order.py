"""Chooses which of a layer's weights to keep, and corrects those that stay, so that its outputs change least.

The method is ADMM. It alternates between dense weights that keep the outputs and a sparse copy of them, and draws the
two together while the sparsity rises. It is written once for NumPy, which compiling uses, and PyTorch, which pruning
does: `library` is either module.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

Matrix: TypeAlias = Any  # of that library
# Given what each weight is worth, and how far the sparsity has risen from 0 to 1, says which weights stay.
Keeps: TypeAlias = Callable[[Matrix, float], Matrix]

_CHOOSING_ROUNDS, _SETTLING_ROUNDS = 16, 6
# Between the dense and the sparse weights, against variances of 1. A weak one lets the choice change.
_FIRST_PULL, _LAST_PULL, _SETTLING_PULL = 0.03, 0.7, 0.3
_DAMPING, _DAMPING_FOR_CHANCE = 0.003, 0.25


def damping(variances: Matrix, rows: float) -> Matrix:
    """What to add to a covariance's diagonal. Few rows show chance correlations, and making up for those does harm."""
    share = _DAMPING + _DAMPING_FOR_CHANCE * min(1.0, len(variances) / rows)
    return share * (variances.clip(0) + 0.1 * max(float(variances.mean()), 1e-20))


class Factor:
    """One side of a Hessian, scaled to a diagonal of ones. It is a covariance, or only the diagonal of one."""

    def __init__(self, library: ModuleType, covariance: Matrix) -> None:
        is_diagonal = covariance.ndim == 1
        self.scales = (covariance if is_diagonal else covariance.diagonal()) ** 0.5
        self.vectors: Matrix
        self.values, self.vectors = (
            (library.ones_like(covariance), None)
            if is_diagonal
            else library.linalg.eigh(covariance / self.scales / self.scales[:, None])
        )
        self.values = self.values.clip(0)


class Thinning:
    """The state of ADMM for one matrix. A change D to it costs `trace(outputs D inputs D')`."""

    def __init__(self, weight: Matrix, inputs: Factor, outputs: Factor) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._scales = outputs.scales[:, None] * inputs.scales
        self._curvature = outputs.values[:, None] * inputs.values
        self._original = weight * self._scales
        self._sparse, self._gap, self._pull = self._original, 0 * weight, _FIRST_PULL

    def _diagonalized(self, matrix: Matrix) -> Matrix:
        matrix, left = matrix @ self._inputs.vectors, self._outputs.vectors
        return matrix if left is None else left.T @ matrix

    def relax(self, pull: float) -> Matrix:
        """Finds the dense weights that best keep the outputs while they stay near the sparse ones, and their worth."""
        self._gap *= self._pull / pull
        self._pull, left = pull, self._outputs.vectors
        change = self._diagonalized(self._sparse - self._gap - self._original) * (pull / (self._curvature + pull))
        self._gap += self._original + (change if left is None else left @ change) @ self._inputs.vectors.T
        return self._gap * self._gap

    def project(self, kept: Matrix) -> None:
        self._sparse = self._gap * kept
        self._gap -= self._sparse

    def cost(self) -> float:
        return float((self._diagonalized(self._sparse - self._original) ** 2 * self._curvature).sum())

    def weight(self) -> Matrix:
        return self._sparse / self._scales + 0.0  # which turns -0 into 0


def thinned(weight: Matrix, inputs: Factor, outputs: Factor, keeps: Keeps) -> Matrix:
    thinning = Thinning(weight, inputs, outputs)
    for done in range(1, _CHOOSING_ROUNDS + 1):
        share = done / _CHOOSING_ROUNDS
        worth = thinning.relax(_FIRST_PULL * (_LAST_PULL / _FIRST_PULL) ** share)
        thinning.project(kept := keeps(worth, 1 - max(0.0, 1 - 2 * share) ** 3))
    for _ in range(_SETTLING_ROUNDS):
        thinning.relax(_SETTLING_PULL)
        thinning.project(kept)
    return thinning.weight()
