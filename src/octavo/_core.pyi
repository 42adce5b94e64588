"""The native core. native/steps/steps.h documents each step. Ints that name sizes and tensors are ids."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

MAX_INT8_DEPTH: int
INT4_RUN: int
LANES: int
DEPTHWISE_STEP: int

class RunError(Exception): ...

DType = Enum("DType", "float32 int64 bool bytes")
SizeOp = Enum("SizeOp", "constant symbol tokens add multiply floordiv min max")
Storage = Enum("Storage", "input output constant slot")
Activation = Enum("Activation", "none relu gelu gelu_tanh silu sigmoid tanh erf exp hardswish")
Cell = Enum("Cell", "lstm gru tanh relu")
Reduction = Enum("Reduction", "sum max min")

def instruction_sets() -> list[tuple[str, bool]]: ...
def measure_limit(isa: str, threads: int, rounds: int, /) -> float: ...
def quantized_row_bytes(depth: int, /) -> int: ...

class PackedWeights:
    @property
    def sparse(self) -> bool: ...
    @property
    def multiply_adds(self) -> int: ...

class WeightPacker:
    def __init__(self, isa: str, /) -> None: ...
    def pack_float(self, weights: NDArray[Any], /) -> PackedWeights: ...
    def pack_int8(self, weights: NDArray[Any], sparse: bool | None, /) -> PackedWeights: ...
    def pack_int4(self, nibbles: NDArray[Any], scales: NDArray[Any], depth: int, /) -> PackedWeights: ...

class Step: ...

class Program:
    def __init__(self, isa: str, /) -> None: ...
    def add_size(self, op: SizeOp, a: int, b: int, /) -> int: ...
    def add_tensor(self, dtype: DType, shape: Sequence[int], buffer: int, /) -> int: ...
    def add_buffer(self, storage: Storage, index: int, /) -> None: ...
    def add_constant(self, array: NDArray[Any], /) -> int: ...
    def add_step(self, label: str, step: Step, writes: Sequence[int], /) -> None: ...
    def run(
        self,
        symbols: Sequence[int],
        inputs: list[NDArray[Any]],
        outputs: list[NDArray[Any]],
        threads: int,
        cpus: int,
        memory: int,
        seconds: NDArray[Any] | None,
        /,
    ) -> None: ...

class AttentionOptions:
    def __init__(
        self,
        heads: int,
        key_heads: int,
        scale: float,
        reach_back: int | None,
        reach_ahead: int | None,
        query_start: int,
        quantized: bool,
    ) -> None: ...

# Each `*_step` and the structs that it takes. Lowering calls them only through its assembler, which passes ids.
def __getattr__(name: str) -> Callable[..., Any]: ...
