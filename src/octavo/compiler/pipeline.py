"""The stages of compiling, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from octavo.compiler.check import Check, check_against_source
from octavo.errors import OctavoError
from octavo.graph.uncasting import without_casts
from octavo.graph.verify import verify
from octavo.importers.imported import SourceOptions
from octavo.importers.sources import import_source
from octavo.model import Model
from octavo.noise import SignalAndNoise
from octavo.passes import run_passes
from octavo.quantization.bases import KEEP_SOURCE
from octavo.quantization.quantize import Quantized, quantize
from octavo.quantization.recipe import Recipe, as_recipe
from octavo.runtime import Engine
from octavo.samples import Samples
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
    chose_recipe, recipe = recipe is not None, as_recipe(recipe)
    if recipe.needs_calibration and calibration is None:
        raise OctavoError(
            f"the recipe {str(recipe)!r} has static scales, which need calibration data: a hundred or so inputs like "
            'your real ones. Give them with the calibration option, or use "int8", which needs none.'
        )
    stages = iter(STAGES)
    on_stage(next(stages))
    imported = import_source(source, example, SourceOptions(**source_options))

    on_stage(next(stages))
    graph = run_passes(imported.graph, imported.has_inner_casts)
    if graph.has_casts and not chose_recipe:
        recipe = Recipe(KEEP_SOURCE)
    in_float = without_casts(graph)
    float_bytes = sum(array.nbytes for array in in_float.constants.values())
    samples = Samples(graph, imported.text, imported.example, calibration)

    on_stage(next(stages))
    if recipe.base == KEEP_SOURCE:
        quantized = Quantized(graph, {}, {})
    else:
        in_float = run_passes(in_float) if graph.has_casts else in_float  # casts can hide patterns
        quantized = quantize(in_float, recipe, samples.for_calibration(), lambda part: Engine(part, threads).plan().run)
    verify(quantized.graph)

    on_stage(next(stages))
    contents = Contents(quantized.graph, recipe.to_dict(), imported.text, imported.name, clipped=quantized.clipped)
    model = Model(contents, threads)
    reference, runs_in = imported.reference, "PyTorch"
    if reference is None or graph.has_casts:
        reference, runs_in = Engine(in_float, threads).plan().run, "Octavo"
    check = check_against_source(model, reference, samples.for_checking(), samples.checked_on, runs_in)
    model._contents = replace(contents, sqnr=check.sqnr)
    return Compiled(model, check, float_bytes, quantized.noise)
