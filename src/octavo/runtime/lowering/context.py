"""What the step emitters share: the tensor that holds each value, in the form that a reader wants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from octavo import _core
from octavo.graph import sizes
from octavo.graph.ir import Cast, Graph, Node, Trait, op_of
from octavo.graph.sizes import Shape, Size
from octavo.runtime.lowering.assembler import PACKED_TOKENS, Assembler, Deferred, StepInfo, Tensor
from octavo.runtime.lowering.cache_layout import CacheLayout
from octavo.runtime.lowering.packing import Packing
from octavo.runtime.lowering.weights import Weights


def strides_of(shape: Shape) -> list[Size]:
    return [sizes.product(shape[axis + 1 :]) for axis in range(len(shape))]


class Context:
    def __init__(self, graph: Graph, packing: Packing, weights: Weights, cache: CacheLayout | None) -> None:
        self.graph, self.packing, self.weights, self.cache = graph, packing, weights, cache
        self.assembler = Assembler(weights.isa, list(graph.limits), weights.tuning)
        last_output = _core.Storage.output, len(graph.outputs)
        self.cache_memory = cache and self.assembler.tensor("bytes", cache.shape, last_output)
        self._tensors: dict[tuple[str, bool], Tensor] = {
            (name, False): self.assembler.tensor(spec.type.dtype, spec.type.shape, (_core.Storage.input, index))
            for index, (name, spec) in enumerate(graph.inputs.items())
        }
        self._by_token: dict[tuple[str, Shape, Shape, bool], Tensor] = {}
        self.quantized: dict[tuple[str, bool, Cast], Tensor] = {}
        self.side_by_side: dict[str, tuple[Tensor, int]] = {}  # value -> a wider tensor, and its first feature there

    def step(
        self,
        node: Node,
        make: Callable[..., _core.Step | None],
        *arguments: Any,
        kind: str | None = None,
        **details: Any,
    ) -> bool:
        info = StepInfo(
            kind or node.kind, node.origin.module, node.name in self.packing, **{"nodes": (node.name,), **details}
        )
        return self.assembler.add(info, make, *arguments)

    def shape(self, value: str) -> Shape:
        """A value's shape as it is computed, which for a packed one is [1, tokens, ...]."""
        shape = self.graph.types[value].shape
        return (1, PACKED_TOKENS, *shape[2:]) if value in self.packing else shape

    def define(self, value: str, tensor: Tensor) -> Tensor:
        self._tensors[value, value in self.packing] = tensor
        return tensor

    def result(self, node: Node) -> Tensor:
        return self.define(node.name, self.assembler.tensor(self.graph.types[node.name].dtype, self.shape(node.name)))

    def tensor(self, value: str, packed: bool = False) -> Tensor:
        """The tensor that holds a value, after packing or unpacking it if it was computed in the other form."""
        if (value, packed) not in self._tensors:
            if packed:
                tensor = self.pack(self.tensor(value))
            elif value in self.graph.codes:
                tensor = self.assembler.constant(self.graph.codes[value].data)
            elif value in self.graph.constants:
                tensor = self.assembler.constant(self.graph.constants[value])
            else:
                tensor = self.unpack(value, 0, self.graph.types[value].shape)
            self._tensors[value, packed] = tensor
        return self._tensors[value, packed]

    def optional(self, value: str | None) -> Tensor | None:
        return None if value is None else self.tensor(value)

    def operand(self, node: Node, operand: str | int = "input") -> Tensor:
        """An operand, by its name or its index, in the form that the node computes in."""
        index = op_of(node).places[operand] if isinstance(operand, str) else operand
        value = node.inputs[index]
        assert value is not None
        if node.name not in self.packing or not self.packing.operands[node.name][index]:
            return self.tensor(value)
        missing = self.graph.types[node.name].rank - self.graph.types[value].rank
        if node.has(Trait.POINTWISE) and missing:
            return self.pack(self.assembler.view(self.tensor(value), (1,) * missing + self.shape(value)))
        return self.tensor(value, packed=True)

    def operands(self, node: Node) -> list[Tensor]:
        return [self.operand(node, index) for index, value in enumerate(node.inputs) if value is not None]

    def by_token(self, value: str, shape: Shape, tokens: Shape, packed: bool) -> Tensor:
        """A value whose `shape` broadcasts to [*tokens, entries], with a row for each token that is computed."""
        if packed and value in self.packing:
            return self.assembler.view(self.tensor(value, packed), (1, PACKED_TOKENS, shape[-1]))
        if (key := (value, shape, tokens, packed)) not in self._by_token:
            table = self.assembler.view(self.tensor(value), shape)
            self._by_token[key] = self.pack(table) if packed else self.broadcast(table, (*tokens, shape[-1]), "")
        return self._by_token[key]

    def pack(self, padded: Tensor) -> Tensor:
        packed = self.assembler.tensor(padded.dtype, (1, PACKED_TOKENS, *padded.shape[2:]))
        self.assembler.add(StepInfo("pack tokens", packed=True), _core.pack_step, padded, packed)
        return packed

    def unpack(self, value: str, first_column: Size, shape: Shape) -> Tensor:
        packed = self._tensors[value, True]
        padded = self.assembler.tensor(packed.dtype, shape)
        self.assembler.add(
            StepInfo("unpack tokens"), _core.unpack_step, packed, self.assembler.size(first_column), padded
        )
        return padded

    def strided(self, tensor: Tensor, strides: Sequence[Size] | None = None, offset: Size = 0) -> Deferred:
        size = self.assembler.size
        return Deferred(
            _core.Strided,
            tensor,
            size(offset),
            list(map(size, strides_of(tensor.shape) if strides is None else strides)),
        )

    def copy(self, info: StepInfo, shape: Shape, source: Deferred, target: Deferred) -> None:
        self.assembler.add(info, _core.copy_step, list(map(self.assembler.size, shape)), source, target)

    def broadcast(self, tensor: Tensor, shape: Shape, module: str) -> Tensor:
        aligned = (1,) * (len(shape) - len(tensor.shape)) + tensor.shape
        if aligned == shape:
            return self.assembler.view(tensor, shape)
        strides = [0 if size == 1 else stride for size, stride in zip(aligned, strides_of(aligned), strict=True)]
        result = self.assembler.tensor(tensor.dtype, shape)
        self.copy(StepInfo("broadcast", module), shape, self.strided(tensor, strides), self.strided(result))
        return result


Emitter = Callable[[Context, Node], None]
EMITTERS: dict[str, Emitter] = {}


def emitter(emit: Emitter) -> Emitter:
    """Registers a function as the one that adds the steps for the operator of its name."""
    EMITTERS[emit.__name__.rstrip("_")] = emit
    return emit
