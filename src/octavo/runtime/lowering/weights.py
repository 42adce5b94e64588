from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from octavo import _core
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


class Weights:
    """Packs each weight matrix for one instruction set, once for all the plans of a model."""

    def __init__(self, isa: str, graph: Graph, threads: int, sparse: bool | None) -> None:
        self.isa = isa
        self._graph, self._sparse = graph, sparse
        self._packed: dict[object, _core.PackedWeights] = {}
        self._table_scales: dict[Cast, Array] = {}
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
            wide = [
                own.data if own.bits == 8 else sign_extended(own.unpack(), own.bits).astype(np.int8) for own in codes
            ]
            return packer.pack_int8(_joined([part.view(np.int8) for part in wide]), self._sparse)
        starts = np.arange(0, codes[0].length, _core.INT4_RUN)
        scales = [self._scales(layer)[:, starts // (layer.casts["weight"].format.block or 1)] for layer in layers]
        return packer.pack_int4(_joined([own.data for own in codes]), _joined(scales), codes[0].length)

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
