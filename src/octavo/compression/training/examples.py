"""The batches that pruning measures, trains and checks on."""

from __future__ import annotations

import heapq
import itertools
import math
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

_MOST_ROWS = 256
_PIXELS_A_TOKEN = 256  # as in a vision transformer
_CHANGED_TOKENS = 0.12
# A few items make most of a loss on answers, so long ones need more tokens before two models can be told apart.
_HELD_OUT_SHARE, _HELD_OUT_ITEMS, _HELD_OUT_TOKENS = 0.1, 200, (1 << 13, 1 << 15)
_MOST_BYTES = 1 << 28
_BOOKKEEPING = 1024  # bytes for each part, besides its numbers


class Examples:
    """A uniform sample of the data, of bounded size, batched by length. Without `may_regroup`, batches stay as given.

    A small data set is soon learnt by heart. So from the second pass on, some tokens of a text are replaced at random,
    and the original model says what the changed text should give.
    """

    def __init__(
        self, batches: Iterable[Mapping[str, Array]], settings: TaskSettings | None, may_regroup: bool
    ) -> None:
        parts = _drawn(part for batch in batches for part in (single_rows(batch) if may_regroup else [dict(batch)]))
        if not parts:
            raise OctavoError("the data is empty. If it is a generator, was it used up already?")
        self._may_regroup, self._ids = may_regroup, next(iter(parts[0]))
        self._settings = settings if settings is not None and settings.image is None else None
        fewest, most = (len(self._first(parts, tokens)) for tokens in _HELD_OUT_TOKENS)
        held = min(int(_HELD_OUT_SHARE * len(parts)), max(fewest, _HELD_OUT_ITEMS), most)
        self._parts, self._held_out = parts[held:], parts[:held] or parts  # with too few to spare any, all do both
        self.token_count = sum(map(self.tokens_in, self._parts))
        if self._settings is not None:
            self._tokens = np.concatenate([part[self._ids].ravel() for part in self._parts])
            self._special, self._vocabulary = _special_ids(self._settings)

    def arrays(self) -> Iterator[Array]:
        return (array for part in self._parts for array in part.values())

    def tokens_in(self, batch: Batch) -> int:
        """How many tokens a batch has, or for other inputs, about as many as would be the same work."""
        first = batch[self._ids]
        if first.dtype.kind != "f":
            return max(first.size, 1)
        return max(1, math.prod(first.shape[:-1]) if first.ndim < 4 else first[:, 0].size // _PIXELS_A_TOKEN)

    def singly(self, tokens: int) -> list[Batch]:
        return self._first(self._parts, tokens)

    def some(self, tokens: int, batch_tokens: int) -> list[Batch]:
        """Batches of about so many tokens in all, or of all that there are."""
        return self._batched(self.singly(tokens), batch_tokens)

    def held_out(self, batch_tokens: int) -> list[Batch]:
        return self._batched(self._held_out, batch_tokens)

    def stream(self, batch_tokens: int, start: int = 0) -> Iterator[Batch]:
        """Endless batches from the `start`-th on. They are the same at every call, so that a job can resume."""
        per_pass = len(self._groups(self._parts, batch_tokens))
        for lap in itertools.count(start // per_pass):
            random = np.random.default_rng(lap)
            groups = self._groups([self._parts[place] for place in random.permutation(len(self._parts))], batch_tokens)
            order = random.permutation(len(groups))
            for place in range(max(0, start - lap * per_pass), len(groups)):
                batch = self._joined(groups[order[place]])
                yield self._changed(batch, np.random.default_rng([lap, place])) if lap and self._settings else batch

    def _first(self, parts: list[Batch], tokens: int) -> list[Batch]:
        return parts[: 1 + np.searchsorted(np.cumsum(list(map(self.tokens_in, parts))), tokens)]

    def _batched(self, parts: list[Batch], batch_tokens: int) -> list[Batch]:
        return list(map(self._joined, self._groups(parts, batch_tokens)))

    def _groups(self, parts: list[Batch], batch_tokens: int) -> list[list[Batch]]:
        if not self._may_regroup:
            return [[part] for part in parts]
        alike = defaultdict(list)
        for part in parts:
            alike[() if "attention_mask" in part else tuple(array.shape for array in part.values())].append(part)
        groups = []
        for _, members in sorted(alike.items()):
            lengths = [max(self.tokens_in(part), batch_tokens // _MOST_ROWS) for part in members]
            groups += [[members[i] for i in group] for group in batching.batches(lengths, batch_tokens, True)]
        return groups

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


def _drawn(parts: Iterable[Batch]) -> list[Batch]:
    """As many of the parts as fit, each as likely as any other, in a fixed random order."""
    random, size = np.random.default_rng(0), 0
    kept: list[tuple[float, int, int, Batch]] = []
    for index, part in enumerate(parts):
        needed = _BOOKKEEPING + sum(array.nbytes for array in part.values())
        heapq.heappush(kept, (random.random(), index, needed, part))
        size += needed
        while size > _MOST_BYTES and len(kept) > 1:
            size -= heapq.heappop(kept)[2]
    return [part for *_, part in sorted(kept, reverse=True)]


def _special_ids(settings: TaskSettings) -> tuple[list[int], int]:
    tokenizer = parse_tokenizer(settings)
    special = [*tokenizer.get_added_tokens_decoder(), *tokenizer.encode("", "").ids, settings.pad_id]
    return special, tokenizer.get_vocab_size(with_added_tokens=False)
