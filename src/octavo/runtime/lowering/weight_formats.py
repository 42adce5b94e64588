"""The quantized weight formats that have a GEMM kernel. native/kernels/table.h has a row of the same name for each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from octavo import _core
from octavo.formats import Codes, Format, Integer, Scaled
from octavo.graph.ir import Array, Graph, Node

FLOAT = "float"


@dataclass(frozen=True)
class WeightFormat:
    name: str
    takes: Callable[[Format], bool]  # whether the kernel can multiply by this number format's codes
    values: Callable[[Codes], Array]  # those codes as the rows of bytes that it packs
    sparse_form: str | None = None  # a kernel that takes the same values, and skips their zero blocks
    filter_form: str | None = None  # a kernel that takes the same values, and convolves

    @cached_property
    def kernel(self) -> _core.WeightFormat:
        return _core.weight_format(self.name)

    def fits(self, format: Format, depth: int) -> bool:
        """Whether the kernel takes a matrix of this format and depth, and can apply its scales."""
        block, run = format.block, self.kernel.run
        scales_fit = (block is not None and block % run == 0) if run else (block is None or block >= depth)
        return self.takes(format) and scales_fit and depth <= self.kernel.most_depth


def signed_bits(format: Format) -> int | None:
    """The width of a format of symmetric integers with scales. None for any other."""
    is_signed = isinstance(format, Scaled) and isinstance(format.grid, Integer) and not format.has_zero_point
    return format.grid.bits if is_signed and not format.is_static else None


def _as_int8(codes: Codes) -> Array:
    if codes.bits == 8:
        return codes.data.view(np.int8)
    values = codes.unpack().view(np.int8)
    values <<= 8 - codes.bits  # and back again with its sign, in place, since a vocabulary's head is large
    values >>= 8 - codes.bits
    return values


# A weight gets the first that fits it.
WEIGHT_FORMATS = (
    WeightFormat("int4", lambda format: signed_bits(format) == 4, lambda codes: codes.data),
    WeightFormat("int6", lambda format: signed_bits(format) == 6, _as_int8, "sparse int8", "int8 filters"),
    WeightFormat("int8", lambda format: signed_bits(format) in range(2, 9), _as_int8, "sparse int8", "int8 filters"),
)


def weight_format(graph: Graph, layer: Node) -> WeightFormat | None:
    """The kernel for a layer's quantized weight. None if the weight is float, or must be decoded to float."""
    if "weight" not in layer.casts or layer.weight not in graph.codes:
        return None
    format, depth = layer.casts["weight"].format, graph.codes[layer.weight].length
    return next((candidate for candidate in WEIGHT_FORMATS if candidate.fits(format, depth)), None)
