"""Feeds a data file's rows to `predict` a chunk at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from octavo.datafiles import Row
from octavo.errors import ItemError, OctavoError
from octavo.model import Model

# Enough to sort by length and keep every thread busy, and few enough that progress moves.
_ROWS_PER_THREAD = 128


def predict_rows(
    model: Model, rows: Iterable[Row], options: dict[str, Any], advance: Callable[[int], None]
) -> Iterator[Any]:
    """An error names the row. A model with no task takes each row as the inputs of one `run`."""
    rows = iter(rows)
    if model.task is not None:
        model.predict([], **options)  # checks the options before any data is read
    while chunk := list(itertools.islice(rows, _ROWS_PER_THREAD * model.threads if model.task else 1)):
        try:
            yield from (
                model.predict([row.fields for row in chunk], **options) if model.task else [_run(model, chunk[0])]
            )
        except ItemError as error:
            raise OctavoError(f"{chunk[error.index].where}: {error.reason}") from None
        advance(len(chunk))


def _run(model: Model, row: Row) -> dict[str, Any]:
    try:
        return {
            name: array.tolist()
            for name, array in model.run({name: row.fields.get(name) for name in model.inputs}).items()
        }
    except OctavoError as error:
        raise ItemError(0, f"{error} (With no task, a row must hold the model's own inputs.)") from None
