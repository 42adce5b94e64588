"""The native core. native/steps/steps.h documents each step. Ints that name sizes and tensors are ids."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

LANES: int
DEPTHWISE_STEP: int

class RunError(Exception): ...

DType = Enum("DType", "float32 int64 bool bytes")
SizeOp = Enum("SizeOp", "constant symbol tokens add multiply floordiv min max scale32 scale64")
Storage = Enum("Storage", "input output constant slot")
Activation = Enum(
    "Activation",
    "none relu gelu gelu_tanh silu sigmoid tanh erf exp hardswish coarse_gelu coarse_gelu_tanh coarse_silu",
)
Cell = Enum("Cell", "lstm gru tanh relu")
Reduction = Enum("Reduction", "sum max min")

def instruction_sets() -> list[tuple[str, bool]]: ...
def start_instruction_set(name: str, /) -> None: ...
def measure_limit(isa: str, threads: int, rounds: int, /) -> float: ...
def max_sim(
    isa: str,
    queries: NDArray[Any],
    ends: Sequence[int],
    documents: list[NDArray[Any]],
    scores: NDArray[Any],
    threads: int,
    cpus: int,
    /,
) -> None: ...
def quantized_row_bytes(depth: int, /) -> int: ...
def set_topology(cpus: Sequence[Sequence[int]], /) -> None: ...
def measure_barrier(threads: int, rounds: int, /) -> float: ...
def rehearse(calls: Callable[[], object], /) -> list[tuple[int, float, int, list[list[float]]]]: ...
def weight_format(name: str, /) -> WeightFormat: ...
def block_rows(isa: str, /) -> int: ...
def most_sparse_blocks(isa: str, columns: int, depth: int, /) -> int: ...
def panel_width(isa: str, /) -> int: ...
def sparse_is_faster(isa: str, values: NDArray[Any], tuning: Tuning, /) -> bool: ...

class WeightFormat:
    bits: int
    run: int
    most_depth: int

class PackedWeights:
    format: str
    columns: int
    depth: int
    multiply_adds: int
    data: NDArray[Any]
    def __init__(
        self, isa: str, format: str, columns: int, depth: int, multiply_adds: int, data: NDArray[Any], /
    ) -> None: ...

class WeightPacker:
    def __init__(self, isa: str, /) -> None: ...
    def pack(
        self,
        format: str,
        values: NDArray[Any],
        scales: NDArray[Any] | None,
        depth: int,
        /,
        zero_points: NDArray[Any] | None = None,
    ) -> PackedWeights: ...

class Step: ...

class Tuning:
    block_rows: int
    least_own_rows: int
    least_chain_rows: int
    sparse_percent: int

class Program:
    def __init__(self, isa: str, tuning: Tuning, /) -> None: ...
    def add_size(self, op: SizeOp, a: int, b: int, /) -> int: ...
    def add_tensor(self, dtype: DType, shape: Sequence[int], buffer: int, /) -> int: ...
    def add_buffer(self, storage: Storage, index: int, /) -> None: ...
    def add_constant(self, array: NDArray[Any], /) -> int: ...
    def add_chain(self, chain: object, /) -> None: ...
    def add_step(self, label: str, step: Step, writes: Sequence[int], /) -> None: ...
    def run(
        self,
        symbols: Sequence[int],
        inputs: list[Any],  # arrays, or anything else with a buffer
        outputs: list[NDArray[Any]],
        threads: int,
        cpus: int,
        work: int,
        memory: int,
        seconds: NDArray[Any] | None,
        saved_multiply_adds: NDArray[Any] | None,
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
        coarse: bool,
        soft_cap: float,
        masks_queries: bool,
        halves: bool,
    ) -> None: ...

class Sampling:
    def __init__(self, temperature: float, top_k: int, top_p: float, min_p: float, seed: int, /) -> None: ...

def top_tokens(scores: NDArray[Any], count: int, /) -> list[tuple[int, float]]: ...
def log_sum_exp(isa: str, scores: NDArray[Any], /) -> float: ...
def draw_token(isa: str, scores: NDArray[Any], sampling: Sampling, position: int, /) -> int: ...

# Each `*_step` and the structs that it takes. Lowering calls them only through its assembler, which passes ids.
def __getattr__(name: str) -> Callable[..., Any]: ...
