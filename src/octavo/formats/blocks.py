"""Block formats, whose scales follow by rule from each block's absmax: OCP's MX, and dmx's BFP, SBFP and MXFP."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.formats.dmx_grids import DmxFloat, FixedPoint, flag, to_whole
from octavo.formats.format import Floats, Format, Grid, Scaling, Seed, exponent_of
from octavo.formats.standard import E8M0, OCP_FLOATS, StandardFloat

MX_BLOCK = 32


@dataclass(frozen=True, repr=False)
class _Blocked(Format):
    length: int

    @property
    def block(self) -> int:
        return self.length

    @property
    def scale_grid(self) -> Grid:
        return E8M0

    @abstractmethod
    def scale_for(self, absmax: Floats) -> NDArray[Any]: ...

    def choose_scaling(self, values: Floats) -> Scaling:
        """A scale from each block's absmax. One infinity or NaN makes its whole block NaN."""
        absmax = np.abs(self.blocks(values)).max(axis=-1)
        finite = np.isfinite(absmax)
        return Scaling(np.where(finite, self.scale_for(np.where(finite, absmax, 0)), np.nan))


@dataclass(frozen=True, repr=False)
class MxInteger(FixedPoint):
    """The fixed-point elements of MXINT and BFP. They round exactly, where dmx's fixed point rounds twice."""

    def round(self, values: Floats, seed: Seed = 0) -> Floats:
        return np.clip(np.ldexp(np.rint(np.ldexp(values, self.fraction)), -self.fraction), self.lowest, self.highest)


@dataclass(frozen=True, repr=False)
class Microscaled(_Blocked):
    """OCP's MX, by the standard's reference conversion. `elements` is None for MXINT8."""

    elements: StandardFloat | None

    def __str__(self) -> str:
        name = "mxint8" if self.elements is None else self.elements.name.replace("float", "mxfp")
        return name if self.length == MX_BLOCK else f"{name}:group{self.length}"

    @property
    def grid(self) -> Grid:
        return self.elements or MxInteger(8, 6)

    def scale_for(self, absmax: Floats) -> Floats:
        exponent = exponent_of(absmax) - exponent_of(np.asarray(self.grid.highest))
        return np.ldexp(np.float32(1), np.clip(exponent, -127, 127))

    def regrouped(self, length: int) -> Format:
        return Microscaled(length, self.elements)


MX_FORMATS = {str(mx): mx for mx in (Microscaled(MX_BLOCK, elements) for elements in (*OCP_FLOATS, None))}
MX_FORMATS |= {name[:5]: MX_FORMATS[name] for name in ("mxfp8_e4m3", "mxfp6_e2m3", "mxfp4_e2m1")}


@dataclass(frozen=True, repr=False)
class BlockFloat(_Blocked):
    """Block floating point, spelled `BFP` or `MXINT`. The scale is the absmax's power of two."""

    width: int
    symmetric: bool = True
    rounding: str = "N"
    spelled_mxint: bool = False

    def __str__(self) -> str:
        if self.spelled_mxint:
            return f"MXINT{self.width}{{{self.length}}}"
        return f"BFP[{self.width}|8]{{{self.length}}}({flag('S', self.symmetric)}{self.rounding})"

    @property
    def grid(self) -> Grid:
        return MxInteger(self.width, self.width - 2, True, self.symmetric, self.rounding)

    def scale_for(self, absmax: Floats) -> Floats:
        return np.ldexp(np.float32(1), exponent_of(absmax))

    def quantize_blocks(self, blocks: Floats, scaling: Scaling, seed: Seed) -> Floats:
        exact, limit = blocks / scaling.scale, 2.0 ** (self.width - 1) - 1
        # dmx aligns by adding 6 in float32. That rounds to 2^-21, which the widest elements are finer than.
        aligned = (exact + np.float32(6)) - np.float32(6) if self.width < 23 else exact
        steps = np.ldexp(aligned, self.width - 2)
        if self.rounding == "U":  # moves exact values too, except in a block of zeros
            whole = np.floor(steps) + blocks.any(axis=-1, keepdims=True)
        else:
            whole = to_whole(steps, self.rounding, seed)
        whole = np.clip(whole, -limit, limit)
        if not self.symmetric:
            whole = whole - ((whole == -limit) & (np.ldexp(exact, self.width - 2) <= np.float64(-limit - 0.5)))
        return np.ldexp(whole, 2 - self.width).astype(np.float32)


@dataclass(frozen=True, repr=False)
class ScaledBlockFloat(_Blocked):
    """Scaled block floating point, `SBFP`. It quantizes by the exact scale, and dequantizes by the rounded one."""

    elements: FixedPoint
    scales: DmxFloat

    def __str__(self) -> str:
        return f"SBFP<{self.elements}><{self.scales}>{{{self.length}}}"

    @property
    def grid(self) -> Grid:
        return self.elements

    @property
    def scale_grid(self) -> Grid:
        return self.scales

    def scale_for(self, absmax: Floats) -> Floats:
        return absmax / np.float32(self.elements.highest)

    def quantize_blocks(self, blocks: Floats, scaling: Scaling, seed: Seed) -> Floats:
        return np.where(scaling.scale == 0, np.float32(0), super().quantize_blocks(blocks, scaling, seed))

    def as_kept(self, scaling: Scaling | None) -> Scaling | None:
        return scaling and Scaling(self.scales.round(scaling.scale))


@dataclass(frozen=True, repr=False)
class DmxMicroscaled(_Blocked):
    """dmx's `MXFP`, whose E4M3 and E5M2 differ from OCP's, and whose scale has no limit."""

    exponent: int
    mantissa: int

    def __str__(self) -> str:
        return f"MXFP{self.grid.bits}[E{self.exponent}M{self.mantissa}]{{{self.length}}}"

    @property
    def grid(self) -> Grid:
        return DmxFloat(True, self.exponent, self.mantissa, 2 ** (self.exponent - 1) - 1)

    def scale_for(self, absmax: Floats) -> NDArray[np.float64]:
        # Through a float32 logarithm, so a magnitude just under a power of two counts as that power.
        logarithm = np.log2(np.where(absmax == 0, 1, absmax), dtype=np.float64).astype(np.float32)
        return np.ldexp(1.0, np.floor(logarithm).astype(np.int32) - 2 ** (self.exponent - 1))
