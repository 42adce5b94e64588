"""A model as a function on batches of columns."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octavo.errors import OctavoError, unknown
from octavo.jobs.results import Vector, as_columns, beside_results, result_columns
from octavo.jobs.scoring import wanted_by
from octavo.loading import load
from octavo.model import Model
from octavo.storage.task_settings import IMAGE
from octavo.support import pickling


class BatchPredictor(pickling.Portable):
    """A predictor for Ray Data's `map_batches`, or anything else that passes a mapping of columns.

    `columns` names the one or two columns that hold the task's items, if they are not named as its fields are.
    `threads` is for a model given as a path. The other options are those of `predict`.
    """

    _takes_either = False  # for the first release's pickles, which lack it

    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        columns: str | Sequence[str] | None = None,
        threads: int = 1,
        **options: Any,
    ) -> None:
        self._model = model if isinstance(model, Model) else load(model, threads)
        self._model.predict([], **options)  # checks the task and the options
        self._options, self._results = options, result_columns(self._model, options)
        wanted = wanted_by(self._model, options)
        self._fields, needed = wanted.fields, wanted.needed
        self._takes_either = columns is None and wanted.takes_images and IMAGE not in wanted.fields
        names = self._fields if columns is None else [columns] if isinstance(columns, str) else list(columns)
        if not needed <= len(names) <= len(self._fields):
            raise OctavoError(f"columns names {len(names)}, but {self._model.task} reads {' and '.join(self._fields)}")
        if wanted.takes_images and list(names) == [IMAGE]:  # which two towers would else read as text
            self._fields = (IMAGE,)
        self._columns, self._needed = names, names[:needed] if columns is None else names

    def _pickled_values(self) -> tuple[object, ...]:
        is_left_to_the_task = self._takes_either or len(self._needed) < len(self._columns)
        return self._model, None if is_left_to_the_task else list(self._columns), self._options

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The batch's own columns, and then the results'. A column whose name a result takes becomes input_NAME."""
        texts = {field: batch[name] for field, name in zip(self._fields, self._columns, strict=False) if name in batch}
        if self._takes_either and IMAGE in batch:
            texts[IMAGE] = batch[IMAGE]
        elif missing := [name for name in self._needed if name not in batch]:
            raise unknown("column", missing[0], map(str, batch))
        items = [dict(zip(texts, values, strict=True)) for values in zip(*texts.values(), strict=True)]
        found = [as_columns(result, self._results) for result in self._model.predict(items, **self._options)]
        columns = {renamed: batch[name] for renamed, name in beside_results(list(batch), self._results).items()}
        for name, kind in self._results.items():
            values = [result[name] for result in found]
            if isinstance(kind, Vector):
                columns[name] = np.array(values, np.float32).reshape(-1, kind.width)
            else:
                columns[name] = np.fromiter(values, kind if kind in (int, float) else object, len(values))
        return columns


pickling.restores("BatchPredictor", lambda model, columns, options: BatchPredictor(model, columns, **options))
