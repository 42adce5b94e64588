"""The stages of compiling, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from octavo.analysis.metrics import SignalAndNoise
from octavo.compiler.check import Check, check_against_source
from octavo.compiler.samples import Samples
from octavo.errors import missing_extra
from octavo.graph.verify import verify
from octavo.model import Model
from octavo.passes import run_passes
from octavo.quantization.int8 import quantize_int8
from octavo.quantization.recipe import as_recipe
from octavo.runtime import Engine
from octavo.storage.model_file import Contents
from octavo.storage.schema import to_json

STAGES = ("Capturing the model", "Simplifying its graph", "Quantizing", "Checking against the float model")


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
    recipe = as_recipe(recipe)
    stages = iter(STAGES)
    on_stage(next(stages))
    try:
        from octavo.importers.sources import import_source
    except ImportError as error:
        raise missing_extra("compiling", "torch", error) from error
    imported = import_source(source, example, **source_options)

    on_stage(next(stages))
    graph = run_passes(imported.graph)
    float_bytes = sum(array.nbytes for array in graph.constants.values())
    samples = Samples(graph, imported.text, imported.example, calibration)

    on_stage(next(stages))
    noise: dict[str, float] = {}
    if recipe.base == "int8":
        graph, noise = quantize_int8(graph, samples.for_calibration(), lambda part: Engine(part, threads).plan().run)
        verify(graph)

    on_stage(next(stages))
    contents = Contents(graph, {"base": recipe.base, **to_json(recipe)}, imported.text, imported.name)
    model = Model(contents, threads)
    check = check_against_source(model, imported.reference, samples.for_checking(), samples.checked_on)
    model._contents = replace(contents, sqnr=check.sqnr)
    return Compiled(model, check, float_bytes, noise)
