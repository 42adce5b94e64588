"""The model quantized once for each choice, from which any mix is spliced without quantizing again."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.compiler.pipeline import Source
from octavo.compression.tuning.units import AS_BASE, BASE, FLOAT, Unit, recipe_for
from octavo.debugging.probe import output_rows
from octavo.debugging.statistics import Agreement
from octavo.debugging.subjects.graph_subject import GraphSubject
from octavo.debugging.subjects.subject import Arrays
from octavo.graph.grafting import Graft, grafted
from octavo.graph.ir import Graph, Node
from octavo.graph.ops.elementwise import COARSE_FORMS
from octavo.model import Model
from octavo.quantization.coarsening import reading_layers
from octavo.quantization.recipe import Recipe

_TIMED_INPUTS = 6


class Option(NamedTuple):
    """What one choice costs one unit."""

    choice: str
    noise: float  # the share of the output's power that is error, if only this unit has this choice
    seconds: float
    bytes: int


class Variants:
    def __init__(self, source: Source, units: Sequence[Unit], calibration: Any, threads: int | None) -> None:
        self._source, self._units, self._calibration, self._threads = source, units, calibration, threads
        settings = source.imported.settings
        self.has_data = calibration is not None or (settings is not None and settings.tokenizer is not None)
        self.graphs: dict[str, Graph] = {FLOAT: source.in_float}
        self._float = GraphSubject(self.model_of(source.in_float))

    def model_of(self, graph: Graph) -> Model:
        return self._source.model(graph, Recipe(BASE), self._threads)

    def quantize(self, choice: str, carefully: bool = True) -> Graph:
        choices = {unit: choice if unit.allows(choice) else AS_BASE for unit in self._units}
        recipe = recipe_for(choices, self.has_data and carefully)
        return self._source.quantized(recipe, self._source.samples(self._calibration), self._threads).graph

    def mixed(self, choices: Mapping[Unit, str]) -> Graph:
        chosen = {name: choice for unit, choice in choices.items() for name in unit.nodes}
        plain = self._source.in_float
        for node in plain.nodes:  # an activation is as exact as the layers that read it need
            if node.kind in COARSE_FORMS and (layers := reading_layers(plain, node)):
                chosen[node.name] = chosen.get(layers[0].name, FLOAT)
        donors = {name: self.graphs[choice] for name, choice in chosen.items()}
        return grafted(plain, {name: Graft(donor, donor.producers[name]) for name, donor in donors.items()})

    def seconds(self, graph: Graph, inputs: Sequence[Arrays]) -> dict[Unit, float]:
        """The time of each unit. Those that are alike share their median, so that timing noise does not rank them."""
        subject = self._float if graph is self.graphs[FLOAT] else GraphSubject(self.model_of(graph))
        timings = [subject.seconds(one) for one in inputs[:_TIMED_INPUTS]]
        alike: dict[object, list[Unit]] = defaultdict(list)
        for unit in self._units:
            alike[_form(graph, unit, with_smoothing=False)].append(unit)

        def taken(unit: Unit) -> float:
            return sum(timing.get(subject.layer_of.get(name, name), 0.0) for timing in timings for name in unit.nodes)

        return {unit: float(np.median(list(map(taken, group)))) for group in alike.values() for unit in group}

    def options(
        self, inputs: Sequence[Arrays], outputs: Sequence[str], on_step: Callable[[], None]
    ) -> dict[Unit, list[Option]]:
        """Each unit's options: those of the choices quantized so far that differ for it."""
        found: dict[Unit, dict[object, str]] = {unit: {} for unit in self._units}
        for choice, graph in self.graphs.items():
            for unit in self._units:
                if unit.allows(choice):
                    found[unit].setdefault(_form(graph, unit, with_smoothing=True), choice)
        tried = [(unit, choice) for unit, forms in found.items() for choice in forms.values() if choice != FLOAT]
        noise = self._noise(tried, inputs, outputs, on_step)
        seconds = {choice: self.seconds(graph, inputs) for choice, graph in self.graphs.items()}
        # Smoothing is part of a pass that runs anyway, so it takes no time of its own.
        timed: dict[tuple[Unit, object], float] = {}
        options: dict[Unit, list[Option]] = defaultdict(list)
        for unit, forms in found.items():
            for choice in forms.values():
                graph = self.graphs[choice]
                taken = timed.setdefault((unit, _form(graph, unit, with_smoothing=False)), seconds[choice][unit])
                options[unit].append(Option(choice, noise.get((unit, choice), 0.0), taken, _bytes(graph, unit)))
        return options

    def _noise(
        self,
        tried: Sequence[tuple[Unit, str]],
        inputs: Sequence[Arrays],
        outputs: Sequence[str],
        on_step: Callable[[], None],
    ) -> dict[tuple[Unit, str], float]:
        """The output noise of each choice: its unit runs on float inputs, and the float model runs on from there."""
        plain, graph = self._float, self._float.graph
        subjects = {choice: GraphSubject(self.model_of(self.graphs[choice])) for choice in {c for _, c in tried}}
        results = {unit: _outermost(graph, unit) for unit, _ in tried}
        read = {unit: _read_by(graph, names) for unit, names in results.items()}
        wanted = [plain.outputs[name] for name in outputs]
        needed = [name for unit in results for name in (*read[unit], *plain.needed_to_resume(results[unit]))]
        totals = {key: [Agreement() for _ in wanted] for key in tried}
        for one in inputs:
            seen = plain.observe(one, list(dict.fromkeys([*wanted, *needed])))
            for unit, choice in tried:
                if results[unit]:
                    changed = subjects[choice].run(one, results[unit], {name: seen[name] for name in read[unit]})
                    found = plain.resume(one, seen, changed, wanted)
                    for total, value in zip(totals[unit, choice], wanted, strict=True):
                        total.add(*output_rows(plain, value, seen, found[value]))
            on_step()
        shares = {key: [total.l2**2 for total in totals[key]] for key in tried}
        return {key: max(share if math.isfinite(share) else 1e12 for share in shares[key]) for key in tried}


def _form(graph: Graph, unit: Unit, with_smoothing: bool) -> object:
    def of(node: Node) -> object:
        casts = {
            slot: (cast.format, cast.rotated, with_smoothing and bool(cast.offset)) for slot, cast in node.casts.items()
        }
        return node.op, tuple(casts.items()), tuple(graph.types[name].shape for name in node.operands[:2])

    return tuple(of(graph.producers[name]) for name in unit.nodes)


def _bytes(graph: Graph, unit: Unit) -> int:
    names = {name for node in unit.nodes for name in graph.producers[node].reads if name in graph.stored}
    return sum(graph.stored[name].nbytes for name in names)


def _outermost(graph: Graph, unit: Unit) -> list[str]:
    """The unit's nodes that feed none of its others: the last use of a shared layer, or of a tied table."""
    present = [name for name in unit.nodes if name in graph.producers]
    inner = graph.ancestors(name for node in present for name in graph.producers[node].operands)
    return [name for name in present if name not in inner]


def _read_by(graph: Graph, results: Sequence[str]) -> list[str]:
    operands = (name for result in results for name in graph.producers[result].operands)
    return list(dict.fromkeys(n for n in operands if n in graph.producers and graph.types[n].dtype == "float32"))
