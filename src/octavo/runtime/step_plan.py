"""A lowered decoding step. It runs once for each token, so it does as little in Python as it can."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from octavo import _core
from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.graph.stepping import Step
from octavo.runtime.kv_cache import KvCache, Sequence, ints
from octavo.runtime.lowering import Lowered
from octavo.runtime.lowering.cache_layout import CacheLayout
from octavo.runtime.machine import Machine
from octavo.runtime.signature import value_bounds
from octavo.runtime.workload import Workload


class Batch:
    """The rows of one step, from any number of sequences."""

    __slots__ = ("ids", "pages", "picked", "positions", "source_spans", "spans", "states")

    def __init__(self) -> None:
        self.ids, self.positions, self.picked, self.spans, self.pages = ints(), ints(), ints(), ints(), ints()
        self.source_spans, self.states = ints(), list[Array]()

    def clear(self) -> None:
        del self.ids[:], self.positions[:], self.picked[:], self.spans[:], self.pages[:]
        del self.source_spans[:], self.states[:]

    def add(self, sequence: Sequence, count: int, picks: int) -> None:
        """Adds a sequence's next tokens, of which the last `picks` get logits."""
        first = sequence.stored
        self.spans.extend((count, first, count, len(self.pages)))
        self.pages += sequence.pages
        if count == picks == 1:  # as nearly always, and a range costs more than the rest
            self.picked.append(len(self.ids))
            self.ids.append(sequence.tokens[first])
            self.positions.append(first)
            return
        self.ids += sequence.tokens[first : first + count]
        self.positions.extend(range(first, first + count))
        self.picked.extend(range(len(self.ids) - picks, len(self.ids)))

    def add_source(self, source: Sequence, states: Array | None) -> None:
        """Adds what the last sequence attends to, with the encoder's states if its pages are still to be filled."""
        self.source_spans.extend((self.spans[-4], source.stored, len(source.tokens) - source.stored, len(self.pages)))
        self.pages += source.pages
        if states is not None:
            self.states.append(states)


class StepPlan:
    def __init__(
        self,
        step: Step,
        lowered: Lowered,
        layout: CacheLayout,
        threads: int,
        machine: Machine,
        check_weights: Callable[[], None],
    ) -> None:
        self.step, self.lowered, self.page_bytes, self.vocabulary = step, lowered, layout.page_bytes, step.vocabulary
        self.program, self.id_bounds = lowered.program, value_bounds(step.graph).get(step.ids)
        self._threads, self._machine, self._workload = threads, machine, Workload(lowered)
        self.check_weights = check_weights
        self._counts: list[int] = []  # of the last step's rows, which are usually the next one's
        self._effort = 1, 1, 0, 0  # for those: the threads, CPUs, work and memory that the native call takes

    def run(self, batch: Batch, cache: KvCache, logits: Array, seconds: Array | None = None) -> None:
        """Stores the batch's keys and values, and fills `logits` with a row for each pick."""
        inputs: list[object] = [batch.ids, batch.positions, batch.picked, batch.spans, batch.spans, batch.pages]
        counts = [len(batch.ids), 0, len(batch.picked), 0, 0, 0]
        if self.step.source:
            states = np.concatenate(batch.states) if batch.states else b""
            inputs[4], counts[1] = batch.source_spans, len(states)
            inputs.insert(1, states)
        if counts != self._counts:
            work = self._workload.at(counts)
            self._counts, self._effort = (
                counts,
                (
                    self._machine.team_size(work, self._workload.steps, self._threads),
                    self._machine.cpus,
                    work,
                    self._machine.memory,
                ),
            )
        symbols = [*counts[:3], len(batch.spans) // 4, len(batch.pages), cache.capacity]
        try:
            self.program.run(symbols, inputs, [logits, cache.memory], *self._effort, seconds, None)
        except _core.RunError as error:
            raise OctavoError(f"the model cannot take these tokens: {error}") from None
        except MemoryError:
            raise OctavoError("out of memory while generating") from None
