"""Calibration: streams samples through the float graph in constant memory, and keeps statistics of its values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.coarse import coarse_form
from octavo.graph.ir import Array, Graph, Trait
from octavo.graph.ops.attention import HIDDEN, INT8_CASTS, real_tokens
from octavo.quantization.stages import Prepare, Sample, Stages, Stream, Values
from octavo.quantization.statistics import Channels, Needs
from octavo.support.noise import without_padding

_FLAT_SAMPLE = 1 << 16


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


class Observer:
    """Gathers the statistics that `needs` asks for, and tries int8 in each of the `attentions`, a stage at a time.

    The layers in `sequential` also get the Hessian of their input as the rounded layers before them give it.
    """

    def __init__(
        self, graph: Graph, needs: Mapping[str, Needs], attentions: Iterable[str], sequential: Collection[str] = ()
    ) -> None:
        self._graph, self._is_sequential = graph, bool(sequential)
        probed, self._twins = _with_int8_twins(graph, attentions)
        self._flat = {value for value, need in needs.items() if need.rare_rows and is_flat(graph, value)}
        self.observations = Observations(
            {
                value: Channels(Needs(_FLAT_SAMPLE, True) if value in self._flat else need)
                for value, need in needs.items()
            }
        )
        hessians = [value for value, need in needs.items() if need.hessian]
        costs = {value: 4 * sizes.evaluate(graph.types[value].shape[-1], {}) ** 2 for value in hessians}
        self._stages = Stages(probed, costs, sequential)
        watched = [value for value in probed.types if value in needs or value in self._twins]
        self._markers = {value: _padding_marker(graph, value) for value in watched}
        self.stage_count = 1 + max(map(self._stages.of, watched), default=-1)

    def stages(
        self, samples: Iterable[Sample], prepare: Prepare, rounded: Callable[[Graph], Graph] | None = None
    ) -> Iterator[list[str]]:
        """Yields the values that each stage has finished. `rounded` gives a graph the layers that are done so far."""
        stream = Stream(self._stages, self.stage_count - 1, samples, prepare)
        for stage in range(self.stage_count):
            values = [value for value in self._markers if self._stages.of(value) == stage]
            twins = (twin for value in values for twin in self._twins.get(value, ()))
            wanted = [*values, *twins, *filter(None, map(self._markers.get, values))]
            twin = rounded(self._stages.graph) if rounded and self._is_sequential and stage else None
            for sample, found in stream.advance(wanted, twin):
                self.observations.had_data |= sample.representative
                self.observations.had_lifelike_inputs |= sample.lifelike
                for value in values:
                    self._add(sample, value, *found)
            yield values

    def _add(self, sample: Sample, value: str, found: Values, drifted: Values | None = None) -> None:
        marker, is_flat = found.get(self._markers[value] or ""), value in self._flat
        rows = _real_rows(found[value], marker, is_flat)
        if not np.isfinite(rows).all():
            where = self._graph.producers.get(value, f"the input {value!r}")
            raise OctavoError(f"{sample.label} gives NaN or infinity at a real token, first seen in {where}")
        if channels := self.observations.channels.get(value):
            channels.add(rows, sample.representative)
            if channels.correlations and sample.representative and not sample.held_out and rows.size:
                channels.correlations.add(rows, _real_rows(drifted[value], marker, is_flat) if drifted else None)
        if value in self._twins and rows.any():
            power, worst = np.square(rows).sum(dtype=np.float64), self.observations.attention_noise
            for coarse, twin in zip((False, True), self._twins[value], strict=True):
                error_rows = _real_rows(found[twin] - found[value], marker, False)
                noise = float(np.square(error_rows).sum(dtype=np.float64) / power)
                worst[value, coarse] = max(noise, worst.get((value, coarse), 0))
