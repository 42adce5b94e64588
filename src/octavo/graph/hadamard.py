"""Rotation: a Hadamard transform of each run of features, which spreads a spike over its run before it is rounded.

It is orthonormal and its own inverse, so a layer whose input and weight rows are both rotated computes what it did.
"""

from __future__ import annotations

import numpy as np

from octavo.graph.ir import Array

RUN = 64


def can_rotate(width: object) -> bool:
    return isinstance(width, int) and width % RUN == 0


def rotate(x: Array) -> Array:
    """Along the last axis, with the kernels' order of additions."""
    runs, apart = x.reshape(-1, RUN).T, 1  # so that each addition is of long lines
    while apart < RUN:
        first, second = np.moveaxis(runs.reshape(RUN // (2 * apart), 2, apart, -1), 1, 0)
        runs, apart = np.stack([first + second, first - second], 1), 2 * apart
    return (runs.reshape(RUN, -1).T * RUN**-0.5).reshape(x.shape)


MATRIX = rotate(np.eye(RUN, dtype=np.float32))
