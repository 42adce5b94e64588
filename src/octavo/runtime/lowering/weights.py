from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from octavo import _core
from octavo.formats import Codes
from octavo.formats.format import sign_extended
from octavo.graph.casts import stored_scaling
from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.runtime.lowering.support import weight_kernel
from octavo.runtime.workers import share_jobs

_MOST_PACKERS = 4  # each fills its own huge pages
_BYTES_PER_PACKER = 8 << 20

Stack = tuple[Node, ...]  # linear layers whose matrices become one


def _key(layers: Stack) -> object:
    return tuple((layer.operands[1], layer.casts.get("weight")) for layer in layers)


def _joined(parts: list[Array]) -> Array:
    return np.ascontiguousarray(parts[0] if len(parts) == 1 else np.concatenate(parts))


def _as_int8(codes: Codes) -> Array:
    return (codes.data if codes.bits == 8 else sign_extended(codes.unpack(), codes.bits).astype(np.int8)).view(np.int8)


def _fewer_groups(weight: Array, groups: int, taps: int) -> Array:
    """[groups, outputs, depth]. Narrow groups are joined, with zeros between them, until they fill a panel."""
    outputs, channels = len(weight) // groups, weight.shape[1] // taps
    fitting = (
        n
        for n in range(_core.DEPTHWISE_STEP // outputs, 0, -1)
        if groups % n == 0 and n * weight.shape[1] <= _core.MAX_INT8_DEPTH
    )
    joined = next(fitting, 1)
    apart = weight.reshape(-1, joined, outputs, taps, 1, channels)
    diagonal = np.eye(joined, dtype=bool).reshape(joined, 1, 1, joined, 1)
    return (apart if joined == 1 else np.where(diagonal, apart, 0)).reshape(groups // joined, joined * outputs, -1)


class Weights:
    """Packs each weight matrix for one instruction set, once for all the plans of a model."""

    def __init__(self, isa: str, graph: Graph, threads: int, sparse: bool | None) -> None:
        self.isa = isa
        self._graph, self._sparse = graph, sparse
        self._packed: dict[object, _core.PackedWeights] = {}
        self._table_scales: dict[Cast, Array] = {}
        self._filters: dict[object, list[_core.PackedWeights] | Array] = {}
        self._packers = [_core.WeightPacker(isa) for _ in range(min(threads, _MOST_PACKERS))]

    def packed(self, layers: Stack) -> _core.PackedWeights:
        return self._packed[_key(layers)]

    def pack(self, stacks: Iterable[Stack]) -> None:
        """This is the largest part of loading, so threads share it."""

        def pack_stack(layers: Stack, worker: int) -> None:
            self._packed[_key(layers)] = self._pack(self._packers[worker], layers)

        new = [layers for key, layers in {_key(layers): layers for layers in stacks}.items() if key not in self._packed]
        size = sum(self._graph.stored[layer.operands[1]].nbytes for layers in new for layer in layers)
        share_jobs(new, pack_stack, min(len(self._packers), 1 + size // _BYTES_PER_PACKER))

    def _pack(self, packer: _core.WeightPacker, layers: Stack) -> _core.PackedWeights:
        graph, kernel = self._graph, weight_kernel(self._graph, layers[0])
        if kernel is None:
            return packer.pack_float(_joined([graph.constants[layer.operands[1]] for layer in layers]))
        codes = [graph.codes[layer.operands[1]] for layer in layers]
        if kernel == "int8":
            return packer.pack_int8(_joined(list(map(_as_int8, codes))), self._sparse)
        starts = np.arange(0, codes[0].length, _core.INT4_RUN)
        scales = [self._scales(layer)[:, starts // (layer.casts["weight"].format.block or 1)] for layer in layers]
        return packer.pack_int4(_joined([own.data for own in codes]), _joined(scales), codes[0].length)

    def filters(self, conv: Node) -> list[_core.PackedWeights] | Array:
        """A matrix for each group, or a depthwise convolution's weights."""
        name, groups, taps = conv.operands[1], conv.attrs["groups"], math.prod(conv.attrs["kernel"])
        if (name, groups, taps) not in self._filters:
            weight = _as_int8(self._graph.codes[name]) if conv.casts else self._graph.constants[name]
            if weight.shape == (groups, taps) and groups > 1:
                wide = weight.T.astype(np.int32 if conv.casts else np.float32)
                packed: Any = np.ascontiguousarray(np.pad(wide, ((0, 0), (0, -groups % _core.DEPTHWISE_STEP)))).view(
                    np.float32
                )
            else:
                packer, matrices = self._packers[0], map(np.ascontiguousarray, _fewer_groups(weight, groups, taps))
                packed = [packer.pack_int8(own, False) if conv.casts else packer.pack_float(own) for own in matrices]
            self._filters[name, groups, taps] = packed
        return self._filters[name, groups, taps]

    def _scales(self, node: Node) -> Array:
        """[rows, blocks], for a weight that is stored as codes."""
        scaling = stored_scaling(node.casts["weight"], self._graph.stored)
        assert scaling is not None
        return np.broadcast_to(scaling.scale, (self._graph.codes[node.operands[1]].shape[0], scaling.scale.shape[-1]))

    def column_scales(self, layer: Node) -> Array:
        """What the epilogue multiplies by. An int4 product has applied its own scales by then."""
        if weight_kernel(self._graph, layer) == "int8":
            return self._scales(layer)[:, 0]
        return np.ones(self._graph.stored[layer.operands[1]].shape[0], np.float32)

    def table_scales(self, node: Node) -> Array:
        if node.casts["weight"] not in self._table_scales:
            self._table_scales[node.casts["weight"]] = np.ascontiguousarray(self._scales(node))
        return self._table_scales[node.casts["weight"]]
