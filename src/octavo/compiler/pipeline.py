"""The stages of compiling, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from octavo.analysis.metrics import SignalAndNoise
from octavo.compiler.check import Check, check_against_source
from octavo.compiler.samples import Samples
from octavo.errors import OctavoError, missing_extra
from octavo.graph.verify import verify
from octavo.model import Model
from octavo.passes import run_passes
from octavo.quantization.quantize import quantize
from octavo.quantization.recipe import as_recipe
from octavo.runtime import Engine
from octavo.storage.model_file import Contents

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
    if recipe.needs_calibration and calibration is None:
        raise OctavoError(
            f"the recipe {str(recipe)!r} has static scales, which need calibration data: a hundred or so inputs like "
            'your real ones. Give them with the calibration option, or use "int8", which needs none.'
        )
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
    quantized = quantize(graph, recipe, samples.for_calibration(), lambda part: Engine(part, threads).plan().run)
    verify(quantized.graph)

    on_stage(next(stages))
    contents = Contents(quantized.graph, recipe.to_dict(), imported.text, imported.name, clipped=quantized.clipped)
    model = Model(contents, threads)
    check = check_against_source(model, imported.reference, samples.for_checking(), samples.checked_on)
    model._contents = replace(contents, sqnr=check.sqnr)
    return Compiled(model, check, float_bytes, quantized.noise)
