"""Units: the neurons, attention heads and channels that can be taken out of a graph whole.

A unit is some outputs of the layers that *write* it, and the inputs that they become for the layers that *read* it.
In between, each value has an axis along which the units lie, and no node lets one unit affect another.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Graph, Node, Trait, op_of, type_of
from octavo.graph.ops.record import following, resized
from octavo.graph.sizes import Shape

_NO_UNIT = -1
_LARGEST_RESHAPE = 1 << 22
_WIDE, _WIDE_STEP, _NARROW_STEP = 256, 32, 4


class Along(NamedTuple):
    """Where a value has its units: an axis, and the unit at each place along it."""

    axis: int
    units: Array

    def places_of(self, chosen: Array) -> Array:
        """Whether each place belongs to one of the chosen units, or to none at all."""
        return np.where(self.units == _NO_UNIT, True, chosen[self.units])


@dataclass(frozen=True, eq=False)
class UnitGroup:
    """Units that lie side by side, such as the heads of one attention. `values` are all that hold them."""

    kind: str
    count: int
    writers: tuple[str, ...]
    readers: tuple[str, ...]
    values: Mapping[str, Along]

    @property
    def step(self) -> int:
        """What the count should stay a multiple of, since kernels and int4's groups take whole runs of inputs."""
        return 1 if self.kind == "heads" else math.gcd(self.count, _WIDE_STEP if self.count >= _WIDE else _NARROW_STEP)

    def columns(self, reader: Node) -> Along:
        """The units along a reader's weight."""
        return Along(1, np.tile(self.values[reader.input].units, math.prod(reader.attrs.get("kernel", ()))))


Cuts = Iterable[tuple[UnitGroup, Array]]  # each group, with whether each of its units is kept
Selection = tuple[int, Array]  # an axis, and whether each place along it is kept


def find_unit_groups(graph: Graph) -> list[UnitGroup]:
    groups: list[UnitGroup] = []
    taken: set[str] = set()
    for node in graph.nodes:
        if _is_plain_layer(graph, node) and node.input not in taken:
            group = next(filter(None, (_traced(graph, node, count) for count in _likely_counts(graph, node))), None)
            if group is not None and taken.isdisjoint(group.values):
                groups.append(group)
                taken.update(group.values)
    return groups


def _is_plain_layer(graph: Graph, node: Node) -> bool:
    is_whole = node.has(Trait.GEMM) and node.attrs.get("groups", 1) == 1 and not node.casts
    return is_whole and all(name in graph.constants for name in node.parameters)


def _likely_counts(graph: Graph, reader: Node) -> list[int]:
    """How many units a layer's input may hold: one for each channel, or else the heads or maps that it joins."""
    width, before = graph.types[reader.input].shape[-1], graph.producers.get(reader.input)
    assert isinstance(width, int)
    joined = graph.types[before.input].shape[1:2] if before is not None and before.op == "reshape" else ()
    counts = [width, *(node.attrs["key_heads"] for node in graph.nodes_of("attention")), *joined]
    return [count for count in dict.fromkeys(counts) if isinstance(count, int) and count > 1 and width % count == 0]


