"""Calibration: streams samples through the float graph in constant memory, and keeps statistics of its values."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from octavo.errors import OctavoError, blaming
from octavo.graph.builder import Builder
from octavo.graph.coarse import coarse_form
from octavo.graph.ir import Array, Graph, Trait
from octavo.graph.ops.attention import HIDDEN, INT8_CASTS, real_tokens
from octavo.quantization.statistics import Channels, Needs
from octavo.support.noise import without_padding

Runner = Callable[[Any], Mapping[str, Array]]
Prepare = Callable[[Graph], Runner]

_FLAT_SAMPLE = 1 << 16


@dataclass(frozen=True)
class Sample:
    """One calibration batch, with inputs as `run` takes them."""

    label: str
    inputs: Any
    representative: bool = True  # if not, it only serves to measure error
    lifelike: bool = True  # if not, it may be noise or zeros, on which a small error proves nothing


@dataclass
class Observations:
    """What calibration saw.

    `attention_noise` is the worst share of output power that int8 turned to error, by name and whether it was coarse.
    """

    channels: dict[str, Channels]
    attention_noise: dict[tuple[str, bool], float] = field(default_factory=dict)
    had_data: bool = False
    had_lifelike_inputs: bool = False


def _with_int8_twins(graph: Graph, names: Iterable[str]) -> tuple[Graph, dict[str, list[str]]]:
    """Adds two int8 forms of each attention: the plain one, and the coarse."""
    builder, twins = Builder.extending(graph), {}
    for name in names:
        plain = replace(graph.producers[name], casts=INT8_CASTS)
        forms = plain, coarse_form(plain)
        twins[name] = [builder.add(replace(form, name=builder.fresh_name(f"{name}.int8"))) for form in forms]
    return builder.successor_to(graph, outputs={value: value for value in builder.producers}), twins


def is_flat(graph: Graph, value: str) -> bool:
    """Whether a value has no channels, or may hold an additive mask. Its elements are then observed one by one."""
    users = graph.users[value]
    later = [*users, *(last for user in users if user.kind in ("add", "where") for last in graph.users[user.name])]
    feeds_softmax = any(user.op == "softmax" for user in later) and not any(user.has(Trait.GEMM) for user in users)
    return feeds_softmax or not isinstance(graph.types[value].shape[-1], int)


def _padding_marker(graph: Graph, value: str) -> str | None:
    """A key mask, or else an attention's additive bias, that shows which of a value's tokens are padding."""
    biases = filter(None, (node.bias for node in graph.nodes_of("attention")))
    fitting = (bias for bias in biases if graph.types[bias].shape[::3] == graph.types[value].shape[:2])
    return real_tokens(graph, value) or next(fitting, None)


def _real_rows(values: Array, marker: Array | None, flat: bool) -> Array:
    mask: Any = marker if marker is None or marker.dtype == bool else (marker > HIDDEN).any(axis=(1, 2))
    values = without_padding(values, mask)
    # A masked score is near HIDDEN at the highest.
    return values[~(values <= 0.9 * HIDDEN)].reshape(-1, 1) if flat else values.reshape(-1, values.shape[-1])


def observe(
    graph: Graph, needs: Mapping[str, Needs], attentions: Iterable[str], samples: Iterable[Sample], prepare: Prepare
) -> Observations:
    """Gathers the statistics that `needs` asks for, and tries int8 in each of the `attentions`."""
    probed, twins = _with_int8_twins(graph, attentions)
    flat = {value for value, need in needs.items() if need.rare_rows and is_flat(graph, value)}
    observations = Observations(
        {value: Channels(Needs(_FLAT_SAMPLE, True) if value in flat else need) for value, need in needs.items()}
    )
    markers = {value: _padding_marker(graph, value) for value in (*needs, *twins)}
    wanted = {*markers, *itertools.chain(*twins.values()), *filter(None, markers.values())}
    in_order = {value: value for value in probed.types if value in wanted}
    if not in_order:
        return observations
    run = prepare(probed.extract(in_order, list(graph.inputs)))

    for sample in samples:
        with blaming(sample.label):
            found = run(sample.inputs)
        observations.had_data |= sample.representative
        observations.had_lifelike_inputs |= sample.lifelike
        for value in filter(markers.__contains__, in_order):
            marker = found.get(markers[value] or "")
            rows = _real_rows(found[value], marker, value in flat)
            if not np.isfinite(rows).all():
                where = graph.producers.get(value, f"the input {value!r}")
                raise OctavoError(f"{sample.label} gives NaN or infinity at a real token, first seen in {where}")
            if channels := observations.channels.get(value):
                channels.add(rows, sample.representative)
            if value in twins and rows.any():
                power, worst = np.square(rows).sum(dtype=np.float64), observations.attention_noise
                for coarse, twin in zip((False, True), twins[value], strict=True):
                    error_rows = _real_rows(found[twin] - found[value], marker, False)
                    noise = float(np.square(error_rows).sum(dtype=np.float64) / power)
                    worst[value, coarse] = max(noise, worst.get((value, coarse), 0))
    return observations
