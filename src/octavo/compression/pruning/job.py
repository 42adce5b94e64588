"""One pruning job: its source, its data and its settings."""

from __future__ import annotations

import hashlib
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from octavo.compiler.pipeline import Source
from octavo.compression.pruning.distillation import Distillation
from octavo.compression.pruning.examples import Examples
from octavo.compression.pruning.layers import prunable_layers
from octavo.compression.pruning.resuming import SavedState
from octavo.compression.pruning.training import Budget, OnProgress, Training
from octavo.data.samples.user_data import InputReader
from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Array
from octavo.interop.imported import SourceOptions
from octavo.interop.pytorch.importer.torch_model import TorchModel
from octavo.interop.torch_source import import_checkpoint, open_checkpoint, remember_checkpoint
from octavo.model import Model
from octavo.quantization.recipe import Recipe
from octavo.tasks.registry import task_class

_DEFAULT_MINUTES, _DEFAULT_PASSES, _LEAST_DEFAULT_STEPS = 10, 10, 200
_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}  # enough that updating the weights is a small part of a step


class Job:
    """One run of pruning. `items` is the data, still unread. After `run`, `training` says what was done."""

    training: Training

    def __init__(
        self,
        source: Any,
        example: Any,
        data: Any,
        options: SourceOptions,
        *,
        sparsity: float,
        minutes: float | None,
        device: str | None,
    ) -> None:
        if not (_is_number(sparsity) and 0 < sparsity < 1):
            raise OctavoError(f"sparsity must be a share between 0 and 1, such as 0.8, not {sparsity!r}")
        if minutes is not None and not (_is_number(minutes) and 0 <= minutes < math.inf):
            raise OctavoError(f"minutes must be a number of at least 0, not {minutes!r}")
        self._sparsity, self._minutes, self._device = float(sparsity), minutes, _choose_device(device)
        self._options, self.checkpoint = options, open_checkpoint(source, options, example is not None)
        module = self.checkpoint.model
        if not prunable_layers(module):
            raise OctavoError(
                f"{self.checkpoint.name} has no layer to prune. That takes a torch.nn.Linear of at least 16 by 16, "
                "with a multiple of 4 outputs and a weight of its own."
            )
        if example is None and not isinstance(module, transformers.PreTrainedModel):
            example, data = _example_from(data)
        imported = import_checkpoint(self.checkpoint, example, options)
        assert isinstance(imported.reference, TorchModel)
        self.original, self._settings = imported.reference, imported.settings
        opened = Source.of(imported)
        self.reader = InputReader(opened.checked(opened.samples(None), None).graph, imported.settings, "pruning")
        self.items = self.reader.items(data)

    def in_float(self, module: Any, threads: int) -> Model:
        """The original or the pruned module, compiled so that it can be measured."""
        source = Source.of(import_checkpoint(replace(self.checkpoint, model=module), None, self._options))
        return source.model(source.graph, Recipe("float"), threads)

    def run(self, items: Iterable[Any], report: OnProgress = lambda *_: None, checkpoint: Path | None = None) -> Any:
        """Prunes and fine-tunes a copy of the source on these items, and returns it."""
        text, batches = self._settings, (sample.inputs for sample in self.reader.samples(items))
        examples = Examples(batches, text, self.reader.splits_batches, _BATCH_TOKENS[self._device.type])
        budget = (
            Budget(60 * _DEFAULT_MINUTES, max(_LEAST_DEFAULT_STEPS, _DEFAULT_PASSES * examples.batches_per_pass))
            if self._minutes is None
            else Budget(60 * self._minutes, None)
        )
        saved = None
        if checkpoint is not None:
            weights = (weight.detach().numpy() for weight in self.original.module.parameters())
            identity = {"model": _digest(weights), "data": _digest(examples.arrays()), "sparsity": self._sparsity}
            saved = SavedState(checkpoint, identity)
        gives_choices = text is not None and (task_class(text.task).gives_logits or text.activation == "softmax")
        with torch.inference_mode(False), torch.enable_grad():
            distillation = Distillation(self.original, gives_choices, self._device)
            self.training = Training(distillation, examples, self._sparsity, budget)
            self.training.run(report, saved)
        pruned = distillation.student.cpu()
        pruned.zero_grad()
        for weight, original in zip(pruned.parameters(), self.original.module.parameters(), strict=True):
            weight.requires_grad_(original.requires_grad)
        remember_checkpoint(pruned, self.checkpoint)
        return pruned


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


def _choose_device(asked: str | None) -> Any:
    try:
        device = torch.device(asked or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type in _BATCH_TOKENS:
            return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise OctavoError(f"cannot use the device {asked!r}: {first_line(error)}") from error
    raise OctavoError(f"the device must be cpu or cuda, not {asked!r}")


def _example_from(data: Any) -> tuple[Any, Any]:
    """The first item if it is tensors, and the data with that item still in it."""
    if isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        return None, data
    items = iter(data)
    first = list(itertools.islice(items, 1))
    has_tensors = any(hasattr(leaf, "shape") for leaf in torch.utils._pytree.tree_leaves(first))
    return first[0] if has_tensors else None, itertools.chain(first, items)


def _digest(arrays: Iterable[Array]) -> str:
    found = hashlib.sha256()
    for array in arrays:
        found.update(array.tobytes())
    return found.hexdigest()
