"""Reads attention's additive bias by what it means, into a key mask, causality, a window and tables by distance.

Those fields let the runtime skip padding and keep memory linear in length. Whatever is not understood stays
in the bias, which is slower and still right.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from octavo.compiler.passes.distances import by_distance
from octavo.compiler.passes.heads import keep_heads_by_token
from octavo.compiler.passes.positions import PositionReader, PositionTerm, with_positions
from octavo.compiler.passes.simplify import counted_axis, reshape_alike
from octavo.graph.builder import Builder, Declined, rewrite
from octavo.graph.interpreter import run_node
from octavo.graph.ir import Array, Graph, Node, Trait
from octavo.graph.meanings import as_function_of, chain_sources, only_moves_ones
from octavo.graph.ops.attention import HIDDEN
from octavo.graph.patterns import before_views, call, match, number_in, producer
from octavo.graph.sizes import Size

# The lengths that are covered where a model sets no limit: by a stored table, and by the search for a mask's edges.
_LONGEST_TABLE, _LONGEST_MASK = 1 << 14, 1 << 20
_SWAMPING = -1e30  # a fill that leaves no trace of the score that it is added to


def read_masks(graph: Graph) -> Graph:
    tabulated = functools.cache(_tabulated)  # layers usually share their masks and biases

    def rule(builder: Builder, node: Node) -> str | None:
        return _Reader(builder, node, tabulated).attention() if _has_bias(node) else None

    return rewrite(keep_heads_by_token(graph), rule)


def unread_bias(builder: Builder, node: Node) -> Declined | None:
    """Why `read_masks` leaves some of this node's bias as it is."""
    unread = _Reader(builder, node, _tabulated).unread if _has_bias(node) else []
    return Declined(" and ".join(dict.fromkeys(why for _, why in unread))) if unread else None


def _has_bias(node: Node) -> bool:
    return node.op == "attention" and node.bias is not None and not node.attrs["query_start"]


def _tabulated(builder: Builder, value: str, length: Size) -> Array | None:
    return by_distance(builder, value, length, _LONGEST_MASK if builder.dtype(value) == "bool" else _LONGEST_TABLE)


def _terms(builder: Builder, bias: str) -> Iterator[str]:
    """What adds up to a bias. Filling part of a term with a mask's value is adding that mask."""
    for term in _split(builder, bias, "add"):
        node = producer(builder, term, "where")
        condition, *choices = node.operands if node else ("", "", "")
        fills = [number_in(builder, choice) for choice in choices]
        hiding = [fill is not None and fill <= HIDDEN for fill in fills]
        if None in fills and any(hiding):
            mask = builder.apply("where", condition, *(fill or 0.0 for fill in fills))
            yield builder.with_rank(mask, 4)
            yield from _terms(builder, builder.with_rank(choices[hiding.index(False)], 4))
        else:
            yield term


def _split(builder: Builder, value: str, function: str) -> Iterator[str]:
    """The operands of a nest of one function, each with the axes that it depends on and the nest's rank."""
    rank = builder.types[value].rank
    node = builder.producers.get(value)
    if node is not None and node.kind in (function, "broadcast"):
        for operand in node.operands:
            yield from _split(builder, builder.with_rank(operand, rank), function)
    elif node and only_moves_ones(builder, node) and (inner := producer(builder, node.input, function, "broadcast")):
        for part in _split(builder, inner.name, function):
            yield reshape_alike(builder, part, builder.shape(inner.name), builder.shape(value))
    else:
        yield value


def _truth_table(builder: Builder, value: str) -> tuple[str, Array] | None:
    """A boolean and what `value` is where that is false and true, if it is a function of one boolean or mask."""
    shape = builder.shape(value)
    node = builder.producers.get(value)
    if node is not None and only_moves_ones(builder, node):
        found = _truth_table(builder, node.input)
        return found and (builder.reshape(found[0], shape), found[1])
    if value in builder.inputs and builder.inputs[value].is_mask:
        return builder.convert(value, "bool"), np.array([0, 1], builder.dtype(value))
    for source in reversed(chain_sources(builder, value)):
        function, found = as_function_of(builder, value, source), _truth_table(builder, source)
        if function and found:
            return builder.reshape(found[0], shape), function(found[1])
    return (value, np.array([False, True])) if builder.dtype(value) == "bool" else None


