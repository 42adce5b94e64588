"""Turns a graph's weights into the matrices and scales that the kernels read."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np

from octavo import _core
from octavo.graph.casts import stored_scaling
from octavo.graph.ir import Array, Cast, Graph, Node, Trait
from octavo.runtime.lowering.weight_formats import FLOAT, centre_of, weight_format
from octavo.runtime.lowering.weight_store import Matrix, Order, WeightStore

Stack = tuple[Node, ...]  # linear layers whose matrices become one, or a single layer of another kind


def _joined(parts: list[Array]) -> Array:
    return np.ascontiguousarray(parts[0] if len(parts) == 1 else np.concatenate(parts))


def _fewer_groups(weight: Array, groups: int, taps: int, width: int) -> Array:
    """A convolution's weight as [groups, outputs, depth], with narrow groups joined until they fill `width`."""
    outputs, channels = len(weight) // groups, weight.shape[1] // taps
    most = min(width // outputs, _core.weight_format("int8").most_depth // weight.shape[1])
    joined = next((count for count in range(most, 0, -1) if groups % count == 0), 1)
    apart = weight.reshape(-1, joined, outputs, taps, 1, channels)
    diagonal = np.eye(joined, dtype=bool).reshape(joined, 1, 1, joined, 1)
    return (apart if joined == 1 else np.where(diagonal, apart, 0)).reshape(groups // joined, joined * outputs, -1)


def _groups_and_taps(conv: Node) -> tuple[int, int]:
    return conv.attrs["groups"], math.prod(conv.attrs["kernel"])


class Weights:
    """One graph's view of its model's store. `sparse` forces the sparse or the dense product."""

    def __init__(self, store: WeightStore, graph: Graph, threads: int, sparse: bool | None) -> None:
        self.isa = store.isa
        self._store, self.graph, self._threads, self._sparse = store, graph, threads, sparse
        self._table_scales: dict[Cast, Array] = {}

    @property
    def tuning(self) -> _core.Tuning:
        """Settled by `pack`."""
        return self._store.tuning

    def pack(self, stacks: Iterable[Stack]) -> None:
        """Packs all that one plan needs, and that neither the store nor the cache has."""
        orders = {
            self._key(layers): Order(
                functools.partial(self._matrices, layers),
                sum(math.prod(self.graph.stored[layer.weight].shape) for layer in layers),
            )
            for layers in stacks
            if not self._is_depthwise(layers[0])
        }
        self._store.fill(orders, self._threads)

    def packed(self, layers: Stack) -> _core.PackedWeights:
        return self._store.packed[self._key(layers)][0]

    def filters(self, conv: Node) -> list[_core.PackedWeights] | Array:
        """A convolution's matrix for each group, or a depthwise one's weights as [taps, channels]."""
        if not self._is_depthwise(conv):
            return self._store.packed[self._key((conv,))]
        wide = self._values(conv).T.astype(np.int32 if conv.casts else np.float32)
        return np.ascontiguousarray(np.pad(wide, ((0, 0), (0, -wide.shape[1] % _core.DEPTHWISE_STEP)))).view(np.float32)

    def column_scales(self, layer: Node) -> Array:
        """What the epilogue multiplies each column by. A kernel with runs has applied its own scales by then."""
        format = weight_format(self.graph, layer)
        if format and not format.kernel.run:
            return self._scales(layer)[:, 0]
        return np.ones(self.graph.stored[layer.weight].shape[0], np.float32)

    def table_scales(self, node: Node) -> Array:
        if node.casts["weight"] not in self._table_scales:
            self._table_scales[node.casts["weight"]] = np.ascontiguousarray(self._scales(node))
        return self._table_scales[node.casts["weight"]]

    def _key(self, layers: Stack) -> str:
        """Names all that the packed bytes depend on."""

        def describe(layer: Node) -> object:
            cast = layer.casts.get("weight")
            names = layer.weight, *(cast.constants if cast else ())
            constants = [self._store.name_of(self.graph.stored[name]) for name in names]
            kernel = weight_format(self.graph, layer)
            return (
                constants,
                cast and str(cast.format),
                kernel and kernel.name,
                layer.has(Trait.WINDOWED) and _groups_and_taps(layer),
            )

        return repr([*map(describe, layers), self._sparse])

    def _is_depthwise(self, layer: Node) -> bool:
        is_grouped = layer.has(Trait.WINDOWED) and layer.attrs["groups"] > 1
        return is_grouped and self.graph.stored[layer.weight].shape == _groups_and_taps(layer)

    def _values(self, layer: Node) -> Array:
        if format := weight_format(self.graph, layer):
            return format.values(self.graph.codes[layer.weight], layer.casts["weight"].format.grid)
        return self.graph.constants[layer.weight]

    def _matrices(self, layers: Stack) -> list[Matrix]:
        format, values = weight_format(self.graph, layers[0]), _joined(list(map(self._values, layers)))
        name, depth = format.name if format else FLOAT, self.graph.stored[layers[0].weight].shape[1]
        if layers[0].has(Trait.WINDOWED):
            # In float, an infinity spoils the groups that are joined with its own, so all CPUs must join alike.
            width = _core.panel_width(self.isa) if format else _core.DEPTHWISE_STEP
            groups = _fewer_groups(values, *_groups_and_taps(layers[0]), width)
            return [Matrix((format and format.filter_form) or name, group, None, group.shape[1]) for group in groups]
        if format and format.kernel.run:
            by_run = [self._scaling_by_run(layer, format.kernel.run) for layer in layers]
            scales, zero_points = (_joined(list(parts)) for parts in zip(*by_run, strict=True))
            return [Matrix(name, values, scales, depth, zero_points if zero_points.any() else None)]
        if format and format.sparse_form and self._sparse is not False:
            is_sparse = self._sparse or _core.sparse_is_faster(self.isa, values.view(np.uint8), self.tuning)
            name = format.sparse_form if is_sparse else name
        return [Matrix(name, values, None, depth)]

    def _scaling_by_run(self, layer: Node, run: int) -> tuple[Array, Array]:
        """A weight's scales, and the zero points of its signed values, as [rows, runs]."""
        cast, codes, scales = layer.casts["weight"], self.graph.codes[layer.weight], self._scales(layer)
        _, zero_point = stored_scaling(cast, self.graph.stored, codes) or (None, None)
        centred = np.float32(0) if zero_point is None else zero_point - np.float32(centre_of(cast.format.grid))
        blocks = np.arange(0, codes.length, run) // (cast.format.block or codes.length)
        return scales[:, blocks], np.broadcast_to(centred, scales.shape)[:, blocks]

    def _scales(self, node: Node) -> Array:
        """A quantized weight's scales, as [rows, blocks]."""
        scaling = stored_scaling(node.casts["weight"], self.graph.stored, self.graph.codes[node.weight])
        assert scaling is not None
        return np.broadcast_to(scaling.scale, (self.graph.codes[node.weight].shape[0], scaling.scale.shape[-1]))