def _traced(graph: Graph, reader: Node, count: int) -> UnitGroup | None:
    """Follows units up to their writers, and down again from any value that other nodes read too."""
    kind = graph.types[reader.input]
    assert isinstance(kind.shape[-1], int)
    starts = {reader.input: Along(kind.rank - 1, np.arange(count).repeat(kind.shape[-1] // count))}
    while (values := _traced_up(graph, starts)) is not None and graph.results.isdisjoint(values):
        readers, known = [], len(starts)
        for value, along in values.items():
            for user in graph.users[value]:
                if _is_plain_layer(graph, user) and along.axis == graph.types[value].rank - 1:
                    readers.append(user.name)
                elif user.name not in values:
                    if (onward := _result_along(graph, user, value, along)) is None:
                        return None
                    starts[user.name] = onward
        if len(starts) == known:
            return _group(graph, count, readers, values)
    return None


def _group(graph: Graph, count: int, readers: Sequence[str], values: Mapping[str, Along]) -> UnitGroup | None:
    nodes = [node for node in graph.nodes if node.name in values]
    writers = [node for node in nodes if _writes(graph, node, values[node.name])]
    if not writers or not all(_agrees(graph, node, values) for node in nodes):
        return None
    is_windowed = any(node.has(Trait.WINDOWED) for node in writers)
    kind = "heads" if any(node.op == "attention" for node in nodes) else "channels" if is_windowed else "neurons"
    return UnitGroup(kind, count, tuple(node.name for node in writers), tuple(readers), values)


def _writes(graph: Graph, node: Node, along: Along) -> bool:
    return _is_plain_layer(graph, node) and along.axis == graph.types[node.name].rank - 1


def _traced_up(graph: Graph, starts: Mapping[str, Along]) -> dict[str, Along] | None:
    values = dict(starts)
    for node in reversed(graph.nodes):
        if node.name not in values:
            continue
        if (operands := _operands_along(graph, node, values[node.name])) is None:
            return None
        for index, (name, along) in enumerate(zip(node.inputs, operands, strict=True)):
            if name is not None and along is not None and not _is_picked_from(graph, node, index):
                known = values.setdefault(name, along)
                if known.axis != along.axis:
                    return None
                values[name] = Along(along.axis, np.maximum(known.units, along.units))  # slices each name their part
    return values if all(name in graph.producers for name in values) else None


def _is_picked_from(graph: Graph, node: Node, index: int) -> bool:
    """Whether an operand stays whole for others, and this node takes a part, as of a bias that layers share."""
    return node.inputs[index] in graph.constants or (node.op == "attention" and index > op_of(node).places["value"])


def _agrees(graph: Graph, node: Node, values: Mapping[str, Along]) -> bool:
    """Whether the node's operands have their units just where it expects them."""
    for name, expected in zip(node.inputs, _operands_along(graph, node, values[node.name]) or (), strict=True):
        if name is None or name not in values or (expected is None and _writes(graph, node, values[node.name])):
            continue
        if expected is None:
            return False
        is_unread = (expected.units == _NO_UNIT) & (node.op == "slice")
        if not (is_unread | (expected.units == values[name].units)).all():
            return False
    return True


def _result_along(graph: Graph, node: Node, operand: str, along: Along) -> Along | None:
    for axis, size in enumerate(graph.types[node.name].shape):
        found = _operands_along(graph, node, Along(axis, along.units)) if size == len(along.units) else None
        if found and (there := found[node.inputs.index(operand)]) and there.axis == along.axis:
            return Along(axis, along.units)
    return None


def _operands_along(graph: Graph, node: Node, along: Along) -> list[Along | None] | None:
    """Where each operand has the result's units, or None if the node mixes them."""
    (axis, units), shape = along, graph.types[node.name].shape
    is_last, by_row = axis == len(shape) - 1, Along(0, units)
    if node.casts:
        return None
    if _writes(graph, node, along):
        return [None, by_row, by_row]
    if node.has(Trait.WINDOWED) and is_last:
        is_depthwise = node.attrs.get("groups", shape[-1]) == shape[-1] == graph.types[node.input].shape[-1]
        return [along, *[by_row] * (len(node.inputs) - 1)] if is_depthwise else None
    if node.op == "attention":
        return _attention_operands(graph, node, units) if is_last else None
    if node.op in ("slice", "concat") and node.attrs["axis"] == axis:
        return _parts(graph, node, along)
    if (axes := following(node, graph.types, axis)) is not None:
        return [None if there is None else Along(there, units) for there in axes]
    found = _before_reshape(along, shape, graph.types[node.input].shape) if node.op == "reshape" else None
    return None if found is None else [found]


def _attention_operands(graph: Graph, node: Node, units: Array) -> list[Along | None] | None:
    """Heads that share their keys are one unit."""
    by_head = units.reshape(node.attrs["key_heads"], -1)
    if (by_head != by_head[:, :1]).any():
        return None

    def spread(operand: str, axis: int | None) -> Along | None:
        if axis is None or (name := node.optional(operand)) is None:
            return None
        size = graph.types[name].shape[axis]
        return Along(axis, by_head[:, 0].repeat(size // len(by_head))) if isinstance(size, int) and size > 1 else None

    axes = {"query": 2, "key": 2, "value": 2, "bias": 1, "distance_bias": 0, "position_keys": 1, "position_queries": 1}
    return [spread(operand, axes.get(operand)) for operand in op_of(node).places]


def _parts(graph: Graph, node: Node, along: Along) -> list[Along | None] | None:
    """The operands of a slice or a join along the units' own axis."""
    lengths = [size for name in node.operands if isinstance(size := graph.types[name].shape[along.axis], int)]
    if len(lengths) < len(node.operands):
        return None
    if node.op == "concat":
        return [Along(along.axis, part) for part in np.split(along.units, np.cumsum(lengths)[:-1])]
    start, whole = node.attrs["start"], np.full(lengths[0], _NO_UNIT)
    if not isinstance(start, int) or node.attrs["step"] != 1:
        return None
    whole[start : start + len(along.units)] = along.units
    return [Along(along.axis, whole)]


def _fixed_end(shape: Shape) -> list[int]:
    end: list[int] = []
    for size in reversed(shape):
        if not isinstance(size, int):
            break
        end.insert(0, size)
    return end


def _before_reshape(along: Along, after: Shape, before: Shape) -> Along | None:
    """The axis that holds the units before a reshape that splits or joins theirs, if just one does."""
    ours, theirs = _fixed_end(after), _fixed_end(before)
    behind, common = len(after) - 1 - along.axis, math.lcm(math.prod(ours), math.prod(theirs))
    if behind >= len(ours) or not 0 < common <= _LARGEST_RESHAPE:
        return None
    flat = np.broadcast_to(along.units.reshape(-1, *[1] * behind), ours).ravel()
    spread = np.tile(flat, common // len(flat)).reshape(-1, *theirs)
    for axis, size in enumerate(theirs):
        lines = np.moveaxis(spread, axis + 1, -1).reshape(-1, size)
        if (lines == lines[0]).all():
            return Along(len(before) - len(theirs) + axis, lines[0])
    return None


def _operand_units(graph: Graph, group: UnitGroup) -> Iterator[tuple[Node, int, Along]]:
    """The operands that are not among the group's values, and yet lose a part with each unit."""
    for name, along in group.values.items():
        node = graph.producers[name]
        for index, there in enumerate(_operands_along(graph, node, along) or ()):
            if there is not None and node.inputs[index] not in (None, *group.values):
                yield node, index, there
    for node in map(graph.producers.__getitem__, group.readers):
        yield node, op_of(node).places["weight"], group.columns(node)


def selections(graph: Graph, cuts: Cuts) -> dict[tuple[str, int], list[Selection]]:
    """What stays of each weight or other such operand, by its node and its index there."""
    found = defaultdict(list)
    for group, kept in cuts:
        for node, index, along in _operand_units(graph, group):
            found[node.name, index].append((along.axis, along.places_of(kept)))
    return dict(found)


def without_units(graph: Graph, cuts: Cuts) -> Graph:
    """The graph with only the kept units. Nodes keep their names, and so do constants that only one node reads."""
    cuts = [(group, kept) for group, kept in cuts if not kept.all()]
    if not cuts:
        return graph
    places = {name: (along.axis, along.places_of(kept)) for group, kept in cuts for name, along in group.values.items()}
    chosen, builder = selections(graph, cuts), Builder.beside(graph)
    shared: dict[object, str] = {}

    def selected(name: str, parts: Sequence[Selection]) -> str:
        if name not in graph.constants:
            for axis, kept in parts:
                name = builder.emit("gather", name, builder.shared_constant(np.flatnonzero(kept), "kept"), axis=axis)
            return name
        key = name, *((axis, kept.tobytes()) for axis, kept in parts)
        if key not in shared:
            values = graph.constants[name]
            for axis, kept in parts:
                values = values.compress(kept, axis)
            shared[key] = name if graph.sole_user(name) else builder.fresh_name(name)
            builder.constants[shared[key]], builder.types[shared[key]] = values, type_of(values)
        return shared[key]

    for node in graph.nodes:
        builder.stand_for(node.name, node.origin)
        inputs = tuple(
            selected(name, chosen[node.name, index]) if name and (node.name, index) in chosen else name
            for index, name in enumerate(node.inputs)
        )
        attrs = _narrowed_attributes(node, places) if node.name in places else node.attrs
        builder.add(replace(node, inputs=inputs, attrs=attrs), merge=False)
    return builder.successor_to(graph)


def _narrowed_attributes(node: Node, places: Mapping[str, Selection]) -> dict[str, object]:
    (axis, kept), attrs = places[node.name], dict(node.attrs)
    count = int(kept.sum())
    if "shape" in attrs:
        attrs["shape"] = resized(attrs["shape"], axis, count)
    if node.op == "slice" and attrs["axis"] == axis and node.input in places:
        attrs |= {"start": int(places[node.input][1][: attrs["start"]].sum()), "length": count}
    for name in ("heads", "key_heads", "groups"):
        if attrs.get(name, 1) > 1:
            attrs[name] = attrs[name] * count // len(kept)
    return attrs
