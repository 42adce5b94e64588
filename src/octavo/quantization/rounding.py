"""Better than round-to-nearest: a search for each block's scale, and GPTQ's error correction."""

from __future__ import annotations

import operator

import numpy as np

from octavo.formats import Floats, Format, Scaled, Scaling
from octavo.graph.ir import Array

DEEPEST_FOR_GPTQ = 16384  # its Hessian takes a gigabyte

_SHRINKS = (1, 0.94, 0.88, 0.82, 0.76)
_DAMPING = 0.01  # of the mean channel's power
_COLUMNS_AT_ONCE = 64


def fitted_scaling(format: Format, weight: Floats, importance: Array | None) -> Scaling | None:
    """The scales with the least squared error. Below 8 bits, clipping a little often pays for the finer steps."""
    if not isinstance(format, Scaled) or format.grid.bits >= 8:
        return format.as_kept(format.choose_scaling(weight))
    lowest, highest = format.extremes(weight)
    errors = []
    for shrink in map(np.float32, _SHRINKS):
        error = np.square(format.round_trip(weight, format.scaling_for(lowest * shrink, highest * shrink)) - weight)
        by_block = np.einsum("...i->...", format.blocks(error if importance is None else error * importance))
        errors.append(by_block.sum().reshape(1) if format.whole_tensor else by_block)
    best = np.array(_SHRINKS, np.float32)[np.argmin(errors, axis=0)]
    return format.scaling_for(lowest * best, highest * best)


def round_by_gptq(
    format: Format, weight: Floats, scaling: Scaling | None, hessian: Array, tokens: int, kept: Array | None
) -> Floats:
    """Rounds by GPTQ: each column makes up for the error that those before it left in the layer's output.

    `hessian` is XᵀX over `tokens` rows of the layer's input. With it written as (I + A) D (I + A)ᵀ, A strictly upper,
    column k aims at its own weights plus the earlier columns' errors times A's column k. That is GPTQ (Frantar and
    others, 2022) in the form that QuIP (Chee and others, 2023) gives it. Weights that are not `kept` stay zero.
    """
    grid, depth, power = format.grid, weight.shape[1], np.diag(hessian)
    order = np.argsort(-power, kind="stable")  # the inputs that matter most get the most columns to correct them
    # Few tokens show chance correlations, and making up for those does harm.
    damping = power * min(1, depth / tokens) / 4 + _DAMPING * power.mean() + np.finfo(np.float32).tiny
    backwards = order[::-1]
    upper = np.linalg.cholesky((hessian + np.diag(damping))[np.ix_(backwards, backwards)])[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)

    columns, errors = np.ascontiguousarray(weight.T[order]), np.zeros((depth, len(weight)), np.float32)
    elements = np.empty_like(columns)
    by_block = scaling and scaling.map(lambda part: np.ascontiguousarray(np.atleast_2d(part).T, np.float32))
    for first in range(0, depth, _COLUMNS_AT_ONCE):
        last = min(depth, first + _COLUMNS_AT_ONCE)
        aims = columns[first:last] + feedback[first:last, :first] @ errors[:first]
        for k in range(first, last):
            aim = aims[k - first] + feedback[k, first:k] @ errors[first:k]
            aim = aim if kept is None else aim * kept[:, order[k]]
            if by_block is None:
                elements[order[k]] = rounded = grid.round(aim, k)
            else:
                block = order[k] // (format.block or depth)
                scale, zero_point = by_block.map(operator.itemgetter(block))
                found = grid.quantize_scaled(aim, Scaling(np.where(scale == 0, np.inf, scale), zero_point), k)
                elements[order[k]], rounded = found, (found if zero_point is None else found - zero_point) * scale
            errors[k] = columns[k] - rounded
    return elements.T
