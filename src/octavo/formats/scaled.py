"""Any grid with a scale that is fitted to the values' range: for a tensor, a channel, a token or a group."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from octavo.formats.format import SAME, Floats, Format, Grid, Scaling

SMALLEST_SCALE = np.finfo(np.float32).tiny


@dataclass(frozen=True, repr=False)
class Scaled(Format):
    """Absmax (symmetric) or min-max (asymmetric) quantization to a grid.

    `per` is "tensor", "sample", a group's length, or "channel" or "token" for each vector along the last axis.
    That axis is the one that a GEMM sums over, so the others are a weight's channels or an activation's tokens.
    A static scale cannot depend on the token, so there "channel" means each place along the last axis.
    """

    elements: Grid
    per: str | int
    symmetric: bool = True
    static: bool = False
    scales: Grid = SAME

    def __str__(self) -> str:
        parts = [str(self.elements), self.per if isinstance(self.per, str) else f"group{self.per}"]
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
        return blocks.min(axis=axes, initial=0), blocks.max(axis=axes, initial=0)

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


def is_symmetric_by_default(grid: Grid) -> bool:
    return grid.lowest < 0 or not grid.is_uniform
