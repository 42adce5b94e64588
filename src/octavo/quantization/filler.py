"""Fills each slot that a recipe names with a finished cast, from what calibration observed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from octavo.formats import Scaled
from octavo.graph.casts import OUTPUT, PARAMETER_SLOTS, slots_of, value_in
from octavo.graph.ir import Cast, Graph, Node
from octavo.graph.ops.elementwise import COARSE_FORMS
from octavo.quantization.assignment import Choice, rounded_gemms
from octavo.quantization.bases import BASES
from octavo.quantization.coarsening import output_power, reading_layers
from octavo.quantization.convolutions import corrected_bias, estimated_noise
from octavo.quantization.linears import LinearFiller, sharing_groups
from octavo.quantization.observe import Observations
from octavo.quantization.parameters import Parameters
from octavo.quantization.ranges import Range, choose_range, no_real_tokens
from octavo.quantization.recipe import Recipe
from octavo.quantization.sparsity import DENSE

_MOST_ATTENTION_NOISE = 10 ** (-30 / 10)
_MOST_COARSE_NOISE = 10 ** (-15 / 10)  # as a share of the noise that rounding gives the same layer


class Filler:
    """Holds the rounded constants in its `builder`, and what it measured of each node."""

    def __init__(
        self,
        graph: Graph,
        recipe: Recipe,
        choices: Mapping[str, Choice],
        observed: Observations,
        coarse_errors: Mapping[str, str],
    ) -> None:
        self.graph, self.recipe, self.choices, self.observed = graph, recipe, choices, observed
        self._unjudged = dict(coarse_errors)
        self._groups = sharing_groups(rounded_gemms(graph, choices, "linear"), lambda layer: choices[layer.name].kind)
        self._seen: set[str] = set()
        self._finished: set[str] = set()  # the linear layers that were filled or withdrawn
        self._parameters = Parameters(graph, observed)
        self.builder = self._parameters.builder
        self.noise: dict[str, float] = {}
        self.clipped: dict[str, float] = {}
        self.coarse = {
            name for name, choice in choices.items() if choice.coarse and graph.producers[name].kind in COARSE_FORMS
        }
        self.plain_ranges: dict[str, tuple[float, float]] = {}  # for a target that cannot smooth
        self._linears: dict[str, Node] = {}  # done but for their output
        self._convolutions = {node.name for node in rounded_gemms(graph, choices, "conv")}
        self._static: dict[object, tuple[Cast, float]] = {}

    def fill_linears(self, newly_seen: Iterable[str]) -> None:
        """Quantizes the linear layers whose inputs are all observed. They go first, so that a table can share them."""
        self._seen.update(newly_seen)
        for group in [group for group in self._groups if self._seen.issuperset(layer.input for layer in group)]:
            self._groups.remove(group)
            self._fill_group(group)
        self.judge_activations(self._finished.issuperset)
        for value in self._seen & self.observed.channels.keys():
            if not self._is_still_needed(value):
                self.observed.channels[value].forget_rows()

    def _fill_group(self, group: list[Node]) -> None:
        self._finished.update(layer.name for layer in group)
        result = LinearFiller(self.graph, self.recipe, self.choices, self.observed, self._parameters).fill(group)
        if result is None:
            for layer in group:
                self.choices[layer.name].withdraw()
            return
        layers, fit = result
        self._linears |= {layer.name: layer for layer in layers}
        self.noise |= {layer.name: fit.noise for layer in layers if fit.noise is not None}
        self.clipped |= {layer.name: fit.ranges[layer.input].clipped for layer in layers if fit.ranges}
        if (format := self.choices[layers[0].name].format("input")) and format.whole_tensor:
            self.plain_ranges |= {value: found.bounds(format) for value, found in fit.plain_ranges.items()}

    def _is_still_needed(self, value: str) -> bool:
        """Whether a value's sampled rows and Hessian may yet decide something."""
        waiting = (user for user in self.graph.users[value] if user.name in self.choices)
        result = self.choices.get(value, Choice()).format(OUTPUT)
        is_static_result = result is not None and result.is_static
        is_error = value in self._unjudged.values()
        return is_static_result or is_error or any(user.name not in self._finished for user in waiting)

    def with_rounded_layers(self, graph: Graph) -> Graph:
        """A graph with the float one's nodes, in which the linear layers that are done are rounded."""
        return replace(
            graph,
            nodes=tuple(self._linears.get(node.name, node) for node in graph.nodes),
            constants={**graph.constants, **self.builder.constants},
            codes=dict(self.builder.codes),
            types={**graph.types, **self.builder.types},
        )

    def judge_attention(self, name: str) -> bool:
        """Whether attention stays int8. Unless a rule decides, it is also coarse if that passes the same test."""
        choice = self.choices[name]
        plain, coarse = (self.observed.attention_noise.get((name, form), np.inf) for form in (False, True))
        if not (self.observed.had_lifelike_inputs and plain <= _MOST_ATTENTION_NOISE):
            choice.withdraw()
            return False
        if coarse <= _MOST_ATTENTION_NOISE if choice.coarse is None else choice.coarse:
            self.coarse.add(name)
        self.noise[name] = coarse if name in self.coarse else plain
        return True

    def judge_activations(self, are_ready: Callable[[Iterable[str]], bool] = lambda layers: True) -> None:
        """Makes those coarse whose error is lost in the rounding of each layer that reads them. Those go first."""

        def hides(layer: Node, error: str) -> bool:
            inputs, errors = (self.observed.channels[value].sampled for value in (layer.input, error))
            if inputs is None or errors is None or layer.name not in self.noise:
                return False
            rounding = self.noise[layer.name] * output_power(self.graph, layer, inputs)
            return output_power(self.graph, layer, errors) < _MOST_COARSE_NOISE * rounding

        for name, error in list(self._unjudged.items()):
            layers = reading_layers(self.graph, self.graph.producers[name])
            if not are_ready(layer.name for layer in layers):
                continue
            del self._unjudged[name]
            if self.observed.had_lifelike_inputs and all(hides(layer, error) for layer in layers):
                self.coarse.add(name)

    def filled(self, node: Node) -> Node:
        choice, begun = self.choices[node.name], self._linears.get(node.name, node)
        inputs, casts = list(begun.inputs), dict(begun.casts)
        for slot, index in slots_of(node).items():
            value = value_in(node, slot)
            wanted = slot in choice.casts or (slot == "weight" and choice.mask != DENSE)
            if not wanted or (begun is not node and slot != OUTPUT):
                continue
            if slot in PARAMETER_SLOTS and index is not None and value in self.graph.constants:
                inputs[index], cast, gain, rotated = self._parameters.for_slot(node, slot, choice)
                casts |= {slot: cast} if cast else {}
                inputs[-1] = gain or inputs[-1]
                node = replace(node, attrs={"rotated": True}) if rotated else node
            else:
                casts[slot] = self._activation_cast(node, value, choice.casts[slot])
        filled = replace(node, inputs=tuple(inputs), casts=casts)
        return self._checked_convolution(node, filled) if node.name in self._convolutions else filled

    def _checked_convolution(self, plain: Node, filled: Node) -> Node:
        choice, seen = self.choices[plain.name], self.observed.channels[plain.input]
        integers = BASES[self.recipe.base].integers
        noise = estimated_noise(self.builder, plain, filled, seen)
        if choice.tentative and integers and not integers.accepts(noise):
            choice.withdraw()
            self._convolutions.remove(plain.name)
            self.clipped.pop(plain.name, None)
            return self.filled(plain)
        self.noise[plain.name] = noise
        if not (integers and seen.sampled and self.observed.had_lifelike_inputs) or "bias" in filled.casts:
            return filled
        bias = self.builder.constant(corrected_bias(self.builder, plain, filled, seen), f"{plain.weight}:bias")
        return filled.with_operands(bias=bias)

    def _activation_cast(self, node: Node, value: str | None, cast: Cast) -> Cast:
        format = cast.format
        if not (isinstance(format, Scaled) and format.static):
            return cast
        if (value, format) not in self._static:
            if value is None:  # attention's probabilities
                found = Range(format.scaling_for(np.zeros(1, np.float32), np.ones(1, np.float32)), 0)
            elif sampled := self.observed.channels[value].sampled:
                found = choose_range(format, sampled, self.recipe.ranges)
            else:
                raise no_real_tokens(node)
            self._static[value, format] = found.stored_in(cast, self.builder, value or "probabilities"), found.clipped
        cast, clipped = self._static[value, format]
        self.clipped[node.name] = max(clipped, self.clipped.get(node.name, 0))
        return cast
