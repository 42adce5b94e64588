"""Removes dead neurons, heads and channels: those that no layer reads, or whose value is the same for any input."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from octavo.formats.codes import BLOCK_ROWS
from octavo.graph.builder import Builder
from octavo.graph.interpreter import run_node
from octavo.graph.ir import Array, Graph, Node, Trait
from octavo.graph.uncasting import bias_of
from octavo.graph.units import Along, UnitGroup, find_unit_groups, without_units
from octavo.support.lazy_array import slabs

_BLOCK_SPARSE = 0.25  # the share of zero blocks from which a layer's rows must stay in their blocks


def remove_dead_units(graph: Graph) -> Graph:
    weights = (graph.constants.get(node.weight) for node in graph.nodes if node.has(Trait.GEMM))
    if not any(weight is not None and _has_empty_line(weight) for weight in weights):
        return graph
    cuts, shifts = [], {}
    for group in find_unit_groups(graph):
        fixed = _fixed_values(graph, group)
        readers = [graph.producers[name] for name in group.readers]
        kept = _worth_keeping(graph, group, np.any([_needed_by(graph, group, node, fixed) for node in readers], axis=0))
        cuts.append((group, kept))
        for node in readers:
            known = np.resize(fixed[node.input], graph.constants[node.weight].shape[1])
            lost = np.where(group.columns(node).places_of(kept), 0, np.nan_to_num(known))
            if (shift := graph.constants[node.weight] @ lost).any():
                shifts[node.name] = shift
    return without_units(_with_shifted_biases(graph, shifts) if shifts else graph, cuts)


def _has_empty_line(weight: Array) -> bool:
    """Whether a row or a column is all zeros."""
    used = np.zeros(weight.shape[1], bool)
    for slab in slabs(weight):
        if not slab.any(1).all():
            return True
        used = used if used.all() else used | slab.any(0)
    return not used.all()


def _fixed_values(graph: Graph, group: UnitGroup) -> dict[str, Array]:
    """Along each value's units, what it is whatever the input, and NaN where that is not known."""
    found: dict[str, Array] = {}
    for node in graph.nodes:
        if along := group.values.get(node.name):
            known = _fixed_result(graph, group, node, found)
            is_whole = known is not None and known.shape == along.units.shape
            found[node.name] = known if known is not None and is_whole else np.full(along.units.shape, np.nan, "f")
    return found


def _fixed_result(graph: Graph, group: UnitGroup, node: Node, found: dict[str, Array]) -> Array | None:
    axis, rank = group.values[node.name].axis, graph.types[node.name].rank
    if node.name in group.writers:
        return np.where(graph.constants[node.weight].any(1), np.float32("nan"), bias_of(graph.stored, node))
    first = found.get(node.operands[0])
    if node.op == "attention" and node.operand("value") in found:  # only zeros, which are also what no key gives
        values = found[node.operand("value")].reshape(node.attrs["key_heads"], 1, -1)
        shared = values.repeat(node.attrs["heads"] // node.attrs["key_heads"], 1).ravel()
        return np.where(shared == 0, shared, np.float32("nan"))
    if node.op == "slice" and node.attrs["axis"] == axis and first is not None:
        return first[node.attrs["start"] :][: node.attrs["length"]]
    if node.op in ("transpose", "identity", "dropout") or (node.op == "pool" and node.attrs["reduction"] == "max"):
        return first
    if node.op != "elementwise" or axis != rank - 1:
        return None
    operands = [found[name] if name in found else graph.constants.get(name) for name in node.operands]
    vectors = [one.ravel() for one in operands if one is not None and one.size in (1, *one.shape[-1:])]
    if len(vectors) < len(operands) or any(
        graph.types[name].dtype != "float32" for name in (node.name, *node.operands)
    ):
        return None
    spread = np.broadcast_arrays(*vectors)
    known = np.where(np.isnan(spread).any(0), np.float32("nan"), run_node(node, spread, {}, {}))
    return np.where(np.equal(spread, 0).any(0), np.float32(0), known) if node.kind == "mul" else known


def _any_by_unit(along: Along, marks: Array, count: int) -> Array:
    return np.isin(np.arange(count), along.units[marks])


def _needed_by(graph: Graph, group: UnitGroup, reader: Node, fixed: dict[str, Array]) -> Array:
    """Whether a layer needs each unit. A fixed value can go into its bias, unless it meets padding."""
    weight = graph.constants[reader.weight]
    known = np.resize(fixed[reader.input], weight.shape[1])
    is_padded = any((*reader.attrs.get("before", ()), *reader.attrs.get("after", ())))
    varies = known != 0 if is_padded else ~np.isfinite(known)
    return _any_by_unit(group.columns(reader), varies & weight.any(0), group.count)


def _worth_keeping(graph: Graph, group: UnitGroup, needed: Array) -> Array:
    """The needed units, and dead ones that keep the count a good one, or the writers' 4x1 blocks whole."""
    writers = [(group.values[name], graph.constants[graph.producers[name].weight] != 0) for name in group.writers]

    def blocks(kept: Array) -> Iterator[Array]:
        for along, is_nonzero in writers:
            rows = is_nonzero[along.places_of(kept)][:, is_nonzero.any(0)]
            rows = np.pad(rows, ((0, -len(rows) % BLOCK_ROWS), (0, 0)))
            yield rows.reshape(len(rows) // BLOCK_ROWS, BLOCK_ROWS, rows.shape[1]).any(1).ravel()

    if needed.all():
        return needed
    if needed.any() and group.kind == "neurons":
        is_written = np.any([_any_by_unit(along, rows.any(1), group.count) for along, rows in writers], axis=0)
        in_blocks = np.pad(needed, (0, -group.count % BLOCK_ROWS)).reshape(-1, BLOCK_ROWS).any(1)
        rivals = needed, needed | is_written, in_blocks.repeat(BLOCK_ROWS)[: group.count]
        best = min(rivals, key=lambda kept: sum(part.sum() for part in blocks(kept)))
        left = np.concatenate(list(blocks(best)))
        if left.sum() < (1 - _BLOCK_SPARSE) * left.size:
            return best
    spare = -int(needed.sum()) % group.step if needed.any() else group.step
    return needed | (np.cumsum(~needed) <= spare)


def _with_shifted_biases(graph: Graph, shifts: dict[str, Array]) -> Graph:
    builder = Builder.beside(graph)
    for node in graph.nodes:
        if node.name in shifts:
            bias = (bias_of(graph.stored, node) + shifts[node.name]).astype(np.float32)
            node = node.with_operands(bias=builder.constant(bias, f"{node.weight}:bias"))
        builder.add(node, merge=False)
    return builder.successor_to(graph)
