"""Finds the queries, keys and values that attention can read in place, out of a product's result.

Before that, the product's epilogue may normalize each head and turn it by its token's position.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from octavo.graph import sizes
from octavo.graph.builder import Declined
from octavo.graph.ir import Array, Graph, Node
from octavo.graph.ops.attention import QUERY_KEY_VALUE
from octavo.graph.sizes import Shape
from octavo.runtime.lowering.features import FeatureFlow, Features, is_read_only_by, plain_terms


@dataclass(frozen=True)
class Table:
    """A value that has a row of numbers for each token, or one that broadcasts to that."""

    value: str
    shape: Shape  # as [batch or 1, tokens or 1, entries]


@dataclass(frozen=True)
class Rotation:
    """Rotary positions, as `Rotation` in native/kernels/api.h."""

    pairs: int
    interleaved: bool
    cosines: Table
    sines: Table


@dataclass(frozen=True)
class Heads:
    """One of attention's operands, as a run of a layer's columns."""

    value: str
    features: Features
    first: int
    count: int
    depth: int
    rotation: Rotation | None


def heads_of(graph: Graph, flow: FeatureFlow, attention: Node) -> dict[str, Heads | Declined]:
    """The heads of each of an attention's operands that can be followed back to a layer."""
    values = {operand: attention.operand(operand) for operand in QUERY_KEY_VALUE}
    by_layer: dict[str, dict[str, Heads | Declined]] = defaultdict(dict)
    for operand, value in values.items():
        if value in flow and graph.types[flow[value].layer.name].rank == 3:
            count = attention.attrs["heads" if operand == "query" else "key_heads"]
            by_layer[flow[value].layer.name][operand] = _as_heads(graph, flow, value, count) or Declined(
                f"the {operand} is not a run of its layer's columns, each head normalized and rotated at most"
            )
    others = {name for at, name in enumerate(attention.inputs) if name and at >= len(QUERY_KEY_VALUE)}
    found: dict[str, Heads | Declined] = {}
    for operands in by_layer.values():
        heads = [each for each in operands.values() if isinstance(each, Heads)]
        nodes = frozenset[str]().union(*(each.features.nodes for each in heads))
        runs = sorted((each.first, each.first + each.count * each.depth) for each in heads)
        overlap = any(start < end for (_, end), (start, _) in itertools.pairwise(runs))
        declined = next((each for each in operands.values() if isinstance(each, Declined)), None)
        if declined is None and (
            overlap or not is_read_only_by(graph, nodes, attention, {each.value for each in heads} - others)
        ):
            declined = Declined(f"the {next(iter(operands))}'s layer has other readers")
        found |= operands if declined is None else dict.fromkeys(operands, declined)
    return found


def _as_heads(graph: Graph, flow: FeatureFlow, value: str, count: int) -> Heads | None:
    features = flow[value]
    terms, depth = features.terms.copy(), len(features.terms) // count
    first = int(terms["column"][terms["sign"] != 0].min())
    if norm := features.norm:
        normalized = flow[norm.name]
        if (normalized.first_column, normalized.terms.size, normalized.terms.shape[-2]) != (first, terms.size, depth):
            return None
    if features.first_column is not None:
        return Heads(value, features, first, count, depth, None)

    # Each feature's own column goes first.
    is_swapped = terms["column"][:, 0] != first + np.arange(len(terms))
    terms[is_swapped] = terms[is_swapped, ::-1]
    pairs, interleaved = int(np.count_nonzero(terms["sign"][:depth, 1])) // 2, int(terms["column"][0, 1]) == first + 1
    ids = terms["table"][0].tolist()
    if not pairs or min(ids) < 0:
        return None
    cosines, sines = (_table(graph, features, flow.tables[index]) for index in ids)
    entries = cosines.shape[-1] if cosines and sines and cosines.shape[-1] == sines.shape[-1] else None
    if not cosines or not sines or entries not in (pairs, 2 * pairs):
        return None
    expected = _rotated(
        plain_terms(first, len(terms)).reshape(count, depth, 2), pairs, interleaved, ids, entries == pairs
    )
    rotation = Rotation(pairs, interleaved, cosines, sines)
    return Heads(value, features, first, count, depth, rotation) if np.array_equal(terms, expected) else None


def _table(graph: Graph, features: Features, value: str) -> Table | None:
    ranks = {graph.types[user.name].rank for user in graph.users[value] if user.name in features.nodes}
    if len(ranks) != 1:
        return None
    shape = (1,) * (ranks.pop() - graph.types[value].rank) + graph.types[value].shape
    return Table(value, (*shape[:2], sizes.product(shape[2:])))


def _rotated(terms: Array, pairs: int, interleaved: bool, tables: list[int], by_pair: bool) -> Array:
    """What a rotation makes of plain [heads, depth, 2] terms, flat."""
    places = np.arange(2 * pairs)
    pair, is_second = (places // 2, places % 2) if interleaved else (places % pairs, places // pairs)
    turned = terms[:, : 2 * pairs]
    turned["column"][..., 1] = turned["column"][..., 0] + (1 - 2 * is_second) * (1 if interleaved else pairs)
    turned["sign"][..., 1] = 2 * is_second - 1
    turned["table"], turned["entry"] = tables, (pair if by_pair else places)[:, None]
    return terms.reshape(-1, 2)
