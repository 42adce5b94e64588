"""What the importers of quantized models share.

They write each quantize and dequantize pair as an identity node with a cast, which a pass then absorbs into slots. A
quantized constant is first added as its float values, so that any operator can read it. Where it turns out to be a
weight, its codes take their place.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from octavo.errors import OctavoError
from octavo.formats import NVFP4, SAME, UINT8_TOKEN, Codes, Grid, Integer, Scaled, Scaling
from octavo.formats.standard import ScaledE4M3
from octavo.graph.builder import Builder, rewrite
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.graph.ops.record import expect
from octavo.graph.patterns import before_views
from octavo.graph.stored_casts import store_scaling


@dataclass(frozen=True)
class Coded:
    """A quantized tensor, with a scale and a zero point for each block of `block` elements along each axis."""

    elements: Array
    grid: Grid
    scale: Array
    zero_point: Array
    block: tuple[int, ...]
    scale_grid: Grid = SAME  # one that holds the scales exactly

    @classmethod
    def of(
        cls,
        elements: Array,
        grid: Grid,
        scale: Array,
        zero_point: Array | None,
        block: tuple[int, ...],
        scale_grid: Grid = SAME,
    ) -> Coded:
        counts = [-(-size // step) for size, step in zip(elements.shape, block, strict=True)]
        parts = [np.asarray(part, np.float32) for part in (scale, 0 if zero_point is None else zero_point)]
        expect(
            all(part.size in (1, np.prod(counts)) for part in parts), f"its scales do not fit {list(elements.shape)}"
        )
        scale, zero_point = (np.full(counts, part.item()) if part.size == 1 else part.reshape(counts) for part in parts)
        return cls(elements, grid, scale.astype(np.float32), zero_point.astype(np.float32), block, scale_grid)

    @classmethod
    def along(cls, elements: Array, grid: Grid, scale: Array, zero_point: Array | None, axis: int | None) -> Coded:
        """One with a scale for each place along an axis, or a single scale for the whole tensor."""
        by_axis = None if axis is None or np.size(scale) == 1 or not elements.ndim else axis % elements.ndim
        block = tuple(1 if place == by_axis else max(size, 1) for place, size in enumerate(elements.shape))
        return cls.of(elements, grid, scale, zero_point, block)

    def spread(self, part: Array) -> Array:
        """Repeats a scale or a zero point, so that it broadcasts against the elements."""
        for axis, (step, size) in enumerate(zip(self.block, self.elements.shape, strict=True)):
            part = np.take(part, np.arange(size) // step, axis) if 1 < step < size else part
        return part

    def values(self) -> Array:
        return np.asarray((self.elements.astype(np.float32) - self.spread(self.zero_point)) * self.spread(self.scale))

    def rounded(self) -> Coded:
        """The tensor with codes for elements, from one that was given the values that they stand for."""
        return replace(
            self, elements=self.grid.round(self.elements / self.spread(self.scale) + self.spread(self.zero_point))
        )

    def transposed(self) -> Coded:
        return Coded(self.elements.T, self.grid, self.scale.T, self.zero_point.T, self.block[::-1], self.scale_grid)

    def rows(self, rows: slice) -> Coded:
        """Some places along its first axis."""
        blocks = np.arange(len(self.elements))[rows] // self.block[0]
        parts = self.scale[blocks], self.zero_point[blocks], (1, *self.block[1:])
        return Coded(self.elements[rows], self.grid, *parts, self.scale_grid)

    def as_filters(self) -> Coded | None:
        """A convolution's matrix, from PyTorch's layout, if its scales are by tensor or by output."""
        outputs = len(self.elements)
        if self.elements.ndim < 3 or self.scale.shape[1:] != (1,) * (self.elements.ndim - 1):
            return None
        matrix = np.moveaxis(self.elements, 1, -1).reshape(outputs, -1)
        scale, zero_point = (part.reshape(-1, 1) for part in (self.scale, self.zero_point))
        return Coded(matrix, self.grid, scale, zero_point, (self.block[0], matrix.shape[1]))

    def as_weight(self, builder: Builder, name: str) -> tuple[str, Cast]:
        """A matrix's codes and cast. They are signed and symmetric where that says the same, which runs fastest."""
        elements, grid, (rows, length) = self.elements.astype(np.float32), self.grid, self.elements.shape
        per: str | int = "tensor" if self.scale.size == 1 else "channel" if self.block[1] >= length else self.block[1]
        by_row = np.arange(rows) // self.block[0]
        scale, zero_point = (
            part.ravel() if per == "tensor" else part[by_row] for part in (self.scale, self.zero_point)
        )
        is_symmetric = not isinstance(grid, Integer)
        if isinstance(grid, Integer):
            centred = elements - self.spread(self.zero_point)
            if isinstance(per, int):
                widths = [min(grid.bits, 4), grid.bits]
            else:
                widths = [4, 8] if grid.bits <= 4 else [max(grid.bits, 8)]
            fitting = (
                each for each in map(Integer, widths) if each.lowest <= centred.min() and centred.max() <= each.highest
            )
            if (signed := next(fitting, None)) and not (zero_point % 1).any():
                elements, grid, is_symmetric = centred, signed, True
        tile_rows = self.block[0] if isinstance(per, int) and self.block[0] < rows else 1
        format = Scaled(grid, per, is_symmetric, scales=self.scale_grid, rows=tile_rows)
        if isinstance(self.scale_grid, ScaledE4M3):
            is_nvfp4 = (grid, per) == (NVFP4.grid, NVFP4.per)
            format = NVFP4.with_second_scale(self.scale_grid.second_scale) if is_nvfp4 else replace(format, scales=SAME)
        cast = store_scaling(builder, name, format, Scaling(scale, None if is_symmetric else zero_point))
        return builder.quantized_constant(Codes.pack(grid.to_bits(elements), grid.bits), f"{name}:codes"), cast


