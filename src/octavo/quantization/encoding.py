"""Stores a weight or a bias in a format, at that format's true width."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from octavo.errors import OctavoError
from octavo.formats import Codes, Floats, Format, NvFloat4, Scaled, Scaling
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Cast
from octavo.graph.stored_casts import store_scaling
from octavo.quantization.rounding import Curvature, fitted_scaling
from octavo.support.lazy_array import loaded, slabs

_VALUES_AT_ONCE = 1 << 18  # keeps temporaries small beside a huge table
_GPTQ_VALUES_AT_ONCE = 1 << 24  # its loop over the columns is paid for each slab


@dataclass(frozen=True)
class Gptq:
    """Asks for fitted scales, and for GPTQ if the `curvature` of the layer's error is known."""

    curvature: Curvature | None = None
    drift: Array | None = None  # as `Curvature.without_drift` takes it
    kept: Array | None = None  # the weights of a sparse layer that are not zero


def check_finite(name: str, values: Array) -> None:
    if not all(np.isfinite(slab).all() for slab in slabs(values if values.ndim else values[None])):
        raise OctavoError(f"the weight {name!r} holds NaN or infinity, which cannot be quantized")


def encode(builder: Builder, name: str, values: Floats, format: Format, gptq: Gptq | None = None) -> tuple[str, Cast]:
    """Quantizes a constant. Returns the constant to use in its place, and that one's cast."""
    grid, parts, scalings, bound = format.grid, [], [], format
    rows = values if values.ndim == 2 else values.reshape(-1, values.shape[-1])
    if isinstance(format, NvFloat4):
        check_finite(name, rows)
        bound = format.with_second_scale(format.second_scale_for(max(np.abs(slab).max() for slab in slabs(rows))))
    with np.errstate(all="ignore"):
        for elements, scaling in _quantized_slabs(name, rows, bound, gptq):
            if not np.isfinite(elements).all():
                raise OctavoError(f"the weight {name!r} reaches {np.abs(values).max():g}, which {format} cannot hold")
            if (codes := Codes.of(elements, grid)) is None:
                return builder.constant(loaded(values), f"{name}:uncast"), Cast(format)
            parts.append(codes.data)
            scalings.append(scaling)

    def joined(pieces: list[Array]) -> Array:
        return np.concatenate(pieces).reshape(*values.shape[:-1], -1)

    def whole(index: int) -> Array | None:
        pieces = [part for scaling in scalings if scaling is not None and (part := scaling[index]) is not None]
        return None if not pieces else pieces[0] if format.whole_tensor else joined(pieces)

    scale = whole(0)
    cast = store_scaling(builder, name, bound, None if scale is None else Scaling(scale, whole(1)))
    return builder.quantized_constant(Codes(joined(parts), grid.bits, values.shape[-1]), f"{name}:codes"), cast


def _quantized_slabs(
    name: str, rows: Floats, format: Format, gptq: Gptq | None
) -> Iterator[tuple[Floats, Scaling | None]]:
    curvature = gptq.curvature if gptq else None

    def choose(part: Floats) -> Scaling | None:
        if gptq is None:
            return format.choose_scaling(part)
        return fitted_scaling(format, part, curvature.power if curvature else None)

    if format.whole_tensor:
        check_finite(name, rows := loaded(rows))
    shared = choose(rows) if format.whole_tensor else None
    tiles = max(1, (_GPTQ_VALUES_AT_ONCE if curvature else _VALUES_AT_ONCE) // rows.shape[1] // format.tile_rows)
    step = tiles * format.tile_rows
    for first in range(0, len(rows), step):
        check_finite(name, slab := rows[first : first + step])
        if gptq and curvature:
            kept = None if gptq.kept is None else gptq.kept[first : first + step]
            if gptq.drift is not None and kept is None:
                slab = curvature.without_drift(slab, gptq.drift)
            scaling = shared or choose(slab)
            yield curvature.round(format, slab, scaling, kept), scaling
        else:
            scaling = shared or (choose(slab) if isinstance(format, Scaled) else format.choose_scaling(slab))
            yield format.quantize(slab, scaling, first), format.as_kept(scaling)
