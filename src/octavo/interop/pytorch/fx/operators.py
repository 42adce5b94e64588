"""Defines the `octavo` operators that FX rows call. Each is made of PyTorch's own, so it runs on any device.

Gradients are straight-through: rounding counts as the identity, except beyond the ends of a fixed range.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from octavo.formats import SAME, Grid, NvFloat4, parse_format
from octavo.graph.ops.elementwise import COARSE_CURVES
from octavo.interop.pytorch.fx.rounding import quantize_scaled, round_trip


class _StraightThrough(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(exact: Tensor, rounded: Tensor) -> Tensor:
        return rounded.detach()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


def straight_through(exact: Tensor, rounded: Tensor) -> Tensor:
    """The `rounded` values, whose gradient also goes to the `exact` ones."""
    return _StraightThrough.apply(exact, rounded) if exact.requires_grad else rounded


def _for_each_value(part: Tensor, x: Tensor) -> Tensor:
    """Repeats a scale or zero point that has one entry for each equal block along the last axis."""
    in_blocks = part.ndim and 1 < part.shape[-1] < x.shape[-1]
    return (part.repeat_interleave(x.shape[-1] // part.shape[-1], dim=-1) if in_blocks else part).float()


def _quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor, format: str, axis: int = -1, second_scale: float = 0.0
) -> Tensor:
    """Rounds to the format's elements. If it finds its scales at each call, they come multiplied by those."""
    parsed, x = parse_format(format), x.float()
    scales, zero_points = _for_each_value(scale, x), _for_each_value(zero_point, x)
    scales = torch.where(scales == 0, math.inf, scales)
    steps = torch.addcdiv(zero_points, x, scales)
    if not (isinstance(parsed, Grid) or parsed.is_static or scale.ndim):
        parsed = parsed.with_second_scale(second_scale) if second_scale and isinstance(parsed, NvFloat4) else parsed
        return straight_through(steps, round_trip(parsed, steps.detach().movedim(axis, -1)).movedim(-1, axis))
    grid = parsed.grid
    if steps.requires_grad and grid != SAME and getattr(grid, "clamps", True):
        slack = 2.0 ** -getattr(grid, "fraction", 0) / 2 if grid.is_uniform else grid.highest / 1024
        steps = steps.clamp(grid.lowest - slack, grid.highest + slack) if grid.highest < 1e38 else steps
    return straight_through(steps, quantize_scaled(grid, x.detach(), scales.detach(), zero_points.detach()))


def _dequantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return ((x - _for_each_value(zero_point, x)) * _for_each_value(scale, x)).contiguous()


def _coarse(x: Tensor, function: str) -> Tensor:
    end, power, (first, *others) = COARSE_CURVES[function]
    below = -x.float().abs()
    inside = below.clamp(min=end)
    root = torch.full_like(inside, first)
    for coefficient in others:
        root = root * inside + coefficient
    return x.relu() + torch.where(below <= end, 0, inside * root**power)


def _given_or(x: Tensor | None, otherwise: Tensor) -> Tensor:
    return (otherwise if x is None else x.to(otherwise.dtype)).clone()


_LIBRARY = torch.library.Library("octavo", "FRAGMENT")
for _function, _schema in (
    (_quantize, "quantize(Tensor x, Tensor scale, Tensor zero_point, str format, int axis=-1, float second_scale=0.)"),
    (_dequantize, "dequantize(Tensor x, Tensor scale, Tensor zero_point)"),
    (_coarse, "coarse(Tensor x, str function)"),
    (_given_or, "given_or(Tensor? x, Tensor otherwise)"),
):
    _LIBRARY.impl(_LIBRARY.define(f"{_schema} -> Tensor"), _function, "CompositeImplicitAutograd")

NAMESPACE = torch.ops.octavo
