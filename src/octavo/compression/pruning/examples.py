"""An endless stream of training batches."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.storage.task_settings import TaskSettings
from octavo.storage.tokenizer import parse_tokenizer
from octavo.support.arrays import single_rows
from octavo.tasks import batching

Batch = dict[str, Array]

_MOST_ROWS = 64
_CHANGED_TOKENS = 0.12


class Examples:
    """The training data, batched by length up to `batch_tokens`. Without `may_regroup`, batches stay as given.

    A small data set is soon learnt by heart. So from the second pass on, some tokens of a text are replaced at random,
    and the original model says what the changed text should give.
    """

    def __init__(
        self,
        batches: Iterable[Mapping[str, Array]],
        settings: TaskSettings | None,
        may_regroup: bool,
        batch_tokens: int,
    ) -> None:
        self._parts = [part for batch in batches for part in (single_rows(batch) if may_regroup else [dict(batch)])]
        if not self._parts:
            raise OctavoError("the data is empty. If it is a generator, was it used up already?")
        self._settings, self._may_regroup, self._batch_tokens = settings, may_regroup, batch_tokens
        self._ids = next(iter(self._parts[0]))
        if settings is not None:
            self._tokens = np.concatenate([part[self._ids].ravel() for part in self._parts])
            self._special, self._vocabulary = _special_ids(settings)
        self.batches_per_pass = len(self._groups(np.random.default_rng(0)))

    def arrays(self) -> Iterator[Array]:
        return (array for part in self._parts for array in part.values())

    def stream(self, start: int = 0) -> Iterator[Batch]:
        """Endless batches from the `start`-th on. They are the same at every call, so that a job can resume."""
        for lap in itertools.count(start // self.batches_per_pass):
            groups = self._groups(np.random.default_rng(lap))
            for place in range(max(0, start - lap * self.batches_per_pass), len(groups)):
                batch = self._joined([self._parts[index] for index in groups[place]])
                yield self._changed(batch, np.random.default_rng([lap, place])) if lap and self._settings else batch

    def _groups(self, random: np.random.Generator) -> list[list[int]]:
        order = random.permutation(len(self._parts)).tolist()
        if not self._may_regroup:
            return [[index] for index in order]
        alike = defaultdict(list)
        for index in order:
            part = self._parts[index]
            alike[() if "attention_mask" in part else tuple(array.shape for array in part.values())].append(index)
        groups = []
        for _, indices in sorted(alike.items()):
            lengths = [max(self._length(index), self._batch_tokens // _MOST_ROWS) for index in indices]
            groups += [[indices[i] for i in group] for group in batching.batches(lengths, self._batch_tokens, True)]
        return [groups[place] for place in random.permutation(len(groups))]

    def _length(self, index: int) -> int:
        first = self._parts[index][self._ids]
        return first.shape[1] if first.ndim > (1 if first.dtype.kind == "i" else 2) else 1

    def _joined(self, parts: Sequence[Batch]) -> Batch:
        def joined(name: str) -> Array:
            arrays = [part[name] for part in parts]
            if len({array.shape for array in arrays}) == 1:
                return np.concatenate(arrays)
            fill = self._settings.pad_id if self._settings and name == self._ids else 0
            shape = (len(arrays), max(array.shape[1] for array in arrays), *arrays[0].shape[2:])
            padded = np.full(shape, fill, arrays[0].dtype)
            for row, array in zip(padded, arrays, strict=True):
                row[: array.shape[1]] = array[0]
            return padded

        return {name: joined(name) for name in parts[0]}

    def _changed(self, batch: Batch, random: np.random.Generator) -> Batch:
        ids = batch[self._ids]
        common, any_token = random.choice(self._tokens, ids.shape), random.integers(0, self._vocabulary, ids.shape)
        others = np.where(random.random(ids.shape) < 0.5, common, any_token)
        changes = (random.random(ids.shape) < _CHANGED_TOKENS) & ~np.isin([ids, others], self._special).any(axis=0)
        return {**batch, self._ids: np.where(changes, others, ids)}


def _special_ids(settings: TaskSettings) -> tuple[list[int], int]:
    tokenizer = parse_tokenizer(settings)
    special = [*tokenizer.get_added_tokens_decoder(), *tokenizer.encode("", "").ids, settings.pad_id]
    return special, tokenizer.get_vocab_size(with_added_tokens=False)
