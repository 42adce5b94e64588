"""Stores a weight or a bias in a format, at that format's true width."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from octavo.errors import OctavoError
from octavo.formats import Codes, Floats, Format, Grid, Integer, Scaled, Scaling
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Cast
from octavo.quantization.rounding import fitted_scaling, round_with_correction

_VALUES_AT_ONCE = 1 << 18  # keeps temporaries small beside a huge table


@dataclass(frozen=True)
class Correction:
    """Asks for the careful rounding. `products` of the layer's input, over `tokens` rows, let it correct itself."""

    products: Array | None = None
    tokens: int = 0
    kept: Array | None = None


def check_finite(name: str, values: Array) -> None:
    if not np.isfinite(values).all():
        raise OctavoError(f"the weight {name!r} holds NaN or infinity, which cannot be quantized")


def encode(
    builder: Builder, name: str, values: Floats, format: Format, correction: Correction | None = None
) -> tuple[str, Cast]:
    """The constant to use in its place, and that constant's cast."""
    check_finite(name, values)
    grid, parts, scalings = format.grid, [], []
    with np.errstate(all="ignore"):
        for elements, scaling in _quantized_slabs(values.reshape(-1, values.shape[-1]), format, correction):
            if not np.isfinite(elements).all():
                raise OctavoError(f"the weight {name!r} reaches {np.abs(values).max():g}, which {format} cannot hold")
            if (codes := _as_codes(elements, grid)) is None:
                return builder.constant(values, f"{name}:uncast"), Cast(format)
            parts.append(codes.data)
            scalings.append(scaling)

    def joined(slabs: list[Array]) -> Array:
        return np.concatenate(slabs).reshape(*values.shape[:-1], -1)

    def scaling_part(index: int, label: str, own_grid: Grid | None) -> str | None:
        slabs = [part for scaling in scalings if scaling is not None and (part := scaling[index]) is not None]
        if not slabs or own_grid is None:
            return None
        array = np.asarray(slabs[0] if format.whole_tensor else joined(slabs), np.float32)
        coded = _as_codes(array, own_grid) if own_grid.bits < 32 else None
        return (
            builder.quantized_constant(coded, f"{name}:{label}")
            if coded
            else builder.constant(array, f"{name}:{label}")
        )

    cast = Cast(format, scaling_part(0, "scale", format.scale_grid), scaling_part(1, "zero_point", grid))
    return builder.quantized_constant(Codes(joined(parts), grid.bits, values.shape[-1]), f"{name}:codes"), cast


def _as_codes(values: Floats, grid: Grid) -> Codes | None:
    """None if the grid's bits cannot hold them, as with dmx's fixed point that has no clamp."""
    bits = grid.to_bits(values)
    holds = isinstance(grid, Integer) or np.array_equal(grid.from_bits(bits), values)
    return Codes.pack(bits, grid.bits) if holds else None


def _quantized_slabs(
    rows: Floats, format: Format, correction: Correction | None
) -> Iterator[tuple[Floats, Scaling | None]]:
    products = correction.products if correction else None
    importance = None if products is None else np.diag(products).astype(np.float32)

    def choose(part: Floats) -> Scaling | None:
        return format.choose_scaling(part) if correction is None else fitted_scaling(format, part, importance)

    shared = choose(rows) if format.whole_tensor else None
    step = len(rows) if products is not None else max(1, _VALUES_AT_ONCE // rows.shape[1])
    for first in range(0, len(rows), step):
        slab = rows[first : first + step]
        if correction is not None and products is not None:
            scaling = shared or choose(slab)
            yield round_with_correction(format, slab, scaling, products, correction.tokens, correction.kept), scaling
        else:
            scaling = shared or (choose(slab) if isinstance(format, Scaled) else format.choose_scaling(slab))
            yield format.quantize(slab, scaling, first), format.as_kept(scaling)
