"""Convolutions and pools in PyTorch, which has its channels first and the same padding on both sides."""

from __future__ import annotations

import math
from typing import Any

from octavo.interop.pytorch.fx.table import Ref, Table

_F = "torch.nn.functional"


def channels_first(table: Table, x: Ref, rank: int) -> Ref:
    return table.call("torch.permute", x, (0, rank - 1, *range(1, rank - 1)))


def channels_last(table: Table, x: Ref, rank: int) -> Ref:
    return table.call("torch.permute", x, (0, *range(2, rank), 1))


def _padded(table: Table, x: Ref, fill: float, window: dict[str, Any], most: float) -> tuple[Ref, tuple[int, ...]]:
    """The operand, and the padding that is left to the operator, which takes at `most` that share of its kernel."""
    before, after = window["before"], window["after"]
    if before == after and all(amount <= size * most for amount, size in zip(before, window["kernel"], strict=True)):
        return x, before
    amounts = [amount for pair in reversed(list(zip(before, after, strict=True))) for amount in pair]
    return table.call(f"{_F}.pad", x, amounts, value=fill), (0,) * len(before)


def convolve(table: Table, x: Ref, filters: Ref, bias: Any, *, groups: int, **window: Any) -> Ref:
    """A convolution of operands that are in PyTorch's layout already."""
    x, padding = _padded(table, x, 0.0, window, math.inf)
    settings = window["stride"], padding, window["dilation"], groups
    return table.call(f"{_F}.conv{len(padding)}d", x, filters, bias, *settings, name="_output")


def conv(table: Table, x: Ref, weight: Ref, bias: Ref | None, **attrs: Any) -> Ref:
    rank = len(attrs["kernel"]) + 2
    filters = channels_first(table, table.call("torch.unflatten", weight, 1, (*attrs["kernel"], -1)), rank)
    return channels_last(table, convolve(table, channels_first(table, x, rank), filters, bias, **attrs), rank)


def pool(table: Table, x: Ref, *, reduction: str, **window: Any) -> Ref:
    kernel, stride, axes = window["kernel"], window["stride"], len(window["kernel"])
    fill = -math.inf if reduction == "max" else 0.0
    x, padding = _padded(table, channels_first(table, x, axes + 2), fill, window, 0.5)
    if reduction == "max":
        x = table.call(f"{_F}.max_pool{axes}d", x, kernel, stride, padding, window["dilation"])
    else:
        x = table.call("torch.mul", table.call(f"{_F}.avg_pool{axes}d", x, kernel, stride, padding), math.prod(kernel))
    return channels_last(table, x, axes + 2)
