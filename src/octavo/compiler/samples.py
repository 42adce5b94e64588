"""The inputs that compiling runs: the user's data if there is any, else built-in text, else the example."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from octavo.compiler import sample_text
from octavo.datafiles import Data, Wanted, without_faults
from octavo.errors import OctavoError
from octavo.graph.ir import Array, Graph
from octavo.quantization.observe import Sample
from octavo.runtime.cpu import choose_isa
from octavo.runtime.lowering.independence import independent_batch
from octavo.runtime.signature import Signature, value_bounds
from octavo.tasks import batching
from octavo.tasks.predictor import make_task
from octavo.text_settings import TextSettings

_CHECKED_SAMPLES = 64
_LONG_INPUT = 512
_TOKENS_AT_ONCE = 1024  # calibration returns every layer's input, so a large batch is taken in parts


class Samples:
    def __init__(
        self, graph: Graph, text: TextSettings | None, example: Mapping[str, Array] | None, calibration: Any
    ) -> None:
        self._graph, self._example = graph.extract(graph.outputs), example
        self._signature = Signature(self._graph)
        self._splits_batches = independent_batch(self._graph) is not None
        self._task = None if text is None else make_task(graph, text, choose_isa())
        self._user_data = None if calibration is None else self._read(calibration)
        self._first: list[Sample] = []
        if self._user_data is not None:
            self._first = list(itertools.islice(self._user_data, _CHECKED_SAMPLES))
            if not self._first:
                raise OctavoError("the calibration data is empty. If it is a generator, was it used up already?")

    @property
    def checked_on(self) -> str:
        if self._first:
            return "the first calibration samples"
        return "built-in text" if self._task else "the example" if self._example else "random tokens"

    def for_calibration(self) -> Iterator[Sample]:
        if self._user_data is not None:
            yield from itertools.chain(self._first, self._user_data)
        elif self._task is not None:
            yield from self._built_in(sample_text.FOR_STATISTICS)
        else:
            yield Sample("the example", self._stand_in(), representative=False)
        if self._task is not None:
            # Int8 attention is at its worst on long inputs, which the data may not have.
            passages = [passage.text for passage in sample_text.FOR_STATISTICS]
            for inputs in self._encode([(" ".join(passages[start:]), None) for start in (0, 8)]):
                yield Sample("long built-in text", inputs, representative=False)

    def for_checking(self) -> list[Any]:
        if self._first or self._task:
            return [sample.inputs for sample in self._first or self._built_in(sample_text.FOR_CHECKING)]
        stand_in = self._stand_in()
        masks = {name: np.array(array) for name, array in stand_in.items() if self._graph.inputs[name].is_mask}
        for mask in masks.values():  # an example often has no padding, and real inputs will
            mask[-1, mask.shape[1] // 2 + 1 :] = not mask[-1, 0]
        return [stand_in, *[{**stand_in, **masks}] * bool(masks)]

    def _stand_in(self) -> Mapping[str, Any]:
        if self._example is not None:
            return self._example
        lowest, end = value_bounds(self._graph).get("input_ids", (0, 2))
        length = min(32, self._graph.limits["tokens"].most or 32) if "tokens" in self._graph.limits else 7
        return {"input_ids": np.random.default_rng(0).integers(lowest, end, (4, length))}

    def _built_in(self, passages: Sequence[sample_text.Passage]) -> Iterator[Sample]:
        assert self._task is not None
        texts: list[tuple[str, str | None]] = []
        for index, passage in enumerate(passages):
            if self._task.needs_pair:  # with a question that it answers, and one that it does not
                texts += [(passage.question, passage.text), (passages[index - 1].question, passage.sentences[0])]
            else:
                texts += [(text, None) for text in (passage.text, passage.question, *passage.sentences[-2:])]
        return (Sample("built-in text", inputs) for inputs in self._encode(texts))

    def _encode(self, texts: Iterable[tuple[str, str | None]]) -> Iterator[dict[str, Array]]:
        assert self._task is not None
        task, request = self._task, self._task.request({})
        limit = min(request.max_length or _LONG_INPUT, _LONG_INPUT)
        for text, pair in texts:
            window = task.tokenizer.encode(request.prompt + text, pair).truncated(limit, task.settings.truncates_left)
            if window.ids:
                yield batching.pad([window], self._graph, task.settings)

    def _read(self, calibration: Any) -> Iterator[Sample]:
        if isinstance(calibration, str | os.PathLike | Data):
            data, task = calibration if isinstance(calibration, Data) else Data.find(calibration), self._task
            instead = ("tokens", next(iter(self._graph.inputs)))
            rows = data.rows(Wanted(task.field_names, 1 + task.needs_pair, instead) if task else None)
            labelled: Iterable[tuple[str, Any]] = ((row.where, row.fields) for row in without_faults(rows))
        elif isinstance(calibration, Iterable) and not isinstance(calibration, Mapping):
            labelled = ((f"calibration sample {index}", item) for index, item in enumerate(calibration))
        else:
            raise OctavoError("calibration must be a data file, or an iterable of inputs such as a list")
        for label, item in labelled:
            try:
                parts = list(self._inputs_of(item))
            except OctavoError as error:
                raise OctavoError(f"{label}: {error}") from None
            yield from (Sample(label, inputs) for inputs in parts)

    def _inputs_of(self, item: Any) -> Iterator[Mapping[str, Array]]:
        names = list(self._graph.inputs)
        values = (
            list(item.values()) if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else [item]
        )
        is_text = not (isinstance(item, Mapping) and names[0] in item) and (
            any(isinstance(value, str) for value in values) or (isinstance(item, Mapping) and "tokens" in item)
        )
        if is_text:
            if self._task is None:
                raise OctavoError(
                    "it is text, and the model has no tokenizer. Give one, or give inputs as run takes them."
                )
            if isinstance(item, Mapping) and "tokens" in item and "text" not in item:
                item = " ".join(map(str, item["tokens"]))
            yield from self._encode([self._task.texts(item)])
            return
        if isinstance(item, list) and all(hasattr(value, "shape") for value in item):
            item = tuple(item)  # as a DataLoader gives it
        arrays, _ = self._signature.bind(item)
        rows = (
            len(arrays[0])
            if self._splits_batches and all(array.shape[:1] == arrays[0].shape[:1] for array in arrays)
            else 0
        )
        step = max(1, _TOKENS_AT_ONCE // arrays[0].shape[1]) if rows and arrays[0].ndim > 1 else rows
        for part in [slice(first, first + step) for first in range(0, rows, step)] if rows else [...]:
            yield {name: array[part].copy() for name, array in zip(names, arrays, strict=True)}
