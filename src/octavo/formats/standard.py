"""The grids of the standards: integers, IEEE's and OCP's small floats, NF4, and the scales of MX and NVFP4."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.formats.format import Bits, Floats, Grid, Scaling, Seed, exponent_of, sign_extended, twos_complement

MOST_INTEGER_BITS = 24  # what a float32 holds exactly


@dataclass(frozen=True, repr=False)
class Integer(Grid):
    width: int
    signed: bool = True
    is_uniform = True

    def __str__(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.width}"

    @property
    def bits(self) -> int:
        return self.width

    @property
    def highest(self) -> int:
        return (1 << (self.width - self.signed)) - 1

    @property
    def lowest(self) -> int:
        return -self.highest - 1 if self.signed else 0

    def round(self, values: Floats, seed: Seed = 0) -> Floats:
        return np.clip(np.rint(values), self.lowest, self.highest)

    def quantize_scaled(self, values: Floats, scaling: Scaling, seed: Seed) -> Floats:
        """Like the kernels and PyTorch, this multiplies by the reciprocal, and adds the zero point after rounding."""
        steps = np.rint(values * (1 / scaling.scale))
        return np.clip(steps if scaling.zero_point is None else steps + scaling.zero_point, self.lowest, self.highest)

    def to_bits(self, elements: Floats) -> Bits:
        return twos_complement(elements, self.width)

    def from_bits(self, bits: Bits) -> Floats:
        return (sign_extended(bits, self.width) if self.signed else bits).astype(np.float32)


@dataclass(frozen=True, repr=False)
class StandardFloat(Grid):
    """An IEEE or OCP float. OCP's saturate, and the 16-bit ones overflow to infinity. NaN stays NaN in all."""

    name: str
    dtype_name: str

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def facts(self) -> Any:
        import ml_dtypes  # imported late: it takes half a second, and the bases load without it

        return ml_dtypes.finfo(np.dtype(getattr(ml_dtypes, self.dtype_name, self.dtype_name)))

    @property
    def bits(self) -> int:
        return 16 if self.name.endswith("16") else int(self.facts.bits)

    @property
    def highest(self) -> float:
        return float(self.facts.max)

    @property
    def saturates(self) -> bool:
        return self.bits < 16

    def round(self, values: Floats, seed: Seed = 0) -> Floats:
        within = np.clip(values, -self.highest, self.highest) if self.saturates else values
        return np.where(np.isnan(values), values, within.astype(self.facts.dtype).astype(np.float32))

    def to_bits(self, elements: Floats) -> Bits:
        return elements.astype(self.facts.dtype).view(f"u{self.facts.dtype.itemsize}")

    def from_bits(self, bits: Bits) -> Floats:
        if self == BFLOAT16:  # the upper half of a float32, and the grid of the bases' scales
            return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return bits.astype(f"u{self.facts.dtype.itemsize}").view(self.facts.dtype).astype(np.float32)


FLOAT16 = StandardFloat("float16", "float16")
BFLOAT16 = StandardFloat("bfloat16", "bfloat16")
OCP_FLOATS = (
    StandardFloat("float8_e4m3", "float8_e4m3fn"),
    StandardFloat("float8_e5m2", "float8_e5m2"),
    StandardFloat("float6_e2m3", "float6_e2m3fn"),
    StandardFloat("float6_e3m2", "float6_e3m2fn"),
    StandardFloat("float4_e2m1", "float4_e2m1fn"),
)


@dataclass(frozen=True, repr=False)
class PowerOfTwo(Grid):
    """OCP's E8M0. It only ever holds scales."""

    bits = 8
    highest = 2.0**127
    lowest = 2.0**-127

    def __str__(self) -> str:
        return "e8m0"

    def round(self, values: Floats, seed: Seed = 0) -> Floats:
        return self.from_bits(self.to_bits(values))

    def to_bits(self, elements: Floats) -> Bits:
        return np.where(np.isfinite(elements), np.clip(exponent_of(elements) + 127, 0, 254), 255).astype(np.uint8)

    def from_bits(self, bits: Bits) -> Floats:
        return np.where(bits == 255, np.nan, np.ldexp(1.0, bits.astype(np.int32) - 127)).astype(np.float32)


E8M0 = PowerOfTwo()
E4M3, E2M1 = OCP_FLOATS[0], OCP_FLOATS[-1]


@dataclass(frozen=True, repr=False)
class NormalFloat(Grid):
    """QLoRA's NF4 (Dettmers and others, 2023): 16 quantiles of a normal distribution, to torchao's four decimals."""

    bits, highest, usual_group = 4, 1.0, 64
    numbers = np.array(
        [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1],  # noqa: E501
        np.float32,
    )  # fmt: skip
    borders = (numbers[:-1] + numbers[1:]) / 2

    def __str__(self) -> str:
        return "nf4"

    def round(self, values: Floats, seed: Seed = 0) -> Floats:
        return np.where(np.isnan(values), values, self.from_bits(self.to_bits(values)))

    def to_bits(self, elements: Floats) -> Bits:
        return np.searchsorted(self.borders, elements).astype(np.uint8)

    def from_bits(self, bits: Bits) -> Floats:
        return self.numbers[bits]


NF4 = NormalFloat()


@dataclass(frozen=True, repr=False)
class ScaledE4M3(Grid):
    """The grid of NVFP4's scales: E4M3's normal numbers times a second scale, which each tensor has one of."""

    second_scale: float = 1.0
    bits, least_normal = 8, 2.0**-6

    def __str__(self) -> str:
        return f"{E4M3} times a second scale"

    @property
    def highest(self) -> float:
        return E4M3.highest * self.second_scale

    def round(self, values: Floats, seed: Seed = 0) -> Floats:
        second = np.float32(self.second_scale)
        return E4M3.round(np.maximum(values / second, np.float32(self.least_normal))) * second

    def to_bits(self, elements: Floats) -> Bits:
        return E4M3.to_bits(E4M3.round(elements / np.float32(self.second_scale)))

    def from_bits(self, bits: Bits) -> Floats:
        return E4M3.from_bits(bits) * np.float32(self.second_scale)
