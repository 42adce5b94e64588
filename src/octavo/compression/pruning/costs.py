"""What each cut would add to the loss, by the layers' Hessians."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from octavo.compression.pruning.hessians import Hessian
from octavo.compression.pruning.patterns import Blocks
from octavo.formats.codes import BLOCK_ROWS
from octavo.graph.ir import Array
from octavo.quantization.second_order import Factor, Thinning

_MOST_UNIT_ROUNDS = 48
_TRIED_SPARSITIES, _ROUNDS_FOR_EACH, _PULL = (0.3, 0.5, 0.7, 0.85, 0.95), 4, 0.3
_TRIED_ROWS = 128
SPARSITIES = 1 - np.r_[np.arange(100, 5, -1), np.geomspace(5, 0.1, 12)] / 100


class Curve(NamedTuple):
    """Ever deeper cuts, from none at all: the share that each removes, and its cost."""

    shares: Array
    costs: Array


def ranked_units(
    weight: torch.Tensor, hessian: Hessian, is_centred: bool, units: Array, step: int
) -> tuple[Array, Curve]:
    """The order in which to remove units, and the cost, given the weight that reads them and its columns' `units`.

    This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on groups of columns: a unit is cheap if the rest can
    stand in for it, so its cost is found again after others have gone.
    """
    count = int(units.max()) + 1
    columns = torch.tensor(np.argsort(units, kind="stable").reshape(count, -1), device=weight.device)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian.inputs.damped_covariance(is_centred)))
    sensitivity = hessian.sensitivity
    felt = (
        sensitivity.sqrt()[:, None] * weight if sensitivity.ndim == 1 else torch.linalg.cholesky(sensitivity).T @ weight
    )
    at_once = step * -(-count // (step * _MOST_UNIT_ROUNDS))
    left, order, shares, costs = torch.arange(count, device=weight.device), [], [0.0], [0.0]
    while len(left) > step:
        own = columns[left]
        roots = torch.linalg.cholesky(inverse[own[:, :, None], own[:, None, :]])
        alone = torch.linalg.solve_triangular(roots, felt.T[own], upper=False).square().sum((1, 2))
        ranks, taken = alone.argsort(stable=True), min(at_once, len(left) - step)
        order.append(left[ranks[:taken]])
        left, gone = left[ranks[taken:]], columns[order[-1]].flatten()
        root = torch.linalg.cholesky(inverse[gone[:, None], gone])
        lost, coupling = (
            torch.linalg.solve_triangular(root, side, upper=False) for side in (felt.T[gone], inverse[gone])
        )
        felt.addmm_(lost.T, coupling, alpha=-1)
        inverse.addmm_(coupling.T, coupling, alpha=-1)
        for added in lost.square().sum(1).reshape(taken // step, -1).sum(1).tolist():
            shares.append(len(shares) * step / count)
            costs.append(costs[-1] + added / 2)
    return torch.cat([*order, left]).cpu().numpy(), Curve(np.array(shares), np.array(costs))


def block_curve(weight: torch.Tensor, hessian: Hessian, is_centred: bool) -> Curve:
    """The cost of a layer's sparsity, from a short run of ADMM on some of its rows."""
    blocks = torch.arange(len(weight), device=weight.device).reshape(-1, BLOCK_ROWS)
    rows = blocks[:: max(1, len(weight) // _TRIED_ROWS)].flatten()
    by_output, inputs = hessian.by_output, Factor(torch, hessian.inputs.damped_covariance(is_centred))
    thinning, found = Thinning(weight[rows], inputs, Factor(torch, by_output[rows])), []
    for sparsity in _TRIED_SPARSITIES:
        for _ in range(_ROUNDS_FOR_EACH):
            thinning.project(Blocks(sparsity)(thinning.relax(_PULL)))
        found.append(thinning.cost() / 2 * float(by_output.sum() / by_output[rows].sum()))
    # Against the odds of a block's going, the cost is nearly a straight line on logarithmic axes.
    tried, costs = _log_odds(np.array(_TRIED_SPARSITIES)), np.log(np.maximum.accumulate(found) + 1e-30)
    tried, costs = np.r_[tried[0] - 10, tried, tried[-1] + 10], np.r_[costs[0] - 20, costs, costs[-1] + 10]
    return Curve(SPARSITIES, np.r_[0, np.exp(np.interp(_log_odds(SPARSITIES[1:]), tried, costs))])


def _log_odds(shares: Array) -> Array:
    return np.log(shares / (1 - shares))
