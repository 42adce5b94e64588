"""Which layers of a module are pruned, and how sparse they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from octavo.formats.codes import BLOCK_ROWS

_LEAST_WIDTH = 16


def blocks_of(module: Any) -> list[Any]:
    """The repeated parts of a model, such as a transformer's layers."""
    if isinstance(module, torch.nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks_of(child)]


def prunable_layers(module: Any) -> dict[str, Any]:
    """The linear layers to prune, by path. Heads and poolers take little time and stay dense, as do tied or
    computed weights."""
    uses = Counter(id(weight) for part in module.modules() for weight in part.parameters(recurse=False))
    # Multi-head attention reads its output layer's weight without calling the layer, so nothing can be measured there.
    uncalled = {id(part.out_proj) for part in module.modules() if isinstance(part, torch.nn.MultiheadAttention)}
    layers = {
        path: layer
        for path, layer in module.named_modules()
        if isinstance(layer, torch.nn.Linear)
        and layer.out_features % BLOCK_ROWS == 0
        and min(layer.weight.shape) >= _LEAST_WIDTH
        and uses[id(layer.weight)] == 1
        and id(layer) not in uncalled
    }
    repeated = {id(part) for block in blocks_of(module) for part in block.modules()}
    return {path: layer for path, layer in layers.items() if id(layer) in repeated} or layers


def in_blocks(weight: Any) -> Any:
    """A view of a weight's 4x1 blocks, as [outputs / 4, 4, inputs]."""
    return weight.view(-1, BLOCK_ROWS, weight.shape[1])


def kept_blocks(layer: Any) -> Any:
    return in_blocks(layer.weight.detach()).ne(0).any(1, keepdim=True)


def sparsity_of(layers: Iterable[Any]) -> float:
    kept = list(map(kept_blocks, layers))
    return 1 - sum(int(mask.sum()) for mask in kept) / sum(mask.numel() for mask in kept)
