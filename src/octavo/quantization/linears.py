"""Fills the input, weight and bias slots of linear layers, which smoothing ties together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.quantization.assignment import Choice
from octavo.quantization.bases import BASES
from octavo.quantization.correlations import JointCorrelations
from octavo.quantization.encoding import Gptq
from octavo.quantization.fitting import InputFit, fit_group, is_sparse
from octavo.quantization.observe import Observations
from octavo.quantization.parameters import Parameter, Parameters
from octavo.quantization.ranges import no_real_tokens
from octavo.quantization.recipe import Recipe
from octavo.quantization.rounding import Curvature
from octavo.quantization.smoothing import Smoothing

_UNEVEN_COLUMNS = 30


def is_table(graph: Graph, weight: str) -> bool:
    """Whether a weight is also looked up. GPTQ must not move such a one's rows."""
    return any(user.op == "embedding" for user in graph.users[weight])


def sharing_groups(layers: Sequence[Node], kind: Callable[[Node], object]) -> list[list[Node]]:
    """Groups the layers of one kind that share an input or a weight, and so their smoothing and their GEMM."""

    def shares(layer: Node, other: Node) -> bool:
        return bool({other.input, other.weight} & {layer.input, layer.weight}) and kind(layer) == kind(other)

    groups: list[list[Node]] = []
    for layer in layers:
        joined = [group for group in groups if any(shares(layer, other) for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append([*(other for group in joined for other in group), layer])
    return groups


@dataclass(frozen=True)
class LinearFiller:
    graph: Graph
    recipe: Recipe
    choices: Mapping[str, Choice]
    observed: Observations
    parameters: Parameters

    def fill(self, layers: Sequence[Node]) -> tuple[list[Node], InputFit] | None:
        """Quantizes one sharing group, or returns None if it had better stay in float."""
        choice, integers = self.choices[layers[0].name], BASES[self.recipe.base].integers
        masked = {layer.weight: self.parameters.masked(layer, layer.weight, choice.mask) for layer in layers}
        weights = {name: values for name, (values, _) in masked.items()}
        inputs = {layer.input: self.observed.channels[layer.input] for layer in layers}
        smooths = integers is not None if choice.smooth is None else choice.smooth
        fit = fit_group(layers, choice, weights, inputs, smooths, self.recipe.ranges)
        if choice.tentative and integers is not None:
            is_blind = not self.observed.had_data and any(map(self._may_read_unscaled_features, layers))
            if is_blind or not integers.accepts(fit.noise or 0):
                return None

        smoothing, input_casts = fit.smoothing, self._input_casts(layers, choice.casts.get("input"), fit)
        gain = next((cast.multiplier for cast in input_casts.values()), None)
        stored, rotated = {}, smoothing is not None and smoothing.rotated
        gptq_for = functools.cache(functools.partial(self._gptq, smoothing))  # Q, K and V share one factor
        for name, (values, kept) in masked.items():
            gptq = None
            if choice.rounding == "gptq":
                readers = tuple(dict.fromkeys(layer.input for layer in layers if layer.weight == name))
                kept = values != 0 if kept is None and is_sparse(values) else kept
                gptq = Gptq() if is_table(self.graph, name) else replace(gptq_for(readers), kept=kept)
            values = values if smoothing is None else smoothing.weight(values)
            stored[name] = self.parameters.store(name, values, choice.format("weight"), gptq)._replace(
                gain=gain, rotated=rotated
            )
            self.parameters.offer(name, choice, stored[name])

        biases: dict[object, Parameter | None] = {}
        filled = []
        for layer in layers:
            x, weight = layer.input, layer.weight
            key = weight, layer.bias, self.choices[layer.name].format("bias")
            bias = biases[key] = biases.get(key) or self._bias(layer, weights[weight], smoothing)
            casts = {"input": input_casts.get(x), "weight": stored[weight].cast, "bias": bias.cast if bias else None}
            operands = x, stored[weight].name, bias.name if bias else None
            filled.append(replace(layer, inputs=operands, casts={slot: cast for slot, cast in casts.items() if cast}))
        return filled, fit

    def _bias(self, layer: Node, weight: Array, smoothing: Smoothing | None) -> Parameter | None:
        name = layer.bias
        values = None if name is None else self.graph.constants[name]
        values = values if smoothing is None else smoothing.bias(weight, values)
        format = self.choices[layer.name].format("bias")
        return None if values is None else self.parameters.store(name or f"{layer.weight}:bias", values, format)

    def _input_casts(self, layers: Sequence[Node], cast: Cast | None, fit: InputFit) -> dict[str, Cast]:
        builder, stem = self.parameters.builder, layers[0].weight
        if cast is None:
            return {}
        if fit.smoothing is not None:
            offset = builder.constant(fit.smoothing.offset, f"{stem}:input_offset")
            multiplier = builder.constant(fit.smoothing.multiplier, f"{stem}:input_multiplier")
            cast = replace(cast, offset=offset, multiplier=multiplier, rotated=fit.smoothing.rotated)
        for layer in layers:
            if cast.format.is_static and layer.input not in fit.ranges:
                raise no_real_tokens(layer)
        static = {value: found.stored_in(cast, builder, value) for value, found in fit.ranges.items()}
        return {layer.input: cast for layer in layers} | static

    def _gptq(self, smoothing: Smoothing | None, inputs: Iterable[str]) -> Gptq:
        """What GPTQ needs for a weight that multiplies these inputs."""
        seen = JointCorrelations(self.observed.channels[name].correlations for name in inputs)
        centre = smoothing.offset if smoothing else 0

        def smoothed(sums: Array | None) -> Array | None:
            return smoothing.correlation(sums) if smoothing and sums is not None else sums

        hessian = smoothed(seen.hessian_about(centre))
        if hessian is None or not np.isfinite(hessian).all():
            return Gptq()
        curvature = Curvature(hessian, seen.count)
        del hessian
        return Gptq(curvature, smoothed(seen.drift_about(centre)))

    def _may_read_unscaled_features(self, layer: Node) -> bool:
        """Whether it is a first layer with some far smaller weight columns, a sign of far larger raw features.

        Int8 would lose the others, and an example that is only a placeholder cannot show it.
        """
        graph = self.graph
        before = [graph.producers[name].op for name in graph.ancestors([layer.input]) if name in graph.producers]
        columns = np.abs(graph.constants[layer.weight]).max(axis=0)
        uneven = ((columns > 0) & (columns * _UNEVEN_COLUMNS < np.median(columns))).any()
        return bool(uneven) and not {"linear", "norm", "embedding"}.intersection(before)
