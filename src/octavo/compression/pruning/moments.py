"""Sums over the rows that a layer sees, in memory that does not depend on how many there are."""

from __future__ import annotations

import itertools

import torch

from octavo.compression.training.precision import rounded_factors
from octavo.graph.ir import Node, Trait
from octavo.quantization.second_order import damping

_BAND = 512  # columns. A symmetric product is computed in bands, and only above its diagonal


def multiplied(node: Node, x: torch.Tensor) -> torch.Tensor:
    """What a layer's matrix multiplies at each place of its result: the input there, or a convolution's window."""
    if not node.has(Trait.WINDOWED):
        return x
    window = node.attrs
    padding = [
        amount for pair in reversed(list(zip(window["before"], window["after"], strict=True))) for amount in pair
    ]
    x = torch.nn.functional.pad(x, [0, 0, *padding])
    for axis, (size, stride, gap) in enumerate(
        zip(window["kernel"], window["stride"], window["dilation"], strict=True)
    ):
        x = x.unfold(1 + axis, (size - 1) * gap + 1, stride)[..., ::gap]
    channels = 1 + len(window["kernel"])
    return x.movedim(channels, -1).flatten(channels)


class Gram:
    """The sum of each row's product with itself."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)

    @rounded_factors()
    def add(self, rows: torch.Tensor) -> None:
        for start, end in itertools.pairwise([*range(0, rows.shape[1], _BAND), rows.shape[1]]):
            self._upper[start:end, start:].addmm_(rows[:, start:end].T, rows[:, start:])

    def total(self) -> torch.Tensor:
        return self._upper.triu() + self._upper.triu(1).T


class Moments:
    """The mean and covariance of weighted rows, and their covariance with the results that they should give."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._gram, self._sums = Gram(width, device), torch.zeros(width, device=device)
        self._shift: torch.Tensor | None = None  # near the mean, so that float32 keeps small variances
        self._crossed: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._weight = self._squared_weight = 0.0

    def add(self, rows: torch.Tensor, shares: torch.Tensor | None = None, **results: torch.Tensor) -> None:
        if not len(rows):
            return
        shares = torch.ones(len(rows), device=rows.device) if shares is None else shares
        self._shift = rows.mean(0) if self._shift is None else self._shift
        roots = shares.sqrt()[:, None]
        scaled = (rows - self._shift).mul_(roots)
        self._gram.add(scaled)
        self._sums += roots[:, 0] @ scaled
        self._weight += float(shares.sum())
        self._squared_weight += float(shares.square().sum())
        for name, result in results.items():
            sums = shares @ result
            with rounded_factors():
                products = (result * roots).T @ scaled
            before = self._crossed.get(name)
            self._crossed[name] = (products, sums) if before is None else (before[0].add_(products), before[1] + sums)

    @property
    def count(self) -> float:
        """How many rows of equal weight would say as much."""
        return self._weight**2 / self._squared_weight if self._weight else 0.0

    @property
    def mean(self) -> torch.Tensor:
        return self._shift + self._sums / self._weight

    def covariance(self, is_centred: bool) -> torch.Tensor:
        """About the mean, which only a layer with a bias can make up for, or else about zero."""
        offset = self._sums / self._weight
        about_mean = self._gram.total().div_(self._weight).addr_(offset, offset, alpha=-1)
        return about_mean if is_centred else about_mean.addr_(self.mean, self.mean)

    def with_result(self, name: str, is_centred: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """A result's mean, and its covariance with the rows, as [outputs, inputs]."""
        products, mean = (total / self._weight for total in self._crossed[name])
        about_mean = products.addr_(mean, self._sums / self._weight, alpha=-1)
        return mean, about_mean if is_centred else about_mean.addr_(mean, self.mean)

    def damped_covariance(self, is_centred: bool) -> torch.Tensor:
        covariance = self.covariance(is_centred)
        covariance.diagonal().add_(damping(covariance.diagonal(), self.count))
        return covariance
