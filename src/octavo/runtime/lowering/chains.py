"""Finds chains: runs of steps that compute each row from the same row, so a thread can take a tile through them all."""

from __future__ import annotations

from dataclasses import dataclass, field

from octavo.graph import sizes
from octavo.graph.sizes import Shape, Size

Shapes = list[tuple[int, Shape]]  # the buffers that a step touches, each with the shape that it has there


@dataclass
class Chain:
    """A run of steps that work row by row.

    In its steps, a vector or a scalar serves every row, and any other tensor has exactly the chain's rows.
    """

    rows: Size
    first: int
    end: int
    has_rows: dict[int, bool] = field(default_factory=dict)  # by buffer
    has_product: bool = False


class ChainFinder:
    def __init__(self) -> None:
        self._runs: list[Chain] = []

    @property
    def chains(self) -> list[Chain]:
        """The chains that are worth running in tiles."""
        return [run for run in self._runs if run.end - run.first > 1 and run.has_product]

    def add(self, step: int, touched: Shapes, is_product: bool) -> None:
        """Notes a step that works row by row, along the last axis of its tensors."""
        counts = {sizes.product(shape[:-1]) for _, shape in touched if len(shape) > 1}
        uses = {(buffer, len(shape) > 1) for buffer, shape in touched}
        if len(counts) != 1 or len(dict(uses)) != len(uses):
            return
        rows, run = counts.pop(), self._runs[-1] if self._runs else None
        if not run or (run.end, run.rows) != (step, rows) or any(run.has_rows.get(at, has) != has for at, has in uses):
            self._runs.append(run := Chain(rows, step, step))
        run.end += 1
        run.has_rows.update(uses)
        run.has_product |= is_product
