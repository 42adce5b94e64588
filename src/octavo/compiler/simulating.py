"""The stages of `simulate`: compile as usual, and then make the result's weights parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from octavo.compiler.pipeline import Source, check_calibration, naming_failures
from octavo.graph.ir import Graph, Trait
from octavo.graph.uncasting import stored_values
from octavo.interop.imported import checked_source_options
from octavo.interop.pytorch.simulation.module import Simulation
from octavo.interop.pytorch.simulation.weights import Start
from octavo.interop.sources import import_source
from octavo.model import contents_of
from octavo.quantization.assignment import Choice, assign
from octavo.quantization.fitting import is_sparse
from octavo.quantization.recipe import Recipe
from octavo.quantization.smoothing import Smoothing
from octavo.quantization.sparsity import DENSE


def simulate_source(
    module: Any, example: Any, recipe: Recipe, calibration: Any, options: Mapping[str, Any]
) -> Simulation:
    if calibration is None and example is not None and recipe.needs_calibration:
        calibration = [example]
    check_calibration(recipe, calibration)
    with naming_failures(module):
        source = Source.of(import_source(module, example, checked_source_options("simulate", options)))
        source.imported.refuse_routes("simulating")
        samples = source.samples(calibration)
        source = source.checked(samples, None)
        quantized = source.remedied(recipe, samples, None).quantized
        contents = contents_of(source.model(quantized.graph, recipe, None, quantized.clipped))
        with torch.inference_mode(False):
            return Simulation(contents, starts_of(source, quantized.graph, recipe), source.imported)


def starts_of(source: Source, rounded: Graph, recipe: Recipe) -> dict[str, Start]:
    """What the source says of each matrix in the graph that the recipe made of it."""
    exact, is_finished = source.in_float, source.is_finished_by(recipe)
    choices, starts = {} if is_finished else assign(exact, recipe), dict[str, Start]()
    for node in rounded.nodes:
        plain = exact.producers.get(node.name)
        if not (
            node.has(Trait.WEIGHTED) and node.weight in rounded.stored and plain and plain.weight in exact.constants
        ):
            continue
        values, mask, kept = exact.constants[plain.weight], choices.get(node.name, Choice()).mask, None
        if mask != DENSE:
            kept = mask.keeps(stored_values(rounded.stored, node, "weight"))
        elif not is_finished and is_sparse(values):
            kept = values != 0
        if node.op == "embedding" and (gain := node.optional("gain")):
            multiplier = rounded.constants[gain]
            smoothing: Smoothing | None = Smoothing(np.zeros_like(multiplier), multiplier, node.attrs["rotated"])
        else:
            smoothing = Smoothing.of(node.casts.get("input"), rounded.constants)
        start = Start(None if is_finished else smoothing.weight(values) if smoothing else values, kept)
        starts[node.weight] = start if kept is not None else starts.get(node.weight, start)
    return starts
