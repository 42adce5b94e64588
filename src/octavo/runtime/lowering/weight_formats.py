"""The quantized weight formats that have a GEMM kernel. native/kernels/table.h has a row of the same name for each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from octavo import _core
from octavo.formats import INT8_GROUPS, Codes, Format, Grid, Integer, Scaled
from octavo.graph.ir import Array, Cast, Graph, Node

FLOAT = "float"


@dataclass(frozen=True)
class WeightFormat:
    name: str
    takes: Callable[[Format], bool]  # whether the kernel can multiply by this number format's codes
    values: Callable[[Codes, Grid], Array]  # those codes as the rows of bytes that it packs
    sparse_form: str | None = None  # a kernel that takes the same values, and skips their zero blocks
    filter_form: str | None = None  # a kernel that takes the same values, and convolves
    rounds_input: bool = False  # whether it takes floats, and rounds them to INT8_GROUPS itself

    @cached_property
    def kernel(self) -> _core.WeightFormat:
        return _core.weight_format(self.name)

    def fits(self, format: Format, depth: int) -> bool:
        """Whether the kernel takes a matrix of this format and depth, and can apply its scales."""
        block, run = format.block, self.kernel.run
        scales_fit = block is None or block >= depth or (run and block % run == 0)
        return self.takes(format) and bool(scales_fit) and depth <= self.kernel.most_depth


def signed_bits(format: Format) -> int | None:
    """The width of a format of symmetric integers with scales. None for any other."""
    is_signed = isinstance(format, Scaled) and isinstance(format.grid, Integer) and not format.has_zero_point
    return format.grid.bits if is_signed and not format.is_static else None


def centre_of(grid: Grid) -> float:
    """What is taken off an unsigned grid's elements and zero points, since the kernels' weights are signed."""
    return 0 if grid.lowest < 0 else (grid.highest + 1) // 2


def _as_int8(codes: Codes, grid: Grid) -> Array:
    if centre := centre_of(grid):
        return (codes.unpack() - np.uint8(centre)).view(np.int8)
    if codes.bits == 8:
        return codes.data.view(np.int8)
    values = codes.unpack().view(np.int8)
    values <<= 8 - codes.bits  # and back again with its sign, in place, since a vocabulary's head is large
    values >>= 8 - codes.bits
    return values


def _as_int4(codes: Codes, grid: Grid) -> Array:
    return codes.data if grid == Integer(4) else Codes.pack(_as_int8(codes, grid).view(np.uint8) & np.uint8(15), 4).data


def _is_int4_in_runs(format: Format) -> bool:
    return signed_bits(format) == 4 and format.block is not None and format.block % _core.weight_format("int4").run == 0


def _of_at_most(bits: int) -> Callable[[Format], bool]:
    """A test for integers with scales, with or without zero points."""
    return lambda format: isinstance(format, Scaled) and isinstance(format.grid, Integer) and format.grid.bits <= bits


# A weight gets the first that fits it. A file of version 1 has only the first kernels.
_FIRST_FORMATS = (
    WeightFormat("int4", _is_int4_in_runs, _as_int4),
    WeightFormat("int6", lambda format: signed_bits(format) == 6, _as_int8, "sparse int8", "int8 filters"),
    WeightFormat("int8", lambda format: signed_bits(format) in range(2, 9), _as_int8, "sparse int8", "int8 filters"),
)
WEIGHT_FORMATS = (
    *_FIRST_FORMATS,
    WeightFormat("int4", _of_at_most(4), _as_int4),
    WeightFormat("int8 runs", _of_at_most(8), _as_int8),
    WeightFormat("int4 from floats", _of_at_most(4), _as_int4, rounds_input=True),
    WeightFormat("int8 from floats", _of_at_most(8), _as_int8, rounds_input=True),
)


def weight_format(graph: Graph, layer: Node) -> WeightFormat | None:
    """The kernel for a layer's quantized weight. None if the weight is float, or must be decoded to float."""
    if "weight" not in layer.casts or layer.weight not in graph.codes:
        return None
    format, depth = layer.casts["weight"].format, graph.codes[layer.weight].length
    rounds_input = layer.casts.get("input") == Cast(INT8_GROUPS)
    formats = _FIRST_FORMATS if graph.keeps_first_kernels else WEIGHT_FORMATS
    return next((one for one in formats if one.rounds_input == rounds_input and one.fits(format, depth)), None)


def cast_before_product(graph: Graph, layer: Node) -> Cast | None:
    """The cast of a native layer's input, if an earlier step must apply it."""
    format = weight_format(graph, layer)
    return None if format and format.rounds_input else layer.casts.get("input")