def with_coded_weights(graph: Graph, coded: Mapping[str, Coded]) -> Graph:
    """Gives layers their quantized weights back. `coded` is by the name of each one's float values."""
    made: dict[tuple[str, bool], tuple[str, Cast]] = {}

    def as_convolution(builder: Builder, node: Node) -> str | None:
        name = before_views(builder, node.weight, "reshape", "transpose")
        filters = coded[name].as_filters() if name in coded else None
        if filters is None or not np.array_equal(filters.values(), evaluate(graph, [node.weight], {}, {})[0]):
            return None
        weight, cast = filters.as_weight(builder, name)
        return builder.emit("conv", node.input, weight, node.bias, casts={"weight": cast}, **node.attrs)

    def rule(builder: Builder, node: Node) -> str | None:
        if node.op == "conv":
            return as_convolution(builder, node)
        if node.op not in ("linear", "embedding", "matmul"):
            return None
        (x, name, *rest), is_turned = node.operands, node.op == "matmul"  # the rest is a bias or a gain
        while (maker := builder.producers.get(name)) and maker.op == "transpose":
            name, is_turned = maker.input, not is_turned
        if name not in coded or coded[name].elements.ndim != 2 or not coded[name].elements.size:
            return None
        if (name, is_turned) not in made:
            made[name, is_turned] = (coded[name].transposed() if is_turned else coded[name]).as_weight(builder, name)
        (weight, cast), op = made[name, is_turned], "embedding" if node.op == "embedding" else "linear"
        return builder.emit(op, x, weight, rest[0] if rest else None, casts={"weight": cast})

    return rewrite(graph, rule) if coded else graph


def cast_statically(
    builder: Builder, x: str, grid: Grid, scaling: Scaling, axis: int = -1, ends: tuple[int, int] | None = None
) -> str:
    """Casts by the tensor, or by the channels along `axis`. `ends` are the lowest and highest codes in use."""
    scale = np.asarray(scaling.scale, np.float32).ravel()
    zero_point = np.broadcast_to(
        np.asarray(0 if scaling.zero_point is None else scaling.zero_point, np.float32).ravel(), scale.shape
    )
    expect(np.isfinite(scale).all() and (scale > 0).all(), "its scale is not a positive number")
    if not builder.types[x].rank:
        return builder.reshape(cast_statically(builder, builder.reshape(x, (1,)), grid, scaling, -1, ends), ())
    axis = axis if scale.size > 1 else -1
    x = builder.swap_axes(x, axis, -1)
    if ends is not None and ends != (grid.lowest, grid.highest):
        for function, end in zip(("maximum", "minimum"), ends, strict=True):
            x = builder.apply(function, x, builder.shared_constant(np.squeeze((end - zero_point) * scale), "bound"))
    format = Scaled(
        grid, "channel" if scale.size > 1 else "tensor", symmetric=not isinstance(grid, Integer), static=True
    )
    named = builder.shared_constant(zero_point, f"{x}:zero_point") if format.has_zero_point else None
    cast = Cast(format, builder.shared_constant(scale, f"{x}:scale"), named)
    return builder.swap_axes(builder.cast(x, cast), axis, -1)


def cast_dynamically(builder: Builder, x: str, per: str | int, symmetric: bool, levels: int = 256) -> str:
    """Casts with scales found at run time. Asymmetric codes become unsigned, as the kernels need, with no change."""
    bits = (levels - 1).bit_length()
    if levels < (1 << bits) - symmetric:
        raise OctavoError(f"a dynamic range of {levels} codes is not that of a whole number of bits")
    format = replace(UINT8_TOKEN, elements=Integer(bits, signed=symmetric), per=per, symmetric=symmetric)
    return builder.cast(x, Cast(format))
