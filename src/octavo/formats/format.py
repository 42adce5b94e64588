"""The base classes of number formats, and the cast (quantize, then dequantize) through any of them.

A *grid* is a fixed set of numbers, each with a code of a few bits. Every other format cuts the last axis into
*blocks*, and writes each value as an *element* of a grid times its block's scale.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.errors import OctavoError, first_line
from octavo.support import pickling
from octavo.support.arrays import as_numpy

Floats: TypeAlias = NDArray[Any]  # always float32, which NumPy's type hints lose track of
Bits: TypeAlias = NDArray[np.unsignedinteger[Any]]
# The seed of stochastic rounding. Models always use the same one, so that a call can be repeated.
Seed: TypeAlias = int | None

LONGEST_BLOCK = 1 << 20


class Scaling(NamedTuple):
    """The scale and zero point of each block along the last axis. The other axes broadcast against the values'."""

    scale: NDArray[Any]
    zero_point: Floats | None = None

    def map(self, function: Callable[[Floats], Floats]) -> Scaling:
        return Scaling(function(self.scale), None if self.zero_point is None else function(self.zero_point))


class Format(ABC):
    """A number format. `parse`, `cast`, `bits_per_value`, `str` and `==` are public."""

    @staticmethod
    def parse(text: str | Format) -> Format:
        return parse_format(text)

    def cast(self, array: Any, **options: Any) -> Floats:
        """As `octavo.cast`."""
        return cast(array, self, **options)

    def bits_per_value(self, length: int = 1024) -> float:
        """The storage that a value takes in vectors of this length, with each block's scale and zero point counted."""
        if self.scale_grid is None or self.whole_tensor or self.by_sample:
            return float(self.grid.bits)
        overhead = self.scale_grid.bits + self.grid.bits * self.has_zero_point
        return self.grid.bits + overhead * self.block_count(length) / length / self.tile_rows

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return f"octavo.Format.parse({str(self)!r})"

    def __reduce__(self) -> pickling.Reduced:
        return pickling.reduced("Format", str(self))

    @property
    @abstractmethod
    def grid(self) -> Grid: ...

    @property
    def scale_grid(self) -> Grid | None:
        """The grid that scales are stored in, or None if there are no scales."""
        return None

    @property
    def block(self) -> int | None:
        """How many values share a scale, or None for the whole axis."""
        return None

    @property
    def has_zero_point(self) -> bool:
        return False

    @property
    def whole_tensor(self) -> bool:
        """Whether one scale serves every vector."""
        return False

    @property
    def tile_rows(self) -> int:
        """How many of a matrix's rows share each block's scale."""
        return 1

    @property
    def has_second_scale(self) -> bool:
        """Whether its blocks' scales are themselves scaled, by one float32 for the tensor."""
        return False

    @property
    def by_sample(self) -> bool:
        """Whether one scale serves all the vectors at one place on the first axis, such as an image's pixels."""
        return False

    @property
    def is_static(self) -> bool:
        """Whether an activation's scale is fixed when compiling."""
        return False

    def regrouped(self, length: int) -> Format | None:
        """This format with blocks of another length, if it has blocks and its name can say so."""
        return None

    def block_count(self, length: int) -> int:
        return 1 if self.block is None else -(-length // self.block)

    def blocks(self, values: Floats) -> Floats:
        """The values cut into blocks, as [..., blocks, block]. A short last block is padded with zeros."""
        length = values.shape[-1]
        if self.block is None or self.block >= length:
            return values[..., None, :]
        if short := -length % self.block:
            values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, short)])
        return values.reshape(*values.shape[:-1], self.block_count(length), self.block)

    def choose_scaling(self, values: Floats) -> Scaling | None:
        """The scales and zero points that dynamic quantization finds for these values."""
        return None

    def quantize_blocks(self, blocks: Floats, scaling: Scaling, seed: Seed) -> Floats:
        """Quantizes values that are cut into blocks, by a scaling that has an axis for the block."""
        return self.grid.quantize_scaled(blocks, scaling, seed)

    def quantize(self, values: Floats, scaling: Scaling | None, seed: Seed = 0) -> Floats:
        """The quantized values: elements of the grid, held as float32."""
        if scaling is None:
            return self.grid.round(values, seed)
        return _joined(self.quantize_blocks(self.blocks(values), scaling.map(_for_blocks), seed), values)

    def dequantize(self, elements: Floats, scaling: Scaling | None) -> Floats:
        if scaling is None:
            return elements
        blocks, (scale, zero_point) = self.blocks(elements), scaling.map(_for_blocks)
        return _joined((blocks if zero_point is None else blocks - zero_point) * scale, elements)

    def as_kept(self, scaling: Scaling | None) -> Scaling | None:
        """The scaling that elements are multiplied by, if that is not the one that values were divided by."""
        return scaling

    def round_trip(self, values: Floats, scaling: Scaling | None = None, seed: Seed = 0) -> Floats:
        """Quantizes and dequantizes. Without a scaling, the values choose their own."""
        if not values.size:
            return values
        with np.errstate(all="ignore"):
            scaling = self.choose_scaling(values) if scaling is None else scaling
            return self.dequantize(self.quantize(values, scaling, seed), self.as_kept(scaling))


