"""Writes a native program: its sizes, tensors and steps, and where each tensor lives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo import _core
from octavo.graph import sizes
from octavo.graph.ir import Array
from octavo.graph.sizes import Shape, Size
from octavo.runtime.lowering.chains import Chain, ChainFinder

# The number of packed tokens. It is no identifier, so no graph can have a size of this name.
PACKED_TOKENS = sizes.symbol("<tokens>")


@dataclass(frozen=True)
class Tensor:
    """A view of one of the program's buffers."""

    id: int
    buffer: int
    dtype: str
    shape: Shape


@dataclass(frozen=True)
class StepInfo:
    """What `inspect` and `bench` show of a step."""

    kind: str
    module: str = ""
    packed: bool = False
    native: bool = True
    multiply_adds: Size = 0  # may count in PACKED_TOKENS; attention's are as if every query saw every key
    weight_bytes: int = 0  # of a linear layer, as they are packed, for the benchmarks
    nodes: tuple[str, ...] = ()  # those that share its time
    by_row: bool = False  # whether it computes each row from the same row, so that it can be in a chain


class Deferred:
    """A call to make once the tensors among its arguments have been noted and replaced by their ids."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self.make, self.arguments = make, arguments


class Assembler:
    def __init__(self, isa: str, symbols: Sequence[str], tuning: _core.Tuning) -> None:
        self.program = _core.Program(isa, tuning)
        self.steps: list[StepInfo] = []
        self._symbols = list(symbols)
        self._sizes: dict[tuple[str, int, int], int] = {}
        self._size_ids: dict[Size, int] = {}
        self._places: list[tuple[_core.Storage, int] | None] = []  # None until a slot is chosen
        self._written: dict[int, tuple[int, Tensor]] = {}  # buffer -> the step that fills it, and as what
        self._last_use: dict[int, int] = {}
        self._chains = ChainFinder()
        self._chained: dict[tuple[int, bool], Tensor] = {}  # by buffer, and whether it has rows

    def size(self, size: Size) -> int:
        if size not in self._size_ids:
            self._size_ids[size] = (
                self._size("constant", size)
                if isinstance(size, int)
                else sizes.fold(size, self.size, self._symbol, self._size, self._scaled)
            )
        return self._size_ids[size]

    def _size(self, op: str, a: int = 0, b: int = 0) -> int:
        if (op, a, b) not in self._sizes:
            self._sizes[op, a, b] = self.program.add_size(_core.SizeOp[op], a, b)
        return self._sizes[op, a, b]

    def _scaled(self, scaled: sizes.Scaled) -> int:
        factor_bits = int(np.float64(scaled.factor).view(np.int64))
        return self._size(f"scale{scaled.bits}", self.size(scaled.size), self.size(factor_bits))

    def _symbol(self, name: str) -> int:
        if name == sizes.symbol_name(PACKED_TOKENS):
            return self._size("tokens")
        return self._size("symbol", self._symbols.index(name))

    def tensor(self, dtype: str, shape: Shape, place: tuple[_core.Storage, int] | None = None) -> Tensor:
        self._places.append(place)
        return self._describe(dtype, shape, len(self._places) - 1)

    def view(self, tensor: Tensor, shape: Shape) -> Tensor:
        return tensor if shape == tensor.shape else self._describe(tensor.dtype, shape, tensor.buffer)

    def _describe(self, dtype: str, shape: Shape, buffer: int) -> Tensor:
        return Tensor(
            self.program.add_tensor(_core.DType[dtype], list(map(self.size, shape)), buffer), buffer, dtype, shape
        )

    def constant(self, array: Array) -> Tensor:
        dtype = "bytes" if array.dtype == "uint8" else array.dtype.name
        return self.tensor(dtype, array.shape, (_core.Storage.constant, self.program.add_constant(array)))

    def write_to_output(self, tensor: Tensor, index: int) -> bool:
        """Has the step that computes a tensor write it straight to an output. False if it lives elsewhere already."""
        if self._places[tensor.buffer] is not None:
            return False
        self._places[tensor.buffer] = (_core.Storage.output, index)
        return True

    def add(self, info: StepInfo, make: Callable[..., _core.Step | None], *arguments: Any) -> bool:
        """Adds the step `make(*arguments)`, unless that is None. It fills the tensors that no earlier step has."""
        touched: list[Tensor] = []

        def resolve(argument: Any) -> Any:
            if isinstance(argument, Tensor):
                touched.append(argument)
                return argument.id
            if isinstance(argument, Deferred):
                return argument.make(*map(resolve, argument.arguments))
            return list(map(resolve, argument)) if isinstance(argument, list) else argument

        step = resolve(Deferred(make, *arguments))
        if step is None:
            return False
        fresh = [
            tensor for tensor in touched if self._places[tensor.buffer] is None and tensor.buffer not in self._written
        ]
        self._written.update({tensor.buffer: (len(self.steps), tensor) for tensor in fresh})
        self._last_use.update({tensor.buffer: len(self.steps) for tensor in touched})
        self.program.add_step(
            f"{info.kind} in {info.module}" if info.module else info.kind, step, [t.id for t in fresh]
        )
        if info.by_row and all(len(tensor.shape) > 1 for tensor in fresh):
            self._chains.add(len(self.steps), [(t.buffer, t.shape) for t in touched], info.multiply_adds != 0)
            self._chained.update({(tensor.buffer, len(tensor.shape) > 1): tensor for tensor in touched})
        self.steps.append(info)
        return True

    def finish(self) -> None:
        chains = list(map(self._chain, self._chains.chains))
        self._give_slots()
        for place in self._places:
            self.program.add_buffer(*(place or (_core.Storage.slot, 0)))
        for chain in chains:
            self.program.add_chain(chain)

    def _chain(self, chain: Chain) -> object:
        """The one step that runs a chain.

        Its tiles are at different steps at one time, so what it shares with other steps must last to its end.
        """
        inner, outer = list[int](), list[int]()
        for buffer, has_rows in chain.has_rows.items():
            is_own = self._places[buffer] is None and self._written[buffer][0] >= chain.first
            is_inner = is_own and self._last_use[buffer] < chain.end
            (inner if is_inner else outer).append(self._chained[buffer, has_rows].id)
            if not is_inner:
                self._last_use[buffer] = max(self._last_use[buffer], chain.end - 1)
        return _core.Chain(chain.first, chain.end, self.size(chain.rows), inner, outer)

    def _give_slots(self) -> None:
        """Gives each intermediate a slot of the arena: one that last held its size, else the one freed last."""
        free_from: list[int] = []  # for each slot, the first step that may reuse it
        held: list[Size] = []
        for buffer, (step, tensor) in self._written.items():
            if self._places[buffer] is not None:
                continue
            size = sizes.product(tensor.shape) * {"float32": 4, "int64": 8}.get(tensor.dtype, 1)
            free = [slot for slot, first in enumerate(free_from) if first <= step]
            slot = max(free, key=lambda slot: (held[slot] == size, free_from[slot]), default=len(held))
            free_from[slot : slot + 1], held[slot : slot + 1] = [self._last_use[buffer] + 1], [size]
            self._places[buffer] = (_core.Storage.slot, slot)