def _true_where(builder: Builder, flag: str, table: Array) -> str:
    """The boolean that is `table[flag]`."""
    if table[0] == table[1]:
        return builder.scalar(bool(table[0]), "bool")
    return flag if table[1] else builder.apply("not", flag)


def _mask_of_both(builder: Builder, visible: str) -> str | None:
    """The [batch, tokens] mask that a query and a key must both be in to be `visible`, if that is all it takes."""
    batch, _, _, tokens = builder.shape(visible)
    for source in (visible, *chain_sources(builder, visible)):
        node, function = producer(builder, source, Trait.POINTWISE), as_function_of(builder, visible, source)
        if node is None or node.casts or function is None or len(node.operands) != 2:
            continue
        shapes = {builder.shape(builder.with_rank(name, 4)) for name in node.operands}
        first, second = (_truth_table(builder, name) for name in node.operands)
        if shapes != {(batch, 1, 1, tokens), (batch, 1, tokens, 1)} or first is None or second is None:
            continue
        flag, other = (_plainest(builder, builder.reshape(found[0], (batch, tokens))) for found in (first, second))
        pairs = function(run_node(node, [first[1][:, None], second[1]], {}, {}))
        if flag == other and pairs.sum() == pairs.trace() == 1:
            return _true_where(builder, flag, pairs.diagonal())
    return None


