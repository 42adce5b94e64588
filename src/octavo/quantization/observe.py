"""Streams samples through the float graph, in constant memory, and keeps what the recipe decides by."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Cast, Graph
from octavo.graph.ops.attention import INT8_CASTS, real_tokens

Runner = Callable[[Any], Mapping[str, Array]]
Prepare = Callable[[Graph], Runner]

_KEPT_ROWS = 256


@dataclass(frozen=True)
class Sample:
    """Inputs as `run` takes them. One that is not `representative` only serves to measure error."""

    label: str
    inputs: Any
    representative: bool = True


@dataclass
class Channels:
    """Each channel's moments over the real tokens of one value, and a uniform sample of its rows."""

    count: int = 0
    sums: Array | float = 0.0
    squares: Array | float = 0.0
    rows: Array | None = None
    _tickets: Array = field(default_factory=lambda: np.zeros(0))
    _random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def add_moments(self, rows: Array) -> None:
        wide = rows.astype(np.float64)
        self.count += len(rows)
        self.sums = self.sums + wide.sum(axis=0)
        self.squares = self.squares + np.einsum("ij,ij->j", wide, wide)

    def add_rows(self, rows: Array) -> None:
        tickets = np.concatenate([self._tickets, self._random.random(len(rows))])
        kept = np.argsort(tickets)[:_KEPT_ROWS]
        self.rows = (rows if self.rows is None else np.concatenate([self.rows, rows]))[kept]
        self._tickets = tickets[kept]


@dataclass
class Observations:
    """`attention_noise` is the worst share of an attention's output power that int8 turned to error, in any sample."""

    channels: dict[str, Channels]
    attention_noise: dict[str, float] = field(default_factory=dict)


def _with_int8_twins(graph: Graph, names: Iterable[str], casts: Mapping[str, Cast]) -> tuple[Graph, dict[str, str]]:
    builder = Builder.extending(graph)
    twins = {
        name: builder.add(replace(graph.producers[name], name=builder.fresh_name(f"{name}.int8"), casts=casts))
        for name in names
    }
    return builder.successor_to(graph, outputs={value: value for value in builder.producers}), twins


def observe(
    graph: Graph, values: Iterable[str], attentions: Iterable[str], samples: Iterable[Sample], prepare: Prepare
) -> Observations:
    probed, twins = _with_int8_twins(graph, attentions, INT8_CASTS)
    observations = Observations({value: Channels() for value in values})
    masks = {value: real_tokens(graph, value) for value in (*observations.channels, *twins)}
    wanted = {*masks, *twins.values(), *filter(None, masks.values())}
    in_order = {value: value for value in probed.types if value in wanted}
    if not in_order:
        return observations
    run = prepare(probed.extract(in_order, list(graph.inputs)))

    for sample in samples:
        try:
            found = run(sample.inputs)
        except OctavoError as error:
            raise OctavoError(f"{sample.label}: {error}") from None

        def real_rows(value: str, like: str, found: Mapping[str, Array] = found) -> Array:
            mask = masks[like]
            return (found[value] if mask is None else found[value][found[mask]]).reshape(-1, found[value].shape[-1])

        for value in filter(masks.__contains__, in_order):
            rows = real_rows(value, value)
            if not np.isfinite(rows).all():
                where = graph.producers.get(value, f"the input {value!r}")
                raise OctavoError(f"{sample.label} gives NaN or infinity at a real token, first seen in {where}")
            if channels := observations.channels.get(value):
                if sample.representative:
                    channels.add_moments(rows)
                if sample.representative or not channels.count:
                    channels.add_rows(rows)
            if value in twins and rows.any():
                noise = np.square(real_rows(twins[value], value) - rows).sum(dtype=np.float64) / np.square(rows).sum(
                    dtype=np.float64
                )
                observations.attention_noise[value] = max(float(noise), observations.attention_noise.get(value, 0))
    return observations
