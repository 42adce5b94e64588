"""Chooses a linear layer's smoothing and static range by the error that they leave in its output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from octavo.errors import OctavoError
from octavo.formats import Format, Scaled, Scaling
from octavo.graph import hadamard
from octavo.graph.ir import Array, Node
from octavo.quantization.assignment import Choice
from octavo.quantization.ranges import Range, choose_range
from octavo.quantization.smoothing import ROTATION_PAYS, Smoothing, propose_smoothings
from octavo.quantization.statistics import Channels, Sampled

_MEASURED_COLUMNS = 1024  # of a wider layer, such as a vocabulary, an even sample
_LEAST_DENSITY = 0.9


@dataclass(frozen=True)
class InputFit:
    """The smoothing and static ranges chosen for the inputs of a group of linear layers."""

    smoothing: Smoothing | None = None
    ranges: Mapping[str, Range] = field(default_factory=dict)  # by input
    noise: float | None = None  # the share of the output's power that is error, if there were rows to tell
    plain_ranges: Mapping[str, Range] = field(default_factory=dict)  # what they would be without smoothing


def measured_part(weight: Array) -> Array:
    """The rows of a weight by whose outputs its layer's noise is measured."""
    return weight[:: -(-len(weight) // _MEASURED_COLUMNS)]


def is_sparse(weight: Array) -> bool:
    part = measured_part(weight)
    return int(np.count_nonzero(part)) < _LEAST_DENSITY * part.size


def fit_group(
    layers: Sequence[Node],
    choice: Choice,
    weights: Mapping[str, Array],
    inputs: Mapping[str, Channels],
    smooths: bool,
    range_method: str,
) -> InputFit:
    input_format, weight_format = choice.format("input"), choice.format("weight")
    seen = {name: sampled for name, channels in inputs.items() if (sampled := channels.sampled)}
    if input_format is None or not input_format.is_static:
        seen = {name: sampled.tempered() for name, sampled in seen.items()}
    obstacle = _obstacle_to_rotation(input_format, list(weights.values()))
    if choice.rotate and obstacle:
        raise OctavoError(f"{layers[0]} cannot be rotated: {obstacle}")
    unchanged = Smoothing.none(next(iter(weights.values())).shape[1])
    if not seen:
        return InputFit(unchanged.with_rotation() if choice.rotate else None)
    readers = {name: [weights[layer.weight] for layer in layers if layer.input == name] for name in seen}
    readers = {name: list(map(measured_part, group)) for name, group in readers.items()}
    powers = {
        name: [seen[name].power(seen[name].rows @ weight.T) for weight in group] for name, group in readers.items()
    }

    def measure(smoothing: Smoothing | None) -> InputFit:
        ranges, shares = {}, []
        for name, group in readers.items():
            sampled = seen[name] if smoothing is None else seen[name].map(smoothing.input)
            group = group if smoothing is None else list(map(smoothing.weight, group))
            if isinstance(input_format, Scaled) and input_format.static:
                ranges[name] = _range_for(input_format, sampled, np.concatenate(group)[:: len(group)], range_method)
            rows = sampled.rows
            rounded = _cast(input_format, rows, ranges[name].scaling if name in ranges else None)
            for weight, power in zip(group, powers[name], strict=True):
                error = rounded @ _cast(weight_format, weight).T - rows @ weight.T
                shares.append(sampled.power(error) / power if power else 0.0)
        return InputFit(smoothing, ranges, float(np.mean(shares)))

    proposals = []
    if smooths and input_format is not None:
        proposals = propose_smoothings(list(inputs.values()), list(weights.values()), input_format.is_static)
    fits = list(map(measure, [None, *proposals]))
    best = min(fits[1:] if choice.smooth and proposals else fits, key=lambda fit: fit.noise or 0)
    if choice.rotate or (choice.rotate is None and smooths and not obstacle):
        rotated = measure((proposals[-1] if proposals else unchanged).with_rotation())
        # At a few bits, GPTQ gains far more from rotation than rounding to the nearest shows here.
        is_narrow = choice.rounding == "gptq" and proposals and weight_format and weight_format.grid.bits < 8
        most = 1 / ROTATION_PAYS if is_narrow else ROTATION_PAYS
        best = rotated if choice.rotate or (rotated.noise or 0) < most * (best.noise or 0) else best
    return replace(best, plain_ranges=fits[0].ranges)


def _obstacle_to_rotation(format: Format | None, weights: Sequence[Array]) -> str | None:
    if format is None or format.is_static or format.whole_tensor:
        return "its input is not rounded with scales that each row finds for itself"
    if not hadamard.can_rotate(depth := weights[0].shape[1]):
        return f"its {depth} inputs are not a multiple of {hadamard.RUN}"
    if any(map(is_sparse, weights)):
        return "it is sparse, and would lose its zeros"
    return None


def _cast(format: Format | None, values: Array, scaling: Scaling | None = None) -> Array:
    return values if format is None else format.round_trip(values, scaling)


def _range_for(format: Scaled, sampled: Sampled, weight: Array, method: str) -> Range:
    importance = np.einsum("ij,ij->j", weight, weight, dtype=np.float64)
    return choose_range(format, sampled, method, lambda error: error @ weight.T, importance + 1e-100)
