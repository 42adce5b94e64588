"""Sums the layers' shares of the error by kind of layer."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from octavo.debugging.records import Kind, LayerRecord

_WITH_OWN_MODULES = ("linear", "conv", "embedding")


def _kind_of(layer: LayerRecord) -> str:
    path = re.sub(r"\d+", "*", layer.module)
    if not path.strip("*."):
        return layer.op
    return path if layer.op in _WITH_OWN_MODULES else f"{path} ({layer.op})"


def by_kind(layers: Sequence[LayerRecord]) -> dict[str, list[LayerRecord]]:
    """The kinds with any error, most harmful first."""
    kinds = defaultdict(list)
    for layer in layers:
        if layer.cause:
            kinds[_kind_of(layer)].append(layer)
    return dict(sorted(kinds.items(), key=lambda entry: -sum(layer.share for layer in entry[1])))


def summed_by_kind(layers: Sequence[LayerRecord]) -> list[Kind]:
    kinds = []
    for name, members in by_kind(layers).items():
        share, weights = sum(one.share for one in members), sum(one.share * one.weight_part for one in members)
        kinds.append(Kind(name, len(members), share, weights, max(0.0, share - weights)))
    return kinds