def _for_blocks(array: Floats) -> Floats:
    return array[..., None]


def _joined(blocks: NDArray[Any], like: Floats) -> Floats:
    return np.asarray(blocks.reshape(*like.shape[:-1], -1)[..., : like.shape[-1]], np.float32)


class Grid(Format):
    """A fixed set of numbers, such as int8 or float16: a format with no scale of its own."""

    @property
    def grid(self) -> Grid:
        return self

    @property
    @abstractmethod
    def bits(self) -> int: ...

    @property
    @abstractmethod
    def highest(self) -> float: ...

    @property
    def lowest(self) -> float:
        return -self.highest

    @property
    def is_uniform(self) -> bool:
        """Whether its numbers are evenly spaced, so that a zero point makes sense."""
        return False

    @property
    def is_stochastic(self) -> bool:
        return False

    @property
    def usual_group(self) -> int | None:
        """The values that share a scale where a name does not say. None for a grid that is also used unscaled."""
        return None

    @abstractmethod
    def round(self, values: Floats, seed: Seed = 0) -> Floats: ...

    @abstractmethod
    def to_bits(self, elements: Floats) -> Bits: ...

    @abstractmethod
    def from_bits(self, bits: Bits) -> Floats: ...

    def quantize_scaled(self, values: Floats, scaling: Scaling, seed: Seed) -> Floats:
        scaled = np.asarray(values / scaling.scale, np.float32)
        return self.round(scaled if scaling.zero_point is None else scaled + scaling.zero_point, seed)


@dataclass(frozen=True, repr=False)
class Float32(Grid):
    """The grid of every float32, so a cast changes nothing."""

    name: str
    bits = 32
    highest = float(np.finfo(np.float32).max)

    def __str__(self) -> str:
        return self.name

    def round(self, values: Floats, seed: Seed = 0) -> Floats:
        return values

    def to_bits(self, elements: Floats) -> Bits:
        return np.ascontiguousarray(elements, np.float32).view(np.uint32)

    def from_bits(self, bits: Bits) -> Floats:
        return bits.astype(np.uint32).view(np.float32)


SAME = Float32("SAME")


@functools.singledispatch
def parse_format(text: object) -> Format:
    """The format that a name stands for. The reader of strings builds every subclass, so names.py registers it."""
    if not isinstance(text, Format):
        raise OctavoError(f"a number format is a name such as 'int8:channel', not {text!r:.60}")
    return text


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
        array = as_numpy(given)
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


def within(what: str, text: str, least: int, most: int) -> int:
    """Reads a number in a format's name, and checks its range."""
    if not least <= int(text) <= most:
        raise OctavoError(f"{what} must be {least if least == most else f'from {least} to {most}'}, not {text}")
    return int(text)


def twos_complement(integers: NDArray[Any], width: int) -> Bits:
    if width <= 8:  # the usual case, in a byte for each
        return integers.astype(np.int16).astype(np.uint8) & np.uint8((1 << width) - 1)
    return (integers.astype(np.int64) & ((1 << width) - 1)).astype(np.uint32)


def sign_extended(bits: Bits, width: int) -> NDArray[np.int32]:
    return (bits.astype(np.int32) << (32 - width)) >> (32 - width)


def exponent_of(values: NDArray[Any]) -> NDArray[np.int32]:
    """floor(log2 |v|), and 0 for zero."""
    return np.where(values == 0, 0, np.frexp(values)[1] - 1)


pickling.restores("Format", parse_format)
