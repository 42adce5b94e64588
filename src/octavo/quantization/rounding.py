"""Better than round-to-nearest: a search for each block's scale, and GPTQ's error correction."""

from __future__ import annotations

import operator

import numpy as np

from octavo.formats import Floats, Format, Scaled, Scaling
from octavo.graph.ir import Array

DEEPEST_FOR_GPTQ = 16384  # its Hessian takes a gigabyte

_SHRINKS = (1, 0.96, 0.92, 0.88, 0.85, 0.82, 0.79, 0.76)
_SEARCHED_VALUES = 1 << 16  # at once, so that they stay in cache
_DAMPING = 0.01  # of the mean channel's power
_LEAST_OWN_DAMPING = 1e-3  # of each channel's, which keeps the factor sound in float32
_DRIFT_SHARE = 0.3  # how much of the earlier layers' error a layer makes up for. More would fit the samples' own
_COLUMNS_AT_ONCE, _FACTOR_BLOCK = 64, 256


def fitted_scaling(format: Format, weight: Floats, importance: Array | None) -> Scaling | None:
    """The scales with the least squared error. Below 8 bits, clipping a little often pays for the finer steps."""
    if not isinstance(format, Scaled) or format.grid.bits >= 8 or format.rows > 1:
        return format.as_kept(format.choose_scaling(weight))
    lowest, highest = format.extremes(weight)
    step, errors = max(1, _SEARCHED_VALUES // weight.shape[1]), []
    for rows in (slice(first, first + step) for first in range(0, len(weight), step)):
        low, high = (lowest, highest) if format.whole_tensor else (lowest[rows], highest[rows])
        by_shrink = []
        for shrink in map(np.float32, _SHRINKS):
            error = format.round_trip(weight[rows], format.scaling_for(low * shrink, high * shrink)) - weight[rows]
            weighted = error if importance is None else error * importance
            by_shrink.append(np.einsum("...i,...i->...", format.blocks(error), format.blocks(weighted)))
        errors.append(np.stack(by_shrink))
    total = np.concatenate(errors, axis=1)
    best = np.array(_SHRINKS, np.float32)[np.argmin(total.sum(axis=1) if format.whole_tensor else total, axis=0)]
    return format.scaling_for(lowest * best, highest * best)


class Curvature:
    """A damped Hessian XᵀX of a layer's input, as its Cholesky factor, with the inputs of most power last.

    It takes the Hessian's memory, and stays in float32, since at a large model's depth each copy is a gigabyte.
    """

    def __init__(self, hessian: Array, tokens: int) -> None:
        self.power = np.diag(hessian).astype(np.float32)
        self._rising = np.argsort(self.power, kind="stable")
        # Few tokens show chance correlations, and making up for those does harm.
        own = max(min(1, len(hessian) / tokens) / 4, _LEAST_OWN_DAMPING)
        damping = self.power * own + _DAMPING * self.power.mean() + np.float32(1e-30)
        lower = hessian.astype(np.float32, copy=False).take(self._rising, 0).take(self._rising, 1)
        lower[np.diag_indices(len(lower))] += damping[self._rising]
        self._inverses: list[tuple[slice, Array]] = []  # of the blocks on the factor's diagonal
        for first in range(0, len(lower), _FACTOR_BLOCK):
            block = slice(first, first + _FACTOR_BLOCK)
            lower[first:, block] -= lower[first:, :first] @ lower[block, :first].T
            inverse = np.linalg.inv(diagonal := np.linalg.cholesky(lower[block, block]))
            lower[block.stop :, block] = lower[block.stop :, block] @ inverse.T
            lower[block, block] = diagonal
            self._inverses.append((block, inverse))
        self._lower = lower

    def divide(self, rows: Array) -> Array:
        """The rows times the Hessian's inverse."""
        solved, lower = rows.T[self._rising], self._lower
        for block, inverse in self._inverses:
            solved[block] = inverse @ (solved[block] - lower[block, : block.start] @ solved[: block.start])
        for block, inverse in reversed(self._inverses):
            solved[block] = inverse.T @ (solved[block] - lower[block.stop :, block].T @ solved[block.stop :])
        return solved[np.argsort(self._rising)].T

    def without_drift(self, weight: Floats, drift: Array) -> Floats:
        """The weight that, from the rounded model's inputs X, comes nearer to the float model's outputs.

        `drift` is DᵀX, where D is the float model's inputs less X. The correction is that of least squares.
        """
        return weight + np.float32(_DRIFT_SHARE) * self.divide(weight @ drift)

    def round(self, format: Format, weight: Floats, scaling: Scaling | None, kept: Array | None) -> Floats:
        """Rounds by GPTQ: each column makes up for the error that those before it left in the layer's output.

        With the Hessian written as (I + A) D (I + A)ᵀ, A strictly lower, columns go from the last to the first, and
        column k aims at its own weights plus the finished columns' errors times A's column k. That is GPTQ (Frantar
        and others, 2022) in the form that QuIP (Chee and others, 2023) gives it. The inputs that matter most go
        first, and so get the most columns to correct them. Weights that are not `kept` stay zero.
        """
        grid, depth, order = format.grid, weight.shape[1], self._rising
        columns, errors = weight.T[order], np.zeros((depth, len(weight)), np.float32)
        elements = np.empty_like(columns)
        by_block = scaling and scaling.map(lambda part: np.ascontiguousarray(np.atleast_2d(part).T, np.float32))
        divisors = by_block and by_block._replace(scale=np.where(by_block.scale == 0, np.inf, by_block.scale))
        for end in range(depth, 0, -_COLUMNS_AT_ONCE):
            first = max(0, end - _COLUMNS_AT_ONCE)
            feedback = np.ascontiguousarray((self._lower[first:, first:end] / np.diag(self._lower)[first:end]).T)
            aims = columns[first:end] + feedback[:, end - first :] @ errors[end:]
            for k in reversed(range(first, end)):
                aim = aims[k - first] + feedback[k - first, k + 1 - first : end - first] @ errors[k + 1 : end]
                aim = aim if kept is None else aim * kept[:, order[k]]
                if by_block is None or divisors is None:
                    elements[order[k]] = rounded = grid.round(aim, k)
                else:
                    of_block = operator.itemgetter(order[k] // (format.block or depth))
                    scale, zero_point = by_block.map(of_block)
                    found = elements[order[k]] = grid.quantize_scaled(aim, divisors.map(of_block), k)
                    rounded = (found if zero_point is None else found - zero_point) * scale
                np.subtract(columns[k], rounded, out=errors[k])
        return np.ascontiguousarray(elements.T)
