"""A graph made ready to run on this CPU."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence

from octavo.errors import positive_integer
from octavo.graph.ir import Graph
from octavo.graph.stepping import derive_step
from octavo.runtime import cpu
from octavo.runtime.lowering import lower
from octavo.runtime.lowering.cache_layout import CacheLayout, with_page_tables
from octavo.runtime.lowering.emulation import spell_out_casts
from octavo.runtime.lowering.weight_store import WeightStore
from octavo.runtime.lowering.weights import Weights
from octavo.runtime.machine import Machine, this_machine
from octavo.runtime.plan import Plan
from octavo.runtime.step_plan import StepPlan

_MOST_THREADS = 1024


class Engine:
    """Gives a plan between any of a graph's values, lowered when it is first asked for.

    Its plans share their packed weights, and so do all engines that are given the same `store`. Each int8 layer gets
    the faster of the dense and the sparse product, unless `sparse` forces one for a comparison. `machine`
    stands in for this one.
    """

    def __init__(
        self,
        graph: Graph,
        threads: int | None = None,
        isa: str | None = None,
        sparse: bool | None = None,
        store: WeightStore | None = None,
        machine: Machine | None = None,
    ) -> None:
        self.graph = graph
        self._store, self._sparse = store or WeightStore(isa or cpu.choose_isa()), sparse
        self.isa = self._store.isa
        self.machine = machine or this_machine()
        self.threads = (
            self.machine.cpus if threads is None else min(positive_integer("threads", threads), _MOST_THREADS)
        )
        self._weights: Weights | None = None
        self._plans: dict[object, Plan] = {}
        self._lowering = threading.Lock()

    def plan(
        self, outputs: Mapping[str, str] | None = None, inputs: Sequence[str] | None = None, reads_masked: bool = False
    ) -> Plan:
        """The plan from `inputs` to `outputs`, which maps names to values. Both default to the source model's.

        Outputs at masked positions mean nothing, unless the caller `reads_masked`.
        """
        outputs = self.graph.outputs if outputs is None else outputs
        key = (tuple(outputs.items()), None if inputs is None else tuple(inputs), reads_masked)
        if key not in self._plans:
            with self._lowering:
                if key not in self._plans:
                    self._plans[key] = self._lower(outputs, inputs, reads_masked)
        return self._plans[key]

    def step_plan(self) -> StepPlan:
        """The plan for a decoding step, which is an error unless the graph is a decoder's."""
        with self._lowering:
            weights = self._shared_weights()
            step = derive_step(weights.graph)
            layout = CacheLayout.of(step.graph)
            lowered = lower(with_page_tables(step.graph), weights, cache=layout)
        return StepPlan(step, lowered, layout, self.threads, self.machine, self._store.check_files)

    def _lower(self, outputs: Mapping[str, str], inputs: Sequence[str] | None, reads_masked: bool) -> Plan:
        weights = self._shared_weights()
        lowered = lower(weights.graph.extract(outputs, inputs), weights, reads_masked)
        return Plan(lowered, self.threads, self.machine, self._store.check_files)

    def _shared_weights(self) -> Weights:
        self._store.check_files()
        if self._weights is None:
            runnable = spell_out_casts(self.graph)
            self._weights = Weights(self._store, runnable, min(self.threads, self.machine.cpus), self._sparse)
        return self._weights
