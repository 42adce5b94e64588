"""The paged KV cache: which pages each sequence has, and which hold a prefix that a later one can reuse."""

from __future__ import annotations

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from octavo import _core

PAGE_TOKENS = _core.LANES
_IDLE_SHARE = 8  # prefixes that no sequence has are kept in up to one part in so many of the cache


def ints(values: Iterable[int] = ()) -> array[int]:
    """An array of int64, which the native core reads in place and which is quicker to make than NumPy's."""
    return array("q", values)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Sequence:
    """Tokens, of which the first `stored` have their keys and values in `pages`."""

    __slots__ = ("listed", "pages", "prefix", "stored", "tokens")

    def __init__(self, tokens: Iterable[int]) -> None:
        self.tokens, self.pages, self.stored = ints(tokens), ints(), 0
        self.listed = self.prefix = 0  # how many of its pages are known prefixes, and the number of the longest


class KvCache:
    """Its memory is only reserved, so the system gives it a page at a time, as pages are first used."""

    def __init__(self, page_bytes: int, most_bytes: int) -> None:
        self.capacity = most_bytes // page_bytes
        spare = np.empty(self.capacity * page_bytes + 64, np.uint8)
        self.memory = spare[-spare.ctypes.data % 64 :][: self.capacity * page_bytes].reshape(-1, page_bytes)
        self.clear()

    def clear(self) -> None:
        self._owners: list[int] = []  # for each page that was ever used, how many sequences have it
        self._free: list[int] = []
        self._idle = OrderedDict[int, None]()  # pages of prefixes that no sequence has, oldest first
        # A prefix of whole pages has a number that is never used again. It is found by the number of the prefix that is
        # a page shorter, and that last page's tokens.
        self._prefixes: dict[tuple[int, bytes], tuple[int, int]] = {}  # to its number and its last page
        self._keys: dict[int, tuple[int, bytes]] = {}
        self._numbers = itertools.count(1)

    @property
    def room(self) -> int:
        """The pages that no sequence has."""
        return self.capacity - len(self._owners) + len(self._free) + len(self._idle)

    @property
    def bytes_in_use(self) -> int:
        return (self.capacity - self.room) * self.memory.shape[1]

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Gives a new sequence the pages of its longest known prefix. Its last token is left, for the logits."""
        while sequence.stored + PAGE_TOKENS < len(sequence.tokens):
            if (found := self._prefixes.get(self._next_key(sequence))) is None:
                return
            sequence.prefix, page = found
            self._idle.pop(page, None)
            self._owners[page] += 1
            sequence.pages.append(page)
            sequence.listed += 1
            sequence.stored += PAGE_TOKENS

    def list_prefixes(self, sequence: Sequence) -> None:
        """Lets later sequences find the pages that this one has filled."""
        while (sequence.listed + 1) * PAGE_TOKENS <= sequence.stored:
            key, page = self._next_key(sequence), sequence.pages[sequence.listed]
            if key not in self._prefixes and page not in self._keys:
                self._prefixes[key], self._keys[page] = (next(self._numbers), page), key
            sequence.prefix = self._prefixes[key][0] if key in self._prefixes else next(self._numbers)
            sequence.listed += 1

    def _next_key(self, sequence: Sequence) -> tuple[int, bytes]:
        first = sequence.listed * PAGE_TOKENS
        return sequence.prefix, sequence.tokens[first : first + PAGE_TOKENS].tobytes()

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Makes a sequence's pages its own from its next token up to `length`. False if there are too few."""
        pages, last = sequence.pages, sequence.stored // PAGE_TOKENS
        is_shared = last < len(pages) and self._owners[pages[last]] > 1
        missing = -(-length // PAGE_TOKENS) - len(pages)
        if missing <= 0 and not is_shared:
            return True
        if max(missing, 0) + is_shared > self.room:
            return False
        if is_shared:
            shared, pages[last] = pages[last], self._new_page()
            self.memory[pages[last]] = self.memory[shared]
            self._owners[shared] -= 1
        pages.extend(self._new_page() for _ in range(missing))
        return True

    def _new_page(self) -> int:
        if self._free:
            page = self._free.pop()
        elif len(self._owners) < self.capacity and len(self._idle) * _IDLE_SHARE <= self.capacity:
            page = len(self._owners)
            self._owners.append(0)
        else:
            page, _ = self._idle.popitem(last=False)
            del self._prefixes[self._keys.pop(page)]
        self._owners[page] = 1
        return page

    def fork(self, sequence: Sequence) -> Sequence:
        """A copy that shares the stored tokens' pages, until either adds to one."""
        copy = Sequence(sequence.tokens)
        copy.pages, copy.stored = sequence.pages[: pages_for(sequence.stored)], sequence.stored
        copy.listed, copy.prefix = sequence.listed, sequence.prefix
        for page in copy.pages:
            self._owners[page] += 1
        return copy

    def release(self, sequence: Sequence) -> None:
        """Takes all its pages. It keeps its tokens, and so can be computed again."""
        for page in reversed(sequence.pages):  # so that a prefix is forgotten from its end
            self._owners[page] -= 1
            if self._owners[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)
        sequence.pages = ints()
        sequence.stored = sequence.listed = sequence.prefix = 0
