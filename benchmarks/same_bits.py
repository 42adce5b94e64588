"""Checks that a row's result keeps its bits whatever its padding, batch mates, thread count and kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from octavo.graph.ir import Array, Graph
from octavo.runtime import Engine

Arrays = Mapping[str, Array]

# Of the largest output. PyTorch's own sums move by about a millionth when their length changes.
_ROUNDING = 1e-4


def same_bits(source: Any, graphs: Sequence[Graph], batch: Arrays) -> str:
    """The verdict on a transformers model's compiled graphs, as a cell of a table. Text is padded on the right."""
    moved = {change for graph in graphs for change in _changes_that_move_bits(graph, batch)}
    if moved == {"padding"} and _reads_padding(source, batch):
        predict_pads = any(not Engine(graph).plan().lowered.packing.depends_on_length for graph in graphs)
        return "**no**: `predict` pads a source that reads padding" if predict_pads else "source reads padding"
    return f"**no**: {', '.join(sorted(moved))}" if moved else "yes"


def _row(batch: Arrays, row: int, padding: int | None = None) -> Arrays:
    """One row as a batch, with at most this many masked tokens after its real ones, or else with all of them."""
    end = None if padding is None else int(batch["attention_mask"][row].sum()) + padding
    return {name: array[row : row + 1, :end] for name, array in batch.items()}


def _are_equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def _changes_that_move_bits(graph: Graph, batch: Arrays) -> Iterator[str]:
    plan = Engine(graph, threads=1).plan()
    together = plan.run(batch)
    others = {"threads": plan.run(batch, threads=2), "kernels": Engine(graph, 1, "portable").plan().run(batch)}
    for change, outputs in others.items():
        if not all(_are_equal(outputs[name], together[name]) for name in together):
            yield change
    for row in range(len(next(iter(batch.values())))):
        by_itself = plan.run(_row(batch, row))
        if not all(_are_equal(by_itself[name][0], together[name][row]) for name in together):
            yield "batch mates"
        if "attention_mask" in batch:
            unpadded = plan.run(_row(batch, row, 0))
            for padded in (plan.run(_row(batch, row, 1)), by_itself):
                if not all(_are_equal(padded[name][:, : real.shape[1]], real) for name, real in unpadded.items()):
                    yield "padding"


def _reads_padding(source: Any, batch: Arrays) -> bool:
    """Whether PyTorch's own result for the last row's real tokens changes with its padding."""
    last = len(batch["attention_mask"]) - 1
    with torch.no_grad():
        unpadded, padded = (
            source(**{name: torch.tensor(array) for name, array in _row(batch, last, padding).items()})[0].numpy()
            for padding in (0, None)
        )
    return bool(np.abs(padded[:, : unpadded.shape[1]] - unpadded).max() > _ROUNDING * np.abs(unpadded).max())
