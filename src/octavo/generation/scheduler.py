"""Continuous batching: each step takes the next tokens of every search that is running, and a chunk of new prompts.

No choice made here can change an answer, since a row has the same bits in any step. So when the cache is full, the
newest search gives up its pages and is computed again later.

It has no thread of its own. Whoever is waiting for an answer runs the steps, for all the searches.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from octavo.errors import OctavoError
from octavo.generation.search import Search
from octavo.graph.ir import Array
from octavo.runtime import token_scores
from octavo.runtime.kv_cache import PAGE_TOKENS, KvCache, pages_for
from octavo.runtime.step_plan import Batch, StepPlan

Encode = Callable[[list[list[int]]], list[Array]]  # the encoder's states for each source

_MOST_SEQUENCES = 64
# Asking whether the weights' files were overwritten would be a third of a step's Python. Each answer's end asks too.
_STEPS_BETWEEN_CHECKS = 32
# A step reads all the weights, and takes hardly longer for this many rows than for one. Guesses fill it up.
_FREE_ROWS = 8
# The tokens of prompts in a step, for each thread: enough for full speed, and fewer while others wait for each token.
_CHUNK, _CHUNK_BESIDE_OTHERS = 256, 96

_WIDER_CACHE = (
    ". Keys or values may be too large for float16. Compile with the rule {family: attention, keep_float: true}."
)

# A search's part of a step: how many tokens each of its sequences has, and what it guesses will follow. With None in
# the place of guesses, its prompt goes on in a later step.
_Part = tuple[Search, int, "list[int] | None"]


class Scheduler:
    def __init__(self, plan: StepPlan, encode: Encode | None, cache_bytes: int, threads: int) -> None:
        self.cache = KvCache(plan.page_bytes, cache_bytes)
        self._plan, self._encode, self._threads = plan, encode, threads
        self._batch, self._logits = Batch(), np.empty((0, plan.vocabulary), np.float32)
        self._running: list[Search] = []  # oldest first
        self._waiting = deque[Search]()
        self._turn, self._is_stepping, self._sleepers = threading.Condition(threading.Lock()), False, 0
        self._has_cancelled, self._is_computing, self._steps = False, False, 0

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._waiting)

    def submit(self, search: Search) -> None:
        self._waiting.append(search)

    def cancel(self, search: Search) -> None:
        """Ends a search. Its pages are freed before the next step. It takes no lock, so a finalizer may call it."""
        if not search.is_done:
            search.is_cancelled = self._has_cancelled = True

    def run_until(self, is_ready: Callable[[], object]) -> None:
        """Runs steps, or waits for those of another thread."""
        while not is_ready():
            with self._turn:
                if self._is_stepping:
                    self._sleepers += 1
                    self._turn.wait()
                    continue
                self._is_stepping = True
            try:
                while not is_ready():
                    self._step()
                    if self._sleepers:
                        self._wake_others()
            except BaseException as error:
                self._abandon(error)
                raise
            finally:
                self._is_stepping = False
                self._wake_others()

    def _wake_others(self) -> None:
        with self._turn:
            self._sleepers = 0
            self._turn.notify_all()

    def _abandon(self, cause: BaseException) -> None:
        """A step that was interrupted while it computed, as nearly all are, is just run again.

        Anywhere else the bookkeeping may be half done, so every search fails and the cache starts afresh.
        """
        was_computing, self._is_computing = self._is_computing, False
        if was_computing and isinstance(cause, KeyboardInterrupt):
            return
        searches, self._running = self._running, []
        self.cache.clear()
        while self._waiting:
            searches.append(self._waiting.popleft())
        for search in searches:
            if not search.is_done:
                search.error = OctavoError(f"generation was cut short by {type(cause).__name__}")
                self._announce_end(search)

    def _step(self) -> None:
        if self._has_cancelled:
            self._drop_cancelled()
        if self._waiting:
            self._admit()
        if parts := self._parts():
            self._run(parts)

    def _drop_cancelled(self) -> None:
        self._has_cancelled = False
        for search in [one for one in (*self._running, *self._waiting.copy()) if one.is_cancelled]:
            if search not in self._running:
                self._waiting.remove(search)
            self._end(search, OctavoError("generation was cancelled"))

    def _admit(self) -> None:
        """Starts searches in turn, while the step has room for their prompts and the cache for a little more."""
        cache, running = self.cache, self._running
        lines = sum(search.request.options.num_beams for search in running)
        pending = sum(len(search.sequences[0].tokens) - search.sequences[0].stored for search in running)
        while self._waiting and pending < _CHUNK * self._threads:
            search = self._waiting[0]
            sequence, source, beams = search.sequences[0], search.source, search.request.options.num_beams
            if source is None:
                cache.reuse_prefix(sequence)
            sources = len(source.tokens) if source else 0
            needed = pages_for(len(sequence.tokens)) - len(sequence.pages) + pages_for(sources)
            if running and (lines + beams > _MOST_SEQUENCES or needed + lines + beams > cache.room):
                cache.release(sequence)
                return
            running.append(search)
            self._waiting.popleft()
            for one in filter(None, (sequence, source)):
                cache.reserve(one, len(one.tokens))
            if search.reused_tokens is None:
                search.reused_tokens = sequence.stored
            lines, pending = lines + beams, pending + len(sequence.tokens) - sequence.stored + sources

    def _parts(self) -> list[_Part]:
        cache, running = self.cache, self._running
        parts: list[_Part] = []
        chunk, free_rows = None, _FREE_ROWS // (len(running) or 1) - 1
        for search in running:  # which may lose its last ones on the way
            if not self._make_room(search):
                break
            sequence = search.sequences[0]
            count = len(sequence.tokens) - sequence.stored
            if count > 1:
                if chunk is None:
                    chunk = self._threads * (_CHUNK_BESIDE_OTHERS if any(one.choices for one in running) else _CHUNK)
                if count > chunk:
                    parts += [(search, chunk, None)] if chunk else []
                    chunk = 0
                    continue
                chunk -= count
            guessed = search.guess(free_rows) if free_rows > 0 else []
            if guessed and not cache.reserve(sequence, len(sequence.tokens) + len(guessed)):
                guessed = []
            parts.append((search, count, guessed))
        return parts

    def _make_room(self, search: Search) -> bool:
        """Gets pages for its tokens, from newer searches if need be. False if it was itself the newest."""
        for sequence in search.sequences:
            while not self.cache.reserve(sequence, len(sequence.tokens)):
                self._waiting.appendleft(newest := self._running.pop())
                newest.release(self.cache)
                if newest is search:
                    return False
        return True

    def _run(self, parts: list[_Part]) -> None:
        try:
            self._compute(parts)
        except OctavoError as error:
            self._is_computing = False
            if len(parts) == 1:
                return self._end(parts[0][0], error)
            for part in parts:  # alone, only the one at fault fails
                self._run([part])
            return
        row = 0
        for search, count, guessed in parts:
            if search.source:
                search.source.stored = len(search.source.tokens)
            for sequence in search.sequences:
                sequence.stored += count
                if sequence.stored >= (sequence.listed + 1) * PAGE_TOKENS and not search.source:
                    self.cache.list_prefixes(sequence)
            if guessed is not None:
                first, row = row, row + len(search.sequences) + len(guessed)
                self._advance(search, self._logits[first:row], guessed)

    def _compute(self, parts: list[_Part]) -> None:
        batch, states = self._batch, {}
        batch.clear()
        if self._encode and (new := [one for one, _, _ in parts if one.source and not one.source.stored]):
            states = dict(zip(new, self._encode([search.request.source for search in new]), strict=True))
        for search, count, guessed in parts:
            for sequence in search.sequences:
                if guessed:
                    sequence.tokens.extend(guessed)
                    batch.add(sequence, count + len(guessed), 1 + len(guessed))
                    del sequence.tokens[-len(guessed) :]
                else:
                    batch.add(sequence, count, guessed is not None)
                if search.source:
                    batch.add_source(search.source, states.get(search))
        if len(batch.picked) > len(self._logits):
            self._logits = np.empty((max(_FREE_ROWS, 2 * len(batch.picked)), self._plan.vocabulary), np.float32)
        self._is_computing = True
        self._plan.run(batch, self.cache, self._logits[: len(batch.picked)])
        self._is_computing = False
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CHECKS == 0:
            self._plan.check_weights()

    def _advance(self, search: Search, logits: Array, guessed: list[int]) -> None:
        try:
            search.advance(logits, guessed, self.cache)
            if search.finish_reason or search.on_progress:
                search.write_text()
            if search.finish_reason:
                self._plan.check_weights()
        except OctavoError as error:
            return self._end(search, error)
        except token_scores.ScoresError as error:
            may_overflow = "finite" in str(error) and any(
                node.casts for node in self._plan.step.graph.nodes_of("attention")
            )
            return self._end(search, OctavoError(f"no token can be chosen: {error}{_WIDER_CACHE * may_overflow}"))
        if search.finish_reason:
            self._end(search)
        elif search.on_progress:
            search.on_progress()

    def _end(self, search: Search, error: OctavoError | None = None) -> None:
        search.error = error
        search.release(self.cache)
        self._announce_end(search)
        if search in self._running:
            self._running.remove(search)

    def _announce_end(self, search: Search) -> None:
        search.is_done = True
        if search.on_progress:
            search.on_progress()
