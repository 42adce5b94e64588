"""`octavo.cast`: a round trip through a format, for any array."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.errors import OctavoError, first_line
from octavo.formats.format import Floats, Format, Grid, Scaling
from octavo.formats.names import parse_format


def cast(
    array: Any, format: str | Format, *, axis: int = -1, scale: Any = 1.0, zero_point: Any = 0, seed: int | None = 0
) -> Floats:
    """The float32 values after a round trip through a number format. Blocks run along `axis`.

    `scale` and `zero_point` broadcast against the array, and serve a format that has no scale of its own. `seed` is
    for stochastic rounding; None draws a new one.
    """
    format, values = parse_format(format), _as_floats("the array", array)
    scale, zero_point = _as_floats("scale", scale), _as_floats("zero_point", zero_point)
    if not isinstance(axis, int | np.integer) or not -max(1, values.ndim) <= axis < max(1, values.ndim):
        raise OctavoError(f"axis {axis!r} is not one of an array of shape {list(values.shape)}")
    if not (seed is None or (isinstance(seed, int | np.integer) and seed >= 0)):
        raise OctavoError(f"seed must be None or a whole number of at least 0, not {seed!r}")
    _check_scaling(format, scale, zero_point, values.shape)
    vectors = np.atleast_1d(values)
    if isinstance(format, Grid):
        with np.errstate(all="ignore"):
            result = (format.quantize_scaled(vectors, Scaling(scale, zero_point), seed) - zero_point) * scale
    else:
        result = np.moveaxis(format.round_trip(np.moveaxis(vectors, axis, -1), seed=seed), -1, axis)
    return np.array(result, np.float32, order="C").reshape(values.shape)


def _as_floats(what: str, given: Any) -> Floats:
    try:
        if hasattr(given, "detach"):  # a torch tensor; NumPy has no bfloat16
            given = given.detach().cpu()
            given = (given.float() if given.is_floating_point() else given).numpy()
        array = np.asarray(given)
        if not np.can_cast(array.dtype, np.longdouble):
            raise TypeError(f"it holds {array.dtype}")
        with np.errstate(over="ignore"):
            return array.astype(np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OctavoError(f"{what} must be real numbers in a rectangular array ({first_line(error)})") from None


def _check_scaling(format: Format, scale: Floats, zero_point: Floats, shape: tuple[int, ...]) -> None:
    for name, part in (("scale", scale), ("zero_point", zero_point)):
        fits = part.ndim <= len(shape) and all(a in (1, b) for a, b in zip(part.shape[::-1], shape[::-1], strict=False))
        if not fits:
            raise OctavoError(f"{name} has shape {list(part.shape)}, which does not broadcast to {list(shape)}")
    if not (np.isfinite(scale).all() and (scale > 0).all() and np.isfinite(zero_point).all()):
        raise OctavoError("scale must be positive and finite, and zero_point finite")
    if not isinstance(format, Grid) and ((scale != 1).any() or zero_point.any()):
        raise OctavoError(f"{format} finds its own scales. To give one, use a format without, such as '{format.grid}'.")
    if zero_point.any() and not (format.grid.is_uniform and (zero_point == np.rint(zero_point)).all()):
        raise OctavoError("a zero point must be a whole number, and only integers and fixed point take one")