class _Reader:
    """Moves each term of an attention node's bias that it understands into the node's other operands and attributes."""

    def __init__(self, builder: Builder, node: Node, tabulated: Callable[[Builder, str, Size], Array | None]) -> None:
        self.builder, self.node, self.tabulated = builder, node, tabulated
        self.attrs = dict(node.attrs)
        self.batch, self.queries, _ = builder.shape(node.operand("query"))
        self.keys = builder.shape(node.operand("key"))[1]
        self.unread: list[tuple[str, str]] = []  # terms, each with the reason
        self.bands: dict[str, tuple[float, float]] = {}  # by term: the least and most that a visible key is behind
        self.positions: list[PositionTerm] = []
        terms = list(_terms(builder, node.operand("bias")))
        pair_masks = {term: self._pair_mask(term) for term in terms}
        for term in terms:
            if pair_masks[term] is None:
                self._read_term(term)
        for term, mask in pair_masks.items():
            if mask is not None and not self._read_pair_mask(mask, sum(map(bool, pair_masks.values()))):
                self._read_term(term)
        self._read_bands()

    def attention(self) -> str:
        terms = [term for term, _ in self.unread]
        bias = self.builder.total(*terms) if terms else None
        node = with_positions(self.builder, self.node, self.positions) if self.positions else self.node
        return self.builder.emit_like(node.with_operands(bias=bias), **self.attrs)

    def _pair_mask(self, term: str) -> str | None:
        """The mask of a term that swamps each score whose query or key is outside it."""
        builder, found = self.builder, _truth_table(self.builder, term)
        if found is None or found[1].max() != 0 or not -math.inf < found[1].min() <= _SWAMPING:
            return None
        mask = _mask_of_both(builder, builder.with_rank(_true_where(builder, found[0], found[1] == 0), 4))
        return mask if mask and builder.shape(mask) == (self.batch, self.queries) == (self.batch, self.keys) else None

    def _read_pair_mask(self, mask: str, count: int) -> bool:
        """A masked query weighs all keys alike only if nothing else hides any."""
        table = self.node.optional("distance_bias")
        others = [count > 1, self.unread, self.bands, self.node.optional("key_mask"), self.attrs["causal"]]
        if any(others) or self.attrs["window"] is not None or (table and self.builder.constants[table].min() <= HIDDEN):
            return False
        self.node, self.attrs["masks_queries"] = self.node.with_operands(key_mask=mask), True
        return True

    def _read_positions(self, term: str) -> bool:
        found = PositionReader(self.builder, self.node, self._by_distance).terms(term) or []
        terms = self.positions + found
        if (
            not found
            or len({term.operand for term in terms}) < len(terms)
            or len({len(term.rows) for term in terms}) > 1
        ):
            return False
        self.positions = terms
        return True

    def _read_term(self, term: str) -> None:
        builder = self.builder
        if _is_all(builder, term, 0):
            return
        found = _truth_table(builder, term)
        if found is not None and ((found[1] == 0) | (found[1] <= HIDDEN)).all():
            flag, biases = found
            visible = builder.with_rank(_true_where(builder, flag, biases == 0), 4)
            conditions = list(_split(builder, visible, "and"))
            # A finite fill on all of a query's keys hides none, so the parts of such a mask mean nothing apart.
            hides_queries = any(builder.shape(part)[2] != 1 and builder.shape(part)[3] == 1 for part in conditions)
            for condition in [visible] if hides_queries and biases.min() > -math.inf else conditions:
                mask = builder.apply("where", condition, 0.0, float(biases.min()))
                if not self._read_condition(condition, mask):
                    self.unread.append((mask, "a mask in it is not one of padding, causality or a window"))
        elif not (self._read_positions(term) or self._read_distances(term)):
            self.unread.append((term, "a term in it is neither a mask nor one of its tables by distance"))

    def _read_condition(self, condition: str, term: str) -> bool:
        builder = self.builder
        if _is_all(builder, condition, True):
            return True
        batch, heads, queries, keys = builder.shape(condition)
        if heads == queries == 1:
            found = _truth_table(builder, builder.reshape(condition, (batch, keys)))
            assert found is not None
            # Rebuilt from its source, so that every layer's mask, and pooling's, is the very same value.
            mask = builder.broadcast(
                _true_where(builder, _plainest(builder, found[0]), found[1]), (self.batch, self.keys)
            )
            earlier = self.node.optional("key_mask")
            self.node = self.node.with_operands(key_mask=builder.apply("and", earlier, mask) if earlier else mask)
            return True
        if (queries, keys) != (self.queries, self.keys):
            return False
        if heads == batch == 1 and (visible := self._by_distance(condition)) is not None:
            return self._read_band(visible[0], term)
        while (node := producer(builder, condition, "reshape")) and builder.shape(node.input)[-2:] == (queries, keys):
            condition = node.input
        # Queries and keys may differ in number, which leaves no square to tabulate.
        found_pair = match(builder, condition, call("less_equal", "key", "query"))
        if found_pair and [counted_axis(builder, found_pair[name]) for name in ("query", "key")] == [-2, -1]:
            self.attrs["causal"] = True
            return True
        return False

    def _by_distance(self, value: str) -> Array | None:
        return self.tabulated(self.builder, value, self.keys) if self.queries == self.keys else None

    def _read_band(self, visible: Array, term: str) -> bool:
        """Notes the visible distances as a band, if they are one run that holds 0."""
        radius = len(visible) // 2
        behind = np.flatnonzero(visible) - radius
        if not visible[radius] or behind[-1] - behind[0] >= len(behind):
            return False
        self.bands[term] = -math.inf if visible[0] else int(behind[0]), math.inf if visible[-1] else int(behind[-1])
        return True

    def _read_bands(self) -> None:
        """Makes the bands causality and a window, which reaches as far ahead as back unless attention is causal."""
        least = max([0 if self.attrs["causal"] else -math.inf, *(least for least, _ in self.bands.values())])
        most = min([math.inf, *(most for _, most in self.bands.values())])
        if least not in (0, -most):
            self.unread += [(term, "its window does not reach as far ahead as back") for term in self.bands]
            return
        self.attrs["causal"] = least == 0
        if most != math.inf:
            self.attrs["window"] = min(most, most if self.attrs["window"] is None else self.attrs["window"])

    def _read_distances(self, term: str) -> bool:
        table = self._by_distance(term)
        if table is None:
            return False
        is_mask = len(table) == 1 and ((table == 0) | (table <= HIDDEN)).all()
        if is_mask and len(table[0]) < 2 * _LONGEST_TABLE - 1 and self._read_band(table[0] == 0, term):
            return True
        if self.node.optional("distance_bias"):
            return False
        self.node = self.node.with_operands(distance_bias=self.builder.shared_constant(table, "distance_bias"))
        return True


def _is_all(builder: Builder, value: str, number: float) -> bool:
    value = before_views(builder, value, "reshape", "broadcast")
    return value in builder.constants and bool((builder.constants[value] == number).all())


def _plainest(builder: Builder, value: str) -> str:
    """The same value, without reshapes that cancel."""
    return builder.reshape(before_views(builder, value, "reshape"), builder.shape(value))
