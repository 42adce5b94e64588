"""The columns that a job's results fill, in any output format."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from octavo.model import Model, entry_of, router_of
from octavo.tasks.columns import ColumnType

# Released pickles of BatchPredictor look for these two here.
from octavo.tasks.columns import Records as Records
from octavo.tasks.columns import Vector as Vector

ERROR_COLUMN = "error"


def result_columns(model: Model, options: Mapping[str, Any]) -> dict[str, ColumnType]:
    if model.task is None:
        return dict.fromkeys(model.outputs, object)
    return entry_of(model, router_of(model).usual_entry(options)).predictor.task.columns(options)


def beside_results(columns: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """The input's columns by their names in the output. One whose name is `taken` by a result becomes input_NAME."""
    named = {}
    for column in columns:
        name = column
        while name in taken or (name != column and name in columns):
            name = f"input_{name}"
        named[name] = column
    return named


def as_columns(result: Any, columns: Mapping[str, ColumnType]) -> dict[str, Any]:
    return result if isinstance(result, dict) else {next(iter(columns)): result}
