"""Takes batches through a graph a few layers at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from octavo.compression.training.precision import as_float32, run_fast
from octavo.graph.ir import Array, Trait
from octavo.interop.pytorch.fx.eager import EagerGraph, Tensors


class Stream:
    """Where each batch has got to. The values that later nodes need wait in files, so only one batch is in memory."""

    def __init__(self, batches: Sequence[Mapping[str, Array]], folder: Path) -> None:
        self._batches, self._folder = batches, folder
        self._done: set[str] = set()
        self._waiting: list[str] = []
        folder.mkdir()

    def forget_after(self, changed: Iterable[str]) -> None:
        """Starts again if nodes that it has run are to change, as when a layer runs more than once."""
        if not self._done.isdisjoint(changed):
            self._done, self._waiting = set(), []

    def advance(self, model: EagerGraph, wanted: Sequence[str]) -> Iterator[Tensors]:
        """These values for each batch. The graph's weights may differ from last time's only in nodes not yet run."""
        graph, had = model.graph, self._waiting
        self._done |= graph.ancestors(wanted, had) & graph.producers.keys()
        costly: set[str] = set()  # the rest, such as masks and positions, is computed again, and so stays exact
        for node in graph.nodes:
            if node.has(Trait.GEMM) or not costly.isdisjoint(node.operands):
                costly.add(node.name)
        self._waiting = [
            name
            for name in sorted(self._done & costly)
            if any(user.name not in self._done for user in graph.users[name])
        ]
        for index, batch in enumerate(self._batches):
            file = self._folder / str(index)
            stored = torch.load(file, map_location=model.device, weights_only=True) if had else {}
            values = run_fast(model, batch, [*wanted, *self._waiting], as_float32(stored))
            with file.open("wb") as opened:
                torch.save({name: _halved(values[name]) for name in self._waiting}, opened)
            yield as_float32({name: values[name] for name in wanted})


def _halved(value: torch.Tensor) -> torch.Tensor:
    return value.bfloat16() if value.is_floating_point() else value.clone()
