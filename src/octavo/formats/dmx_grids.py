"""The fixed-point and float grids of d-Matrix's dmx-compressor. Its floats are not IEEE's or OCP's.

A rounding is a letter: Nearest, Up, Down or Stochastic.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.formats.format import Bits, Floats, Grid, Seed, exponent_of, sign_extended, twos_complement


def flag(letter: str, on: bool) -> str:
    return letter if on else "_"


def to_whole(steps: NDArray[Any], rounding: str, seed: Seed) -> NDArray[Any]:
    if rounding == "S":
        return np.floor(steps + np.random.default_rng(seed).random(steps.shape))
    return {"N": np.rint, "U": np.ceil, "D": np.floor}[rounding](steps)


@dataclass(frozen=True, repr=False)
class FixedPoint(Grid):
    """Fixed point, `XP`. Without `clamps` it has no limit, and `width` and `symmetric` do nothing."""

    width: int
    fraction: int
    clamps: bool = True
    symmetric: bool = True
    rounding: str = "N"
    is_uniform = True

    def __str__(self) -> str:
        flags = flag("C", self.clamps) + flag("S", self.symmetric) + self.rounding
        return f"XP[{self.width},{f'{self.fraction:+}' if self.fraction else 0}]({flags})"

    @property
    def bits(self) -> int:
        return self.width

    @property
    def highest(self) -> float:
        return (2.0 ** (self.width - 1) - 1) * 2.0**-self.fraction

    @property
    def lowest(self) -> float:
        return (self.symmetric - 2.0 ** (self.width - 1)) * 2.0**-self.fraction

    @property
    def is_stochastic(self) -> bool:
        return self.rounding == "S"

    def round(self, values: Floats, seed: Seed = 0) -> Floats:
        steps = np.ldexp(values, self.fraction)
        if self.rounding == "N":  # dmx adds the half in float32, which can lose a bit
            steps = (steps + np.float32(0.5)).astype(np.float64) - 0.5
        rounded = np.ldexp(to_whole(steps, self.rounding, seed), -self.fraction).astype(np.float32)
        return np.clip(rounded, self.lowest, self.highest) if self.clamps else rounded

    def to_bits(self, elements: Floats) -> Bits:
        return twos_complement(np.ldexp(elements, self.fraction), self.width)

    def from_bits(self, bits: Bits) -> Floats:
        return np.ldexp(sign_extended(bits, self.width).astype(np.float32), -self.fraction)


@dataclass(frozen=True, repr=False)
class DmxFloat(Grid):
    """dmx's float, `FP`. Its limit ignores the bias, and below 8 exponent bits it has no codes for infinity or NaN."""

    signed: bool
    exponent: int
    mantissa: int
    bias: int
    flushes: bool = False
    rounding: str = "N"

    def __str__(self) -> str:
        fields = f"{self.signed:d}|{self.exponent}|{self.mantissa},{self.bias}"
        return f"FP[{fields}]({flag('F', self.flushes)}{self.rounding})"

    @property
    def bits(self) -> int:
        return self.signed + self.exponent + self.mantissa

    @property
    def highest(self) -> float:
        return (2 - 2.0**-self.mantissa) * 2.0 ** min(2 ** (self.exponent - 1), 127)

    @property
    def lowest(self) -> float:
        return -self.highest if self.signed else 0.0

    @property
    def is_stochastic(self) -> bool:
        return self.rounding == "S"

    def round(self, values: Floats, seed: Seed = 0) -> Floats:
        magnitude, least_normal = np.abs(values), np.float32(2.0 ** (1 - self.bias))
        result = self._round_normal(magnitude, seed)
        if self.exponent < 8:
            result = np.fmin(result, np.float32(self.highest))
        small: Any = np.float32(0)
        if not self.flushes:
            step = 2.0 ** (1 - self.bias - self.mantissa)
            raised = (magnitude + least_normal).astype(np.float64)
            small = (to_whole(raised / step, self.rounding, seed) * step - float(least_normal)).astype(np.float32)
        result = np.where(magnitude < least_normal, small, result)
        return np.copysign(result, values) if self.signed else result

    def _round_normal(self, magnitude: Floats, seed: Seed) -> Floats:
        """Rounds on float32's bits, so with no mantissa a tie goes to the even exponent field, as in dmx."""
        dropped = 23 - self.mantissa
        if not dropped:
            return magnitude
        bits = magnitude.view(np.uint32)
        if self.is_stochastic:
            carry = np.random.default_rng(seed).integers(1 << dropped, size=bits.shape, dtype=np.uint32)
        else:
            carry = (bits >> dropped & 1) + np.uint32((1 << (dropped - 1)) - 1)
        return np.where(np.isnan(magnitude), magnitude, ((bits + carry) >> dropped << dropped).view(np.float32))

    def to_bits(self, elements: Floats) -> Bits:
        magnitude = np.abs(elements, dtype=np.float64)
        power = np.where(magnitude == 0, 1 - self.bias, np.maximum(exponent_of(magnitude), 1 - self.bias))
        # A normal number's leading one carries into the exponent field.
        unsigned = ((power + self.bias - 1) << self.mantissa) + np.ldexp(magnitude, self.mantissa - power)
        sign = (np.signbit(elements) & self.signed).astype(np.int64) << (self.bits - 1)
        return twos_complement(unsigned.astype(np.int64) | sign, self.bits)

    def from_bits(self, bits: Bits) -> Floats:
        wide = bits.astype(np.int64)
        field, fraction = wide >> self.mantissa & ((1 << self.exponent) - 1), wide & ((1 << self.mantissa) - 1)
        whole = fraction + (field > 0) * 2.0**self.mantissa
        with np.errstate(over="ignore"):
            magnitude = np.ldexp(whole, np.maximum(field, 1) - self.bias - self.mantissa).astype(np.float32)
        return np.where(wide >> (self.exponent + self.mantissa), -magnitude, magnitude)


@dataclass(frozen=True, repr=False)
class LoneBlockFloat(DmxFloat):
    """`BFP` with blocks of one, which is a float that keeps its own spelling."""

    symmetric: bool = True

    def __str__(self) -> str:
        return f"BFP[{self.mantissa + 2}|8]{{1}}({flag('S', self.symmetric)}{self.rounding})"
