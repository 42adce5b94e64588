"""Integer formats with one scale for each vector along the last axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.errors import unknown

Floats = NDArray[np.float32]

SMALLEST_SCALE = np.finfo(np.float32).tiny


@dataclass(frozen=True)
class Format:
    """A signed format is symmetric. An unsigned one has an integer zero point, so that zero stays exact.

    The last axis is the one that a product sums over. `per` names what the others are: a weight's output
    channels, or an activation's tokens.
    """

    bits: int
    signed: bool
    per: str

    def __str__(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.bits}:{self.per}"

    @property
    def highest(self) -> int:
        return (1 << (self.bits - self.signed)) - 1

    @property
    def lowest(self) -> int:
        return -self.highest if self.signed else 0

    def choose_scale(self, values: Floats) -> tuple[Floats, Floats]:
        """The scale and zero point that cover each vector's range, with the last axis kept."""
        above = values.max(axis=-1, keepdims=True, initial=0)
        below = -values.min(axis=-1, keepdims=True, initial=0)
        extent = np.maximum(above, below) if self.signed else above + below
        scale = np.maximum(extent / np.float32(self.highest), SMALLEST_SCALE)
        return scale, np.zeros_like(scale) if self.signed else np.rint(below * (1 / scale))

    def encode(self, values: Floats, scale: Floats, zero_point: Floats | float = 0) -> Floats:
        """The codes, as floats. Like the kernels and PyTorch, this multiplies by the scale's reciprocal."""
        return np.clip(np.rint(values * (1 / scale)) + zero_point, self.lowest, self.highest)

    def decode(self, codes: NDArray[Any], scale: Floats, zero_point: Floats | float = 0) -> Floats:
        return (codes.astype(np.float32) - zero_point) * scale

    def round_trip(self, values: Floats) -> Floats:
        """The values after a cast with scales of their own."""
        scale, zero_point = self.choose_scale(values)
        return self.decode(self.encode(values, scale, zero_point), scale, zero_point)


INT8_CHANNEL = Format(8, True, "channel")
INT8_TOKEN = Format(8, True, "token")
UINT8_TOKEN = Format(8, False, "token")

_BY_NAME = {str(known): known for known in (INT8_CHANNEL, INT8_TOKEN, UINT8_TOKEN)}


def parse_format(text: str) -> Format:
    if text not in _BY_NAME:
        raise unknown("number format", text, _BY_NAME)
    return _BY_NAME[text]
