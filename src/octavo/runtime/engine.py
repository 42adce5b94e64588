"""A graph made ready to run on this CPU."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence

from octavo.errors import positive_integer
from octavo.graph.ir import Graph
from octavo.runtime import cpu
from octavo.runtime.lowering import lower
from octavo.runtime.lowering.emulation import spell_out_casts
from octavo.runtime.lowering.weights import Weights
from octavo.runtime.plan import Plan
from octavo.support import system

_MOST_THREADS = 1024


class Engine:
    """Gives a plan between any of the graph's values. Its plans share their packed weights.

    Each int8 layer gets the faster of the dense and the sparse product, unless `sparse` forces one for a comparison.
    """

    def __init__(
        self, graph: Graph, threads: int | None = None, isa: str | None = None, sparse: bool | None = None
    ) -> None:
        self.graph = graph
        self.isa = isa or cpu.choose_isa()
        self.cpus = system.usable_cpus()
        self.threads = self.cpus if threads is None else min(positive_integer("threads", threads), _MOST_THREADS)
        self._runnable = spell_out_casts(graph)
        self.memory = system.memory_bytes()
        self._weights = Weights(self.isa, self._runnable, min(self.threads, self.cpus), sparse)
        self._plans: dict[object, Plan] = {}
        self._lowering = threading.Lock()

    def plan(self, outputs: Mapping[str, str] | None = None, inputs: Sequence[str] | None = None) -> Plan:
        """`outputs` maps the names to return to values of the graph. Both default to the source model's."""
        outputs = self.graph.outputs if outputs is None else outputs
        key = (tuple(outputs.items()), None if inputs is None else tuple(inputs))
        if key not in self._plans:
            with self._lowering:
                if key not in self._plans:
                    lowered = lower(self._runnable.extract(outputs, inputs), self._weights)
                    self._plans[key] = Plan(lowered, self.threads, self.cpus, self.memory)
        return self._plans[key]
