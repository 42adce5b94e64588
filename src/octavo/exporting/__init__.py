"""The stages of an export: fit the graph to the target, measure each change, write, and run what was written."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from octavo.data.samples import Samples
from octavo.data.samples.comparison import Comparison
from octavo.errors import OctavoError, unknown
from octavo.graph.ir import Graph
from octavo.graph.verify import verify
from octavo.interop.shared_fits import use_exact_functions
from octavo.interop.target import Export, Fitted, NoRuntimeError, Target
from octavo.runtime import Engine
from octavo.storage.contents import Contents
from octavo.storage.generation_settings import GenerationSettings
from octavo.storage.task_settings import EMBEDDING
from octavo.support.extras import importing_extra
from octavo.support.noise import MOST_DECIBELS

_MEASURED_SAMPLES = 16


# Each target's class, and the extra that it needs.
TARGETS = {
    "onnx": ("onnx.exporter.Onnx", "onnx"),
    "executorch": ("executorch.ExecuTorch", "executorch"),
    "neural-engine": ("neural_engine.exporter.NeuralEngine", ""),
}


def open_target(to: str, options: Mapping[str, Any]) -> Target:
    if not isinstance(to, str) or to not in TARGETS:
        raise unknown("target", to, TARGETS)
    module, name = TARGETS[to][0].rsplit(".", 1)
    with importing_extra(f"exporting to {to}", TARGETS[to][1]):
        kind = getattr(importlib.import_module(f"octavo.interop.{module}"), name)
    known = inspect.signature(kind).parameters
    if strays := options.keys() - known.keys():
        raise unknown(f"option for {to}", strays.pop(), known)
    return kind(**options)


class Change(NamedTuple):
    """One change that the target needed. `sqnr` is against the original, with this change and those before it."""

    name: str
    description: str
    sqnr: float


@dataclass(frozen=True)
class ExportReport:
    """What an export wrote and changed. `sqnr` is the target's result against Octavo's in dB, unless `not_run`."""

    path: str
    runtime: str
    changes: list[Change]
    notes: list[str]
    checked_on: str
    sqnr: float | None
    not_run: str | None

    def __str__(self) -> str:
        def spell(sqnr: float) -> str:
            return "the same result" if sqnr >= MOST_DECIBELS else f"{sqnr:.1f} dB"

        lines = [f"Wrote {self.path} for {self.runtime}.", *self.notes]
        if self.changes:
            lines.append(f"Changes, each with the signal-to-noise so far against this model, on {self.checked_on}:")
        lines += [f"  {change.description}: {spell(change.sqnr)}" for change in self.changes]
        if self.sqnr is None:
            return "\n".join([*lines, f"It was not run in {self.runtime}: {self.not_run}."])
        return "\n".join([*lines, f"{self.runtime} against Octavo, on {self.checked_on}: {spell(self.sqnr)}"])


def fit_graph(graph: Graph, target: Target) -> tuple[Graph, list[tuple[str, Fitted]]]:
    """The graph as the target can hold it, and each change by its name."""
    steps = []
    for fit in (use_exact_functions, *target.fits()):  # no other runtime has our coarse ones
        if fitted := fit(graph):
            graph = fitted.graph
            verify(graph)
            steps.append((fit.__name__, fitted))
    return graph, steps


def write_export(target: Target, written: Export) -> list[str]:
    with contextlib.suppress(OSError):  # the writer says what is wrong with the path
        written.path.parent.mkdir(parents=True, exist_ok=True)
    return target.write(written)


def export(
    contents: Contents,
    engine: Engine,
    path: Path,
    to: str,
    data: Any,
    options: Mapping[str, Any],
    on_stage: Callable[[str], None] = lambda stage: None,
    generation: GenerationSettings | None = None,
) -> ExportReport:
    """Fits a model to a target, writes it, and measures what that changed.

    With `generation`, the files beside it are those for generating.
    """
    if len(contents.routed) > 1:
        routes = ", ".join(contents.main.settings.routes if contents.main.settings else ())
        raise OctavoError(
            f"this model has {len(contents.entries)} graphs. Export one at a time by its route: {routes}."
        )
    target, settings = open_target(to, options), contents.main.settings
    on_stage("Fitting the graph")
    graph, steps = fit_graph(contents.main.graph, target)
    samples = Samples(contents.main.graph, settings, None, data)
    checked = samples.for_checking()
    comparison = Comparison(
        engine, settings.task if settings else None, checked[:: -(-len(checked) // _MEASURED_SAMPLES)]
    )

    on_stage("Writing")
    written = Export(graph, contents.main.graph, settings, path, generation)
    notes = write_export(target, written)
    if EMBEDDING in graph.extra_outputs and graph.extra_inputs and to != "neural-engine":
        notes.append("It has no sentence_embedding output, since its pooling needs the length of each prompt.")
    on_stage("Measuring the changes")
    changes = []
    for name, fitted in steps:
        plan = Engine(fitted.graph, engine.threads).plan()
        changes.append(Change(name, fitted.change, comparison.decibels_of(map(plan.run, comparison.inputs))))
    on_stage(f"Running it in {target.runtime}")
    sqnr, not_run = None, None
    try:
        sqnr = comparison.decibels_of(target.run(written, comparison.inputs))
    except NoRuntimeError as reason:
        not_run = str(reason)
    return ExportReport(str(path), target.runtime, changes, notes, samples.checked_on, sqnr, not_run)
