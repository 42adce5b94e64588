"""The number formats in PyTorch's own operators, so that casts run on any device. Nothing here has a gradient.

`formats` defines the results. Each function gives the same numbers as the method there that it is named for.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
from torch import Tensor

from octavo.formats import Format, Grid, Integer, NvFloat4, Scaled
from octavo.formats.blocks import BlockFloat, DmxMicroscaled, Microscaled, MxInteger, ScaledBlockFloat
from octavo.formats.dmx_grids import DmxFloat, FixedPoint
from octavo.formats.format import Float32
from octavo.formats.scaled import SMALLEST_SCALE
from octavo.formats.standard import E4M3, NormalFloat, ScaledE4M3, StandardFloat

_EXPONENT_BITS = 0x7F800000


def _whole(steps: Tensor, rounding: str) -> Tensor:
    if rounding == "S":  # NumPy's draws, as a compiled model has
        return (steps + steps.new_tensor(np.random.default_rng(0).random(steps.shape), dtype=torch.float64)).floor()
    return {"N": torch.round, "U": torch.ceil, "D": torch.floor}[rounding](steps)


def _exponent_of(values: Tensor) -> Tensor:
    return torch.where(values == 0, 0, torch.frexp(values).exponent - 1)


def _power_of_two(exponent: Tensor) -> Tensor:
    return torch.exp2(exponent.float())


@functools.singledispatch
def rounded(grid: Grid, values: Tensor) -> Tensor:
    """As `Grid.round`."""
    raise NotImplementedError(f"{grid} has no rounding in PyTorch")


@rounded.register
def _(grid: Float32, values: Tensor) -> Tensor:
    return values


@rounded.register
def _(grid: Integer, values: Tensor) -> Tensor:
    return values.round().clamp_(grid.lowest, grid.highest)


@rounded.register
def _(grid: StandardFloat, values: Tensor) -> Tensor:
    if not grid.saturates:
        return values.to(getattr(torch, grid.dtype_name)).float()
    values = values.clamp(-grid.highest, grid.highest)
    power = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    step = power.clamp(min=float(grid.facts.smallest_normal)) * float(grid.facts.eps)
    return (values / step).round() * step


@rounded.register
def _(grid: NormalFloat, values: Tensor) -> Tensor:
    places = torch.bucketize(values.contiguous(), values.new_tensor(grid.borders))
    return torch.where(values.isnan(), values, values.new_tensor(grid.numbers)[places])


@rounded.register
def _(grid: ScaledE4M3, values: Tensor) -> Tensor:
    return _twice_scaled(values, values.new_tensor(grid.second_scale))


def _twice_scaled(scales: Tensor, second_scale: Tensor) -> Tensor:
    return rounded(E4M3, (scales / second_scale).clamp(min=ScaledE4M3.least_normal)) * second_scale


@rounded.register
def _(grid: FixedPoint, values: Tensor) -> Tensor:
    steps, is_exact = values * 2.0**grid.fraction, isinstance(grid, MxInteger)
    if grid.rounding == "N" and not is_exact:
        steps = (steps + 0.5).double() - 0.5
    result = (_whole(steps, "N" if is_exact else grid.rounding) * 2.0**-grid.fraction).float()
    return result.clamp(grid.lowest, grid.highest) if grid.clamps else result


@rounded.register
def _(grid: DmxFloat, values: Tensor) -> Tensor:
    result = magnitude = values.abs()
    least_normal, small = 2.0 ** (1 - grid.bias), torch.zeros_like(values)
    if dropped := 23 - grid.mantissa:
        bits = magnitude.view(torch.int32)
        if grid.is_stochastic:
            drawn = np.random.default_rng(0).integers(1 << dropped, size=bits.shape, dtype=np.uint32)
            carry = bits.new_tensor(drawn.astype(np.int32))
        else:
            carry = (bits >> dropped & 1) + ((1 << (dropped - 1)) - 1)
        result = torch.where(magnitude.isnan(), magnitude, ((bits + carry) >> dropped << dropped).view(torch.float32))
    if grid.exponent < 8:
        result = torch.fmin(result, values.new_tensor(grid.highest))
    if not grid.flushes:
        step = least_normal * 2.0**-grid.mantissa
        small = (_whole((magnitude + least_normal).double() / step, grid.rounding) * step - least_normal).float()
    result = torch.where(magnitude < least_normal, small, result)
    return result.copysign(values) if grid.signed else result


def quantize_scaled(grid: Grid, values: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    if isinstance(grid, Integer):
        steps = (values * (1 / scale)).round_()
        return (steps if zero_point is None else steps.add_(zero_point)).clamp_(grid.lowest, grid.highest)
    scaled = (values / scale).float()
    return rounded(grid, scaled if zero_point is None else scaled + zero_point)


def blocks_of(format: Format, values: Tensor) -> Tensor:
    """As `Format.blocks`."""
    length = values.shape[-1]
    if format.block is None or format.block >= length:
        return values[..., None, :]
    short = -length % format.block
    return (torch.nn.functional.pad(values, (0, short)) if short else values).unflatten(-1, (-1, format.block))


def joined(blocks: Tensor, length: int) -> Tensor:
    """The inverse of `blocks_of`."""
    return blocks.flatten(-2)[..., :length]


def kept_scale(format: Scaled, scale: Tensor) -> Tensor:
    least = max(SMALLEST_SCALE, format.scales.from_bits(np.ones(1, np.uint8))[0])
    kept = rounded(format.scales, scale.clamp(float(least), format.scales.highest))
    return torch.where(scale.isfinite(), kept, math.nan)


def _extremes(format: Scaled, blocks: Tensor) -> tuple[Tensor, Tensor]:
    axes = list(range(blocks.ndim))
    if format.by_sample and blocks.ndim > 2:
        axes.remove(0)
    elif not (format.whole_tensor or format.by_sample):
        axes = [*axes[:-2], -1] if format.static else [-1]

    def over_tiles(ends: Tensor) -> Tensor:
        if format.rows == 1 or ends.ndim < 3:
            return ends
        tiles = torch.nn.functional.pad(ends, (0, 0, 0, 0, 0, -ends.shape[-3] % format.rows))
        largest = tiles.unflatten(-3, (-1, format.rows)).amax(-3)
        return largest.repeat_interleave(format.rows, -3)[..., : ends.shape[-3], :, :]

    return -over_tiles(-blocks.amin(axes, True).clamp(max=0)), over_tiles(blocks.amax(axes, True).clamp(min=0))


def _fitted_scaling(format: Scaled, blocks: Tensor) -> tuple[Tensor, Tensor | None]:
    grid, (lowest, highest) = format.grid, _extremes(format, blocks)
    if not format.symmetric:
        scale = kept_scale(format, (highest - lowest) / (grid.highest - grid.lowest))
        return scale, quantize_scaled(grid, -lowest, scale, torch.full_like(scale, grid.lowest))
    middle, absmax = (grid.highest + 1) // 2 if format.has_zero_point else 0, torch.maximum(highest, -lowest)
    scale = absmax / (grid.highest - middle)
    if isinstance(format, NvFloat4) and not format.is_bound:
        least = float(SMALLEST_SCALE) / ScaledE4M3.least_normal
        return _twice_scaled(scale, (absmax.max() / (E4M3.highest * grid.highest)).clamp(min=least)), None
    return kept_scale(format, scale), torch.full_like(scale, middle) if middle else None


def _block_scale(format: Format, absmax: Tensor) -> Tensor:
    """As `scale_for`, of the formats in `formats.blocks`."""
    if isinstance(format, Microscaled):
        return _power_of_two((_exponent_of(absmax) - math.frexp(format.grid.highest)[1] + 1).clamp(-127, 127))
    if isinstance(format, DmxMicroscaled):
        logarithm = torch.where(absmax == 0, 1, absmax).double().log2().float()
        return torch.exp2(logarithm.floor().double() - 2 ** (format.exponent - 1))
    return _power_of_two(_exponent_of(absmax)) if isinstance(format, BlockFloat) else absmax / format.grid.highest


def _block_floats(format: BlockFloat, blocks: Tensor, scale: Tensor) -> Tensor:
    """As `BlockFloat.quantize_blocks`."""
    exact, limit, per_unit = blocks / scale, 2.0 ** (format.width - 1) - 1, 2.0 ** (format.width - 2)
    steps = ((exact + 6) - 6 if format.width < 23 else exact) * per_unit
    whole = steps.floor() + blocks.any(-1, True) if format.rounding == "U" else _whole(steps, format.rounding)
    whole = whole.clamp(-limit, limit)
    if not format.symmetric:
        whole = whole - ((whole == -limit) & (exact.double() * per_unit <= -limit - 0.5)).float()
    return (whole / per_unit).float()


def round_trip(format: Format, values: Tensor) -> Tensor:
    """Quantizes and dequantizes, with the scales that the values choose."""
    if isinstance(format, Grid) or not values.numel():
        return rounded(format.grid, values)
    blocks = blocks_of(format, values)
    if isinstance(format, Scaled):
        scale, zero_point = _fitted_scaling(format, blocks)
        elements = quantize_scaled(format.grid, blocks, scale, zero_point)
        return joined((elements if zero_point is None else elements.sub_(zero_point)).mul_(scale), values.shape[-1])

    absmax = blocks.abs().amax(-1, True)
    scale = torch.where(absmax.isfinite(), _block_scale(format, absmax.nan_to_num(0, 0)), math.nan)
    if isinstance(format, BlockFloat):
        elements = _block_floats(format, blocks, scale)
    else:
        elements = quantize_scaled(format.grid, blocks, scale, None)
    if isinstance(format, ScaledBlockFloat):
        elements, scale = torch.where(scale == 0, 0, elements), rounded(format.scales, scale)
    return joined(elements * scale, values.shape[-1]).float()
