"""Searches per-layer choices for the fastest or smallest model that meets an accuracy budget."""

from __future__ import annotations

import warnings
from typing import Any

from octavo.errors import AccuracyWarning
from octavo.model import Model


def tune(
    source: Any,
    example: Any = None,
    *,
    data: Any,
    max_drop: float | None = None,
    min_sqnr: float | None = None,
    prefer: str = "speed",
    rows: int | None = None,
    prune: bool = False,
    minutes: float | None = None,
    recipe: Any = None,
    **options: Any,
) -> Model:
    """The fastest model, or with `prefer="size"` the smallest, that meets the budget. If none does, a `BudgetError`.

    `max_drop` is in points of the task's metric on labelled `data`, and `min_sqnr` in dB. The other `options` are
    those of `compile`, which makes the same model from them and its `recipe`. See docs/reference/compression.md.
    With `prune`, it removes weights too, which no recipe can repeat, in about `minutes`. See docs/pruning.md.
    Without it, `minutes` are spent training through the casts: those of `recipe`, which then needs no budget, or of
    the mix that the search finds. See docs/compressing.md.
    """
    from octavo.compression.tuning.stages import tune_source  # late, so that running a model imports none of it

    options |= {"max_drop": max_drop, "min_sqnr": min_sqnr, "prune": prune, "minutes": minutes, "recipe": recipe}
    tuned = tune_source(source, example, data=data, prefer=prefer, rows=rows, **options)
    if tuned.warning:
        warnings.warn(tuned.warning, AccuracyWarning, stacklevel=2)
    return tuned.model
