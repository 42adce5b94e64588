"""Carries a recipe out: assigns formats, observes the float graph, and fills each slot with a finished cast."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.casts import family_of, value_in
from octavo.graph.coarse import coarse_form
from octavo.graph.ir import Array, Graph, Node
from octavo.quantization.assignment import Choice, assign, check_coarse_softmax, rounded_gemms
from octavo.quantization.bases import BASES
from octavo.quantization.coarsening import rounded_activations, with_coarse_errors
from octavo.quantization.filler import Filler
from octavo.quantization.linears import is_table
from octavo.quantization.observe import Observations, Observer, is_flat
from octavo.quantization.recipe import Recipe
from octavo.quantization.rounding import DEEPEST_FOR_GPTQ
from octavo.quantization.sparsity import DENSE
from octavo.quantization.stages import Prepare, Sample
from octavo.quantization.statistics import Needs

_KEPT_PEAKS = 32
_FOR_ERROR, _FOR_RANGE = Needs(256), Needs(512, rare_rows=True)


@dataclass(frozen=True)
class Quantized:
    """A quantized graph, and what was measured of each node."""

    graph: Graph
    noise: dict[str, float]  # the share of its output's power that is error
    clipped: dict[str, float]  # the share of calibration values that it clips
    tentative: frozenset[str] = frozenset()  # the nodes whose casts are the base's, and no rule's


def quantize(
    graph: Graph,
    recipe: Recipe,
    samples: Iterable[Sample],
    prepare: Prepare,
    carefully: bool = False,
    on_progress: Callable[[float], None] = lambda share: None,
    has_cache: bool = False,
) -> Quantized:
    """Linear layers are rounded as soon as their inputs have been observed, and those statistics are then freed."""
    samples = iter(samples)
    first = list(itertools.islice(samples, 1))
    takes_floats = all(spec.type.dtype != "int64" or spec.is_mask for spec in graph.inputs.values())
    has_data = any(sample.representative for sample in first)
    choices = assign(graph, recipe, takes_floats and has_data, carefully, has_cache)
    samples = itertools.chain(first, samples)
    ranged = _values_that_exporters_scale(graph) if BASES[recipe.base].keeps_ranges else []
    ranged += [node.name for node in rounded_gemms(graph, choices, "conv") if _has_static_input(choices[node.name])]
    needs = dict.fromkeys(ranged, Needs())
    for value, need in _needs(graph, choices):
        needs[value] = needs.get(value, Needs()).joined(need)
    on_trial = [
        node.name for node in graph.nodes_of("attention") if node.name in choices and choices[node.name].tentative
    ]
    activations = rounded_activations(graph, choices) if BASES[recipe.base].integers else []
    probed, coarse_errors = with_coarse_errors(graph, activations)
    needs |= dict.fromkeys(coarse_errors.values(), _FOR_ERROR)
    observer = Observer(probed, needs, on_trial, _sequential_layers(graph, choices) if has_data else ())
    observed = observer.observations
    if needs and not has_data and any(rule.rounding == "gptq" for rule in recipe.rules):
        raise OctavoError("the rounding 'gptq' needs calibration data, or a tokenizer for the built-in text")

    filler = Filler(graph, recipe, choices, observed, coarse_errors)
    with np.errstate(all="ignore"):
        for done, values in enumerate(observer.stages(samples, prepare, filler.with_rounded_layers), 1):
            filler.fill_linears(values)
            on_progress(done / observer.stage_count)
        check_coarse_softmax(graph, recipe, [name for name in on_trial if filler.judge_attention(name)])
        nodes = [filler.filled(node) if node.name in choices else node for node in graph.nodes]
        filler.judge_activations()
        for node in nodes:
            filler.builder.add(coarse_form(node) if node.name in filler.coarse else node, merge=False)
    ranges, peaks = _for_exporters(graph, ranged, filler.plain_ranges, observed) if ranged else ({}, {})
    rounded = filler.builder.successor_to(graph, ranges=ranges, peaks=peaks).loaded()
    tentative = frozenset(name for name, choice in choices.items() if choice.may_be_spared)
    return Quantized(rounded, filler.noise, filler.clipped, tentative)


def _uses_gptq(graph: Graph, layer: Node, choice: Choice) -> bool:
    is_wanted = choice.rounding == "gptq" and "weight" in choice.casts
    return (
        is_wanted and not is_table(graph, layer.weight) and graph.constants[layer.weight].shape[1] <= DEEPEST_FOR_GPTQ
    )


def _sequential_layers(graph: Graph, choices: Mapping[str, Choice]) -> set[str]:
    """The layers that GPTQ fits to the rounded model's own activations. With 8 bits, those hardly differ."""
    layers = (
        layer for layer in rounded_gemms(graph, choices, "linear") if _uses_gptq(graph, layer, choices[layer.name])
    )
    return {layer.name for layer in layers if choices[layer.name].casts["weight"].format.grid.bits < 8}


def _has_static_input(choice: Choice) -> bool:
    return "input" in choice.casts and choice.casts["input"].format.is_static


def _for_exporters(
    graph: Graph, ranged: Iterable[str], plain_ranges: Mapping[str, tuple[float, float]], observed: Observations
) -> tuple[dict[str, tuple[float, float]], dict[str, dict[str, float]]]:
    seen = {value: observed.channels[value] for value in ranged if observed.channels[value].count}
    ranges = {value: (float(stats.lowest.min()), float(stats.highest.max())) for value, stats in seen.items()}
    peaks = {}
    for value in plain_ranges:
        if value in graph.producers and family_of(graph.producers[value]) == "activation":
            peaks[value] = _highest(observed.channels[value].highest)
    for value, stats in seen.items():
        if value in graph.producers and graph.producers[value].op == "linear":
            peaks[value] = _highest(np.maximum(stats.highest, -stats.lowest))
    return ranges | dict(plain_ranges), peaks


def _highest(channels: Array) -> dict[str, float]:
    return {str(channel): float(f"{channels[channel]:.4g}") for channel in np.argsort(-channels)[:_KEPT_PEAKS]}


def _values_that_exporters_scale(graph: Graph) -> list[str]:
    attention = [
        name
        for node in graph.nodes_of("attention")
        for name in (*map(node.operand, ("query", "key", "value")), node.name)
    ]
    return [*(node.name for node in graph.nodes_of("linear")), *attention]


def _needs(graph: Graph, choices: Mapping[str, Choice]) -> Iterable[tuple[str, Needs]]:
    for name, choice in choices.items():
        node = graph.producers[name]
        for slot, cast in choice.casts.items():
            if cast.format.is_static and (value := value_in(node, slot)):
                if is_flat(graph, value) and not cast.format.whole_tensor:
                    raise OctavoError(
                        f"the {slot} of {node} has no channels for {cast.format}. Scale it by the tensor."
                    )
                yield value, _FOR_RANGE
        is_masked = node.op == "linear" and choice.mask != DENSE and node.weight in graph.constants
        if is_masked and graph.constants[node.weight].shape[1] <= DEEPEST_FOR_GPTQ:
            yield node.input, Needs(hessian=True)
    for node in rounded_gemms(graph, choices, "conv"):
        yield node.input, _FOR_ERROR
    for layer in rounded_gemms(graph, choices, "linear"):
        yield layer.input, _FOR_ERROR._replace(hessian=_uses_gptq(graph, layer, choices[layer.name]))
