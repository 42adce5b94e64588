"""Any grid with a scale that is fitted to the values' range: for a tensor, a channel, a token, a group or a tile."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from octavo.formats.format import SAME, Floats, Format, Grid, Scaling
from octavo.formats.standard import E2M1, E4M3, ScaledE4M3

SMALLEST_SCALE = np.finfo(np.float32).tiny


@dataclass(frozen=True, repr=False)
class Scaled(Format):
    """Absmax (symmetric) or min-max (asymmetric) quantization to a grid.

    `per` is "tensor", "sample", a group's length, or "channel" or "token" for each vector along the last axis.
    That axis is the one that a GEMM sums over, so the others are a weight's channels or an activation's tokens.
    A static scale cannot depend on the token, so there "channel" means each place along the last axis.
    With several `rows`, the groups of that many vectors share their scale, which a `Scaling` repeats for each.
    """

    elements: Grid
    per: str | int
    symmetric: bool = True
    static: bool = False
    scales: Grid = SAME
    rows: int = 1

    def __str__(self) -> str:
        parts = [str(self.elements)]
        if self.rows > 1:
            parts.append(f"block{self.rows}x{self.per}")
        elif self.per != self.elements.usual_group:
            parts.append(self.per if isinstance(self.per, str) else f"group{self.per}")
        if self.symmetric != is_symmetric_by_default(self.elements):
            parts.append("symmetric" if self.symmetric else "asymmetric")
        if self.static:
            parts.append("static")
        if self.scales != SAME:
            parts.append(str(self.scales))
        return ":".join(parts)

    @property
    def grid(self) -> Grid:
        return self.elements

    @property
    def scale_grid(self) -> Grid:
        return self.scales

    @property
    def block(self) -> int | None:
        return self.per if isinstance(self.per, int) else 1 if self.static and self.per == "channel" else None

    @property
    def has_zero_point(self) -> bool:
        return not (self.symmetric and is_symmetric_by_default(self.elements))

    @property
    def whole_tensor(self) -> bool:
        return self.per == "tensor"

    @property
    def tile_rows(self) -> int:
        return self.rows

    @property
    def by_sample(self) -> bool:
        return self.per == "sample"

    @property
    def is_static(self) -> bool:
        return self.static

    def extremes(self, values: Floats) -> tuple[Floats, Floats]:
        """The lowest and highest value under each scale, widened to hold zero."""
        if self.whole_tensor:
            return values.min(initial=0).reshape(1), values.max(initial=0).reshape(1)
        if self.by_sample:
            within = tuple(range(min(1, values.ndim - 1), values.ndim))
            return values.min(within, initial=0, keepdims=True), values.max(within, initial=0, keepdims=True)
        blocks = self.blocks(values)
        axes = (*range(values.ndim - 1), -1) if self.static else -1
        lowest, highest = blocks.min(axis=axes, initial=0), blocks.max(axis=axes, initial=0)
        if self.rows == 1 or values.ndim == 1:
            return lowest, highest
        rows = np.arange(values.shape[-2])
        lowest, highest = (
            extreme.reduceat(ends, rows[:: self.rows], -2).take(rows // self.rows, -2)
            for extreme, ends in ((np.minimum, lowest), (np.maximum, highest))
        )
        return lowest, highest

    def choose_scaling(self, values: Floats) -> Scaling:
        return self.scaling_for(*self.extremes(values))

    def scaling_for(self, lowest: Floats, highest: Floats) -> Scaling:
        """The scale and zero point that cover a range. Zero is always exact, since a zero point lies on the grid."""
        grid = self.elements
        if not self.symmetric:
            scale = self.kept_scale((highest - lowest) / np.float32(grid.highest - grid.lowest))
            zero_point = grid.quantize_scaled(-lowest, Scaling(scale, np.full_like(scale, grid.lowest)), 0)
            return Scaling(scale, zero_point)
        middle = (grid.highest + 1) // 2 if self.has_zero_point else 0
        scale = self.kept_scale(np.maximum(highest, -lowest) / np.float32(grid.highest - middle))
        return Scaling(scale, np.full_like(scale, middle) if middle else None)

    def kept_scale(self, scale: Floats) -> Floats:
        """The scale as stored: rounded to its grid, and never zero. An infinite range makes its whole block NaN."""
        least = max(SMALLEST_SCALE, self.scales.from_bits(np.ones(1, np.uint8))[0])
        kept = self.scales.round(np.clip(scale, least, self.scales.highest))
        return np.where(np.isfinite(scale), kept, np.float32(np.nan))


@dataclass(frozen=True, repr=False)
class NvFloat4(Scaled):
    """NVIDIA's NVFP4. Its scales are E4M3 times a second scale, which it finds from each tensor unless given one."""

    elements: Grid = E2M1
    per: str | int = 16
    scales: Grid = ScaledE4M3()  # noqa: RUF009
    is_bound: bool = False

    def __str__(self) -> str:
        return "nvfp4"

    @property
    def has_second_scale(self) -> bool:
        return True

    def second_scale_for(self, absmax: float) -> float:
        """The one with which the largest block's scale is E4M3's largest number."""
        least = SMALLEST_SCALE / ScaledE4M3.least_normal
        return float(np.maximum(np.float32(absmax) / np.float32(E4M3.highest * E2M1.highest), least))

    def with_second_scale(self, second_scale: float) -> NvFloat4:
        return replace(self, scales=ScaledE4M3(second_scale), is_bound=True)

    def scaling_for(self, lowest: Floats, highest: Floats) -> Scaling:
        if self.is_bound:
            return super().scaling_for(lowest, highest)
        absmax = np.maximum(highest, -lowest).max(initial=0)
        return self.with_second_scale(self.second_scale_for(absmax)).scaling_for(lowest, highest)


NVFP4 = NvFloat4()


def is_symmetric_by_default(grid: Grid) -> bool:
    return grid.lowest < 0 or not grid.is_uniform
