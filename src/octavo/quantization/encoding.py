"""Stores a weight or a bias in a format, at that format's true width."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from octavo.errors import OctavoError
from octavo.formats import Codes, Floats, Format, Grid, Integer, Scaled, Scaling
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Cast
from octavo.quantization.rounding import fitted_scaling, round_by_gptq

_VALUES_AT_ONCE = 1 << 18  # keeps temporaries small beside a huge table


@dataclass(frozen=True)
class Gptq:
    """Asks for fitted scales, and for GPTQ if there is a `hessian` of the layer's input, over `tokens` rows."""

    hessian: Array | None = None
    tokens: int = 0
    kept: Array | None = None  # the weights that a sparsity mask leaves


def check_finite(name: str, values: Array) -> None:
    if not np.isfinite(values).all():
        raise OctavoError(f"the weight {name!r} holds NaN or infinity, which cannot be quantized")


def encode(builder: Builder, name: str, values: Floats, format: Format, gptq: Gptq | None = None) -> tuple[str, Cast]:
    """Quantizes a constant. Returns the constant to use in its place, and that one's cast."""
    check_finite(name, values)
    grid, parts, scalings = format.grid, [], []
    with np.errstate(all="ignore"):
        for elements, scaling in _quantized_slabs(values.reshape(-1, values.shape[-1]), format, gptq):
            if not np.isfinite(elements).all():
                raise OctavoError(f"the weight {name!r} reaches {np.abs(values).max():g}, which {format} cannot hold")
            if (codes := _as_codes(elements, grid)) is None:
                return builder.constant(values, f"{name}:uncast"), Cast(format)
            parts.append(codes.data)
            scalings.append(scaling)

    def joined(slabs: list[Array]) -> Array:
        return np.concatenate(slabs).reshape(*values.shape[:-1], -1)

    def scaling_part(index: int, label: str, part_grid: Grid | None) -> str | None:
        slabs = [part for scaling in scalings if scaling is not None and (part := scaling[index]) is not None]
        if not slabs or part_grid is None:
            return None
        array = np.asarray(slabs[0] if format.whole_tensor else joined(slabs), np.float32)
        coded = _as_codes(array, part_grid) if part_grid.bits < 32 else None
        stem = f"{name}:{label}"
        return builder.quantized_constant(coded, stem) if coded else builder.constant(array, stem)

    cast = Cast(format, scaling_part(0, "scale", format.scale_grid), scaling_part(1, "zero_point", grid))
    return builder.quantized_constant(Codes(joined(parts), grid.bits, values.shape[-1]), f"{name}:codes"), cast


def _as_codes(values: Floats, grid: Grid) -> Codes | None:
    """The values' packed bits, or None if the grid's cannot hold them, as with dmx's unclamped fixed point."""
    bits = grid.to_bits(values)
    holds = isinstance(grid, Integer) or np.array_equal(grid.from_bits(bits), values)
    return Codes.pack(bits, grid.bits) if holds else None


def _quantized_slabs(rows: Floats, format: Format, gptq: Gptq | None) -> Iterator[tuple[Floats, Scaling | None]]:
    hessian = gptq.hessian if gptq else None
    importance = None if hessian is None else np.diag(hessian).astype(np.float32)

    def choose(part: Floats) -> Scaling | None:
        return format.choose_scaling(part) if gptq is None else fitted_scaling(format, part, importance)

    shared = choose(rows) if format.whole_tensor else None
    step = len(rows) if hessian is not None else max(1, _VALUES_AT_ONCE // rows.shape[1])
    for first in range(0, len(rows), step):
        slab = rows[first : first + step]
        if gptq is not None and hessian is not None:
            scaling = shared or choose(slab)
            yield round_by_gptq(format, slab, scaling, hessian, gptq.tokens, gptq.kept), scaling
        else:
            scaling = shared or (choose(slab) if isinstance(format, Scaled) else format.choose_scaling(slab))
            yield format.quantize(slab, scaling, first), format.as_kept(scaling)
