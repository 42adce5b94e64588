"""The stages of compiling, in order."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from octavo.compiler.agreement import check_agreement
from octavo.compiler.check import Check, Reference, check_against_source
from octavo.compiler.passes import run_passes
from octavo.compiler.passes.dead_units import remove_dead_units
from octavo.data.samples import Samples
from octavo.errors import OctavoError, first_line
from octavo.graph.coarse import coarse_at
from octavo.graph.ir import Graph
from octavo.graph.uncasting import without_casts
from octavo.graph.verify import verify
from octavo.interop.imported import Imported, SourceOptions
from octavo.interop.sources import import_source
from octavo.model import Model, with_sqnr
from octavo.quantization.bases import KEEP_SOURCE
from octavo.quantization.quantize import Quantized, quantize
from octavo.quantization.recipe import Recipe, as_recipe
from octavo.runtime import Engine
from octavo.storage.contents import MAIN, Contents, Entry
from octavo.support.noise import SignalAndNoise
from octavo.tasks.loaded_entry import LoadedEntry

STAGES = ("Capturing the model", "Checking it against its library", "Quantizing", "Checking against the float model")


@dataclass(frozen=True)
class Compiled:
    model: Model
    check: Check
    float_bytes: int
    layer_noise: Mapping[str, float]

    def noisiest_layers(self, count: int = 5) -> list[tuple[str, float]]:
        """Module paths, each with the signal-to-noise of its own output in dB, worst first."""
        nodes = self.model.graph.producers
        worst = sorted(self.layer_noise.items(), key=lambda entry: -entry[1])[:count]
        return [(nodes[name].origin.module or name, SignalAndNoise(1, noise).decibels) for name, noise in worst]


@dataclass(frozen=True)
class Source:
    """An imported model, ready to quantize. `graph` is simplified, and has any casts that the source came with."""

    imported: Imported
    graph: Graph
    checked_against: str | None = None

    @classmethod
    def of(cls, imported: Imported) -> Source:
        return cls(imported, remove_dead_units(run_passes(imported.graph, imported.has_inner_casts)))

    def checked(self, samples: Samples, threads: int | None) -> Source:
        """The same source, once it has been seen to answer as its own library does."""
        imported = self.imported
        entry = LoadedEntry(Engine(self.graph, threads), imported.settings)
        verdict = check_agreement(imported.name, entry, imported.judges, samples.for_checking)
        return replace(self, checked_against=verdict)

    def with_graph(self, graph: Graph) -> Source:
        """The same source, with a pruned form of its graph."""
        return replace(self, graph=remove_dead_units(graph))

    @cached_property
    def in_float(self) -> Graph:
        if not self.graph.has_casts:
            return self.graph
        return remove_dead_units(run_passes(without_casts(self.graph)))  # casts can hide patterns

    def samples(self, calibration: Any) -> Samples:
        return Samples(self.graph, self.imported.settings, self.imported.example, calibration)

    def quantized(self, recipe: Recipe, samples: Samples, threads: int | None) -> Quantized:
        if recipe.base == KEEP_SOURCE:
            return Quantized(coarse_at(self.graph, self.imported.coarse_places), {}, {})
        quantized = quantize(
            self.in_float, recipe, samples.for_calibration(), lambda part: Engine(part, threads).plan().run
        )
        verify(quantized.graph)
        return quantized

    def model(
        self, graph: Graph, recipe: Recipe, threads: int | None, clipped: Mapping[str, float] | None = None
    ) -> Model:
        entry = Entry(graph, self.imported.settings, clipped=clipped or {}, checked_against=self.checked_against)
        return Model(Contents(self.imported.name, recipe.to_dict(), {MAIN: entry}), threads)

    def reference(self, threads: int | None) -> tuple[Reference, str]:
        """A function that runs it in float, and the name of the runtime that does so."""
        if self.imported.reference is None or self.graph.has_casts:
            return Engine(self.in_float, threads).plan().run, "Octavo"
        return self.imported.reference, "PyTorch"


def compile_and_check(
    source: Any,
    example: Any = None,
    *,
    recipe: Any = None,
    calibration: Any = None,
    threads: int | None = None,
    on_stage: Callable[[str], None] = lambda stage: None,
    **source_options: Any,
) -> Compiled:
    chose_recipe, recipe = recipe is not None, as_recipe(recipe)
    if recipe.needs_calibration and calibration is None:
        raise OctavoError(
            f"the recipe {str(recipe)!r} has static scales, which need calibration data: a hundred or so inputs like "
            'your real ones. Give them with the calibration option, or use "int8", which needs none.'
        )
    with naming_failures(source):
        on_stage(STAGES[0])
        opened = Source.of(import_source(source, example, SourceOptions(**source_options)))
        on_stage(STAGES[1])
        if opened.graph.has_casts and not chose_recipe:
            recipe = Recipe(KEEP_SOURCE)
        samples = opened.samples(calibration)
        return quantize_and_check(opened.checked(samples, threads), recipe, samples, threads, on_stage)


@contextlib.contextmanager
def naming_failures(source: object) -> Iterator[None]:
    """Turns any other library's failure into an OctavoError that names the model, and has that failure as its cause."""
    try:
        yield
    except (OctavoError, Warning, BrokenPipeError):  # a warning is raised only if the caller asked for that
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # from a library in Rust
            raise
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__
        raise OctavoError(f"cannot compile {name}: {type(error).__name__}: {first_line(error)}") from error


def quantize_and_check(
    source: Source,
    recipe: Recipe,
    samples: Samples,
    threads: int | None,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Compiled:
    on_stage(STAGES[2])
    quantized = source.quantized(recipe, samples, threads)
    on_stage(STAGES[3])
    model = source.model(quantized.graph, recipe, threads, clipped=quantized.clipped)
    reference, runs_in = source.reference(threads)
    check = check_against_source(model, reference, samples.for_checking(), samples.checked_on, runs_in)
    float_bytes = sum(array.nbytes for array in source.in_float.constants.values())
    return Compiled(with_sqnr(model, check.sqnr), check, float_bytes, quantized.noise)
