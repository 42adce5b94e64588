"""Stores a weight's scales and zero points in a graph, each at the width of its own grid."""

from __future__ import annotations

import numpy as np

from octavo.formats import NVFP4, Codes, Format, Grid, Scaling
from octavo.formats.standard import ScaledE4M3
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Cast


def store_scaling(builder: Builder, name: str, format: Format, scaling: Scaling | None) -> Cast:
    """The cast that decodes a weight's codes. It is the inverse of `casts.stored_scaling` and `casts.bound_format`."""
    if scaling is None or format.scale_grid is None:
        return Cast(format)

    def stored(part: Array | None, label: str, grid: Grid) -> str | None:
        if part is None:
            return None
        part = np.asarray(part[:: format.tile_rows], np.float32)
        is_on_grid = grid.bits < 32 and np.array_equal(grid.from_bits(grid.to_bits(part)), part)
        codes, stem = Codes.of(part, grid) if is_on_grid else None, f"{name}:{label}"
        return builder.quantized_constant(codes, stem) if codes else builder.constant(part, stem)

    names = stored(scaling.scale, "scale", format.scale_grid), stored(scaling.zero_point, "zero_point", format.grid)
    if not isinstance(format.scale_grid, ScaledE4M3):
        return Cast(format, *names)
    second = builder.constant(np.array([format.scale_grid.second_scale], np.float32), f"{name}:second_scale")
    return Cast(NVFP4, *names, second_scale=second)
