"""Prunes a PyTorch module: through its graph, and then back into a copy of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from octavo.compiler.passes import run_passes
from octavo.compiler.pipeline import Source
from octavo.compression.judges import judge_for
from octavo.compression.pruning.module_weights import ModuleWeights
from octavo.compression.pruning.outcome import Found
from octavo.compression.pruning.pruner import Pruner, open_pruner
from octavo.compression.pruning.request import UNITS, Request
from octavo.compression.pruning.search import Search, part_for_search
from octavo.compression.pruning.student import Student
from octavo.compression.training.data import PartedData
from octavo.compression.training.progress import Progress
from octavo.errors import BudgetError, OctavoError
from octavo.interop.imported import SourceOptions
from octavo.interop.pytorch.importer.torch_model import TorchModel
from octavo.interop.torch_source import import_checkpoint, open_checkpoint, remember_checkpoint
from octavo.model import Model
from octavo.quantization.recipe import Recipe


@dataclass(frozen=True)
class Pruned:
    """The result of pruning.

    `removed` has each layer's share by its path, and that of them all under "". A budget's search `found` more.
    """

    module: Any
    student: Student
    removed: dict[str, float]
    steps: int
    found: Found | None
    spell: Callable[[float], str]


class Job:
    """One run of pruning."""

    def __init__(
        self, source: Any, example: Any, data: Any, options: SourceOptions, request: Request, threads: int | None = None
    ) -> None:
        self._request, self._threads = request, threads
        self.checkpoint = open_checkpoint(source, options, example is not None)
        if example is None and not isinstance(self.checkpoint.model, transformers.PreTrainedModel):
            example, data = _example_from(data)
        imported = import_checkpoint(self.checkpoint, example, options)
        imported.refuse_routes("pruning")
        assert isinstance(imported.reference, TorchModel)
        if imported.graph.has_casts:
            raise OctavoError(f"{imported.name} is quantized already. Prune its float model, or use tune with prune.")
        # Dead units stay, so that each layer has the shape of its module.
        whole = Source(imported, run_passes(imported.graph))
        self.source, self._data = whole.checked(whole.samples(None), threads), data
        self._weights = ModuleWeights(imported.reference.module, self.source.in_float)

    def in_float(self, student: Student | None = None) -> Model:
        """The original or the pruned model, compiled so that it can be measured."""
        source = self.source if student is None else self.source.with_graph(student.graph)
        return source.model(source.graph, Recipe("float"), self._threads)

    def parted(self, share: float = 0.0, most: int = 0, fewest: int = 0) -> PartedData:
        """The data, with this share held out, or what a budget's search needs."""
        if self._request.sparsity is None:
            return part_for_search(self.source, self._data, self._request)
        return PartedData(self.source, self._data, share, most, fewest)

    def run(
        self,
        data: PartedData,
        progress: Progress,
        checkpoint: Path | None = None,
        on_read: Callable[[], None] = lambda: None,
    ) -> Pruned:
        request, layers = self._request, self._weights.in_repeated_blocks()
        if request.structure != UNITS:  # its weights are no linear layer's own
            layers = [layer for layer in layers if not self._weights.is_in_multi_head_attention(layer)]
        with open_pruner(self.source, layers, data.batches(), request, progress, checkpoint) as pruner:
            on_read()
            if request.sparsity is None:
                return self._within_budget(pruner, data)
            student = pruner.reconstructed(pruner.shares_for(request.sparsity), "reconstruction")
            return self._finished(pruner, pruner.fine_tuned(student, request.allowance, "fine-tuning"), None, str)

    def _within_budget(self, pruner: Pruner, data: PartedData) -> Pruned:
        request, plain = self._request, self.in_float()
        judge = judge_for(self.source, plain, request.max_drop, request.min_sqnr)
        found = Search(pruner, self.source, plain, judge, data, None, request).run(may_be_float=True)
        if found.best is None:
            least = found.curve[min(1, len(found.curve) - 1)]
            raise BudgetError(
                f"the budget cannot be met: with {least.removed:.0%} of the weights gone, "
                f"the model has {judge.spell(least.figure)}"
            )
        return self._finished(pruner, found.best.student, found, judge.spell)

    def _finished(self, pruner: Pruner, student: Student, found: Found | None, spell: Callable[[float], str]) -> Pruned:
        module = self._weights.copy_with(student.at_full_size(pruner.scope.layers))
        remember_checkpoint(module, self.checkpoint)
        return Pruned(module, student, pruner.removed(student), pruner.steps, found, spell)


def _example_from(data: Any) -> tuple[Any, Any]:
    """The first item if it is tensors, and the data with that item still in it."""
    if isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        return None, data
    items = iter(data)
    first = list(itertools.islice(items, 1))
    has_tensors = any(hasattr(leaf, "shape") for leaf in torch.utils._pytree.tree_leaves(first))
    return first[0] if has_tensors else None, itertools.chain(first, items)
