"""The patterns of zeros that a layer can be given."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from octavo.formats.codes import BLOCK_ROWS
from octavo.quantization.sparsity import Runs, rising


@dataclass(frozen=True)
class Blocks:
    """Removes this share of a matrix's 4x1 blocks."""

    sparsity: float

    def __call__(self, worth: torch.Tensor, risen: float = 1.0) -> torch.Tensor:
        by_block = worth.reshape(-1, BLOCK_ROWS, worth.shape[1]).sum(1)
        removed = min(math.ceil(risen * self.sparsity * by_block.numel() - 1e-6), by_block.numel() - 1)
        kept = torch.ones(by_block.numel())
        kept[by_block.flatten().cpu().numpy().argpartition(removed)[:removed]] = 0
        return kept.to(worth.device).view_as(by_block).repeat_interleave(BLOCK_ROWS, 0)


@dataclass(frozen=True)
class TwoOfFour:
    """Keeps two of each four neighbouring inputs, by the recipe's mask of that name."""

    def __call__(self, worth: torch.Tensor, risen: float = 1.0) -> torch.Tensor:
        return torch.from_numpy(rising(Runs(2, 4))(worth.cpu().numpy(), risen)).to(worth.device)


@dataclass(frozen=True, eq=False)
class Unchanged:
    """Keeps the zeros that a layer came with."""

    kept: torch.Tensor

    def __call__(self, worth: torch.Tensor, risen: float = 1.0) -> torch.Tensor:
        return self.kept


Pattern = Blocks | TwoOfFour | Unchanged
