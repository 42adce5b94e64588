"""Runs samples through a graph one stage at a time, so that only one stage's float weights are in memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from octavo.errors import blaming
from octavo.graph.ir import Array, Graph, Trait
from octavo.support.spool import Spool
from octavo.support.system import trim_heap

Values = Mapping[str, Array]
Runner = Callable[[Any], Values]
Prepare = Callable[[Graph], Runner]

STAGE_BYTES = 64 << 20
_MOST_LOADED_BYTES = 128 << 20  # a larger lazy matrix is multiplied by in slabs


@dataclass(frozen=True)
class Sample:
    """One calibration batch, with inputs as `run` takes them."""

    label: str
    inputs: Any
    representative: bool = True  # if not, it only serves to measure error
    lifelike: bool = True  # if not, it may be noise or zeros, on which a small error proves nothing
    held_out: bool = False  # from GPTQ, which fits so many numbers that its own samples would flatter it


class Stages:
    """A graph cut before some of its weighted layers. Any other node is in the stage of the last layer that feeds it.

    A stage holds STAGE_BYTES of weights and of the `costs` of its layers' inputs. A layer in `apart` comes in a later
    stage than its input. What no layer feeds, such as masks and positions, is computed by each stage that needs it.
    """

    def __init__(self, graph: Graph, costs: Mapping[str, int] | None = None, apart: Collection[str] = ()) -> None:
        self.graph, unpaid = graph, dict(costs or {})
        self._stage_of: dict[str, int] = {}
        self._last_read: dict[str, int] = {}
        stage = held = 0
        for node in graph.nodes:
            if node.has(Trait.WEIGHTED):
                is_packed = node.op != "embedding" and node.weight in graph.stored
                cost = (graph.stored[node.weight].nbytes if is_packed else 0) + unpaid.pop(node.operands[0], 0)
                if (held and held + cost > STAGE_BYTES) or (node.name in apart and self.of(node.input) == stage):
                    stage, held = stage + 1, 0
                held += cost
                self._stage_of[node.name] = stage
            elif earlier := [self._stage_of[name] for name in node.operands if name in self._stage_of]:
                self._stage_of[node.name] = max(earlier)
            self.keep_until(node.operands, self.of(node.name))

    def keep_until(self, values: Iterable[str], stage: int) -> None:
        for name in filter(self._stage_of.__contains__, values):
            self._last_read[name] = max(self._last_read.get(name, 0), stage)

    def of(self, value: str) -> int:
        return self._stage_of.get(value, 0)

    def carried_past(self, stage: int) -> list[str]:
        """The values that this stage or an earlier one computes, and a later one reads."""
        return [name for name, last in self._last_read.items() if self.of(name) <= stage < last]


class Stream:
    """Samples on their way through the stages, up to the `last`. Between two stages, their values wait in a spool."""

    def __init__(self, stages: Stages, last: int, samples: Iterable[Sample], prepare: Prepare) -> None:
        self._stages, self._last, self._prepare = stages, last, prepare
        self._waiting: Iterable[tuple[Sample, list[Values]]] = ((sample, [{}]) for sample in samples)
        self._stage = 0

    def advance(self, wanted: Sequence[str], twin: Graph | None = None) -> Iterator[tuple[Sample, list[Values]]]:
        """Runs the next stage, and gives each sample with the wanted values.

        A `twin` is a graph with the same nodes, some of them rounded. It runs too, on its own earlier values.
        """
        stage, stages = self._stage, self._stages
        if stages.graph.is_lazy:
            trim_heap()
        given, carried = stages.carried_past(stage - 1), stages.carried_past(stage) if stage < self._last else []
        outputs = {name: name for name in (*wanted, *carried) if name not in given}
        runs = [self._runner(graph, outputs, given) for graph in (stages.graph, twin) if graph]
        waiting, spool = self._waiting, Spool[tuple[Sample, list[Values]]]()
        self._stage, self._waiting = stage + 1, spool
        for sample, held in waiting:
            with blaming(sample.label):
                found = [run(sample.inputs, own) for run, own in zip(runs, (held[0], held[-1]), strict=False)]
            if stage < self._last:
                spool.append((sample, [{name: values[name] for name in carried} for values in found]))
            yield sample, found

    def _runner(
        self, graph: Graph, outputs: Mapping[str, str], given: Sequence[str]
    ) -> Callable[[Any, Values], Values]:
        if not outputs:
            return lambda _, held: held
        part = graph.extract(outputs, [*graph.inputs, *given])
        huge = {name for name, array in part.constants.items() if array.nbytes > _MOST_LOADED_BYTES}
        run = self._prepare(part.loaded(but_for=huge))

        def run_with(inputs: Any, held: Values) -> Values:
            if held and not isinstance(inputs, Mapping):
                inputs = dict(zip(graph.inputs, inputs if isinstance(inputs, tuple) else (inputs,), strict=False))
            return {**held, **run({**inputs, **held} if held else inputs)}

        return run_with


def run_in_stages(graph: Graph, samples: Iterable[Sample], prepare: Prepare) -> Iterator[Values]:
    """Each sample's outputs. Only the last stage runs as they are asked for, so they need not all be in memory."""
    stages = Stages(graph)
    last = max(map(stages.of, graph.outputs.values()))
    stages.keep_until(graph.outputs.values(), last)
    stream = Stream(stages, last, samples, prepare)
    for _ in range(last):
        for _ in stream.advance([]):
            pass
    for _, (found,) in stream.advance(list(graph.outputs.values())):
        yield {name: found[value] for name, value in graph.outputs.items()}
