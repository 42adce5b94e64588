"""What every format has in common.

A *grid* is a fixed set of numbers, each with a code of a few bits. Every other format cuts the last axis into
*blocks*, and writes each value as an *element* of a grid times its block's scale.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.errors import OctavoError

Floats: TypeAlias = NDArray[Any]  # always float32, which NumPy's type hints lose track of
Bits: TypeAlias = NDArray[np.unsignedinteger[Any]]
# For stochastic rounding. Models always use the same one, so that a call can be repeated.
Seed: TypeAlias = int | None

LONGEST_BLOCK = 1 << 20


class Scaling(NamedTuple):
    """One entry for each block, along the last axis. The other axes broadcast against the values'."""

    scale: NDArray[Any]
    zero_point: Floats | None = None

    def map(self, function: Any) -> Scaling:
        return Scaling(function(self.scale), None if self.zero_point is None else function(self.zero_point))


class Format(ABC):
    """A number format. `parse`, `cast`, `bits_per_value`, `str` and `==` are public."""

    @staticmethod
    def parse(text: str | Format) -> Format:
        from octavo.formats.names import parse_format

        return parse_format(text)

    def cast(self, array: Any, **options: Any) -> Floats:
        """As `octavo.cast`."""
        from octavo.formats.casting import cast

        return cast(array, self, **options)

    def bits_per_value(self, length: int = 1024) -> float:
        """In vectors of this length, with each block's scale and zero point counted."""
        if self.scale_grid is None or self.whole_tensor or self.by_sample:
            return float(self.grid.bits)
        overhead = self.scale_grid.bits + self.grid.bits * self.has_zero_point
        return self.grid.bits + overhead * self.block_count(length) / length

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return f"octavo.Format.parse({str(self)!r})"

    @property
    @abstractmethod
    def grid(self) -> Grid: ...

    @property
    def scale_grid(self) -> Grid | None:
        """What scales are kept in. None if there are no scales."""
        return None

    @property
    def block(self) -> int | None:
        """The values that share a scale. None is the whole axis."""
        return None

    @property
    def has_zero_point(self) -> bool:
        return False

    @property
    def whole_tensor(self) -> bool:
        """Whether one scale serves every vector."""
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
        """With blocks of another length, if it has blocks and its name can say so."""
        return None

    def block_count(self, length: int) -> int:
        return 1 if self.block is None else -(-length // self.block)

    def blocks(self, values: Floats) -> Floats:
        """[..., blocks, block], with a short last block filled up with zeros."""
        length = values.shape[-1]
        if self.block is None or self.block >= length:
            return values[..., None, :]
        if short := -length % self.block:
            values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, short)])
        return values.reshape(*values.shape[:-1], self.block_count(length), self.block)

    def choose_scaling(self, values: Floats) -> Scaling | None:
        """What a dynamic cast of these values uses."""
        return None

    def quantize_blocks(self, blocks: Floats, scaling: Scaling, seed: Seed) -> Floats:
        """The scaling already has an axis for the block."""
        return self.grid.quantize_scaled(blocks, scaling, seed)

    def quantize(self, values: Floats, scaling: Scaling | None, seed: Seed = 0) -> Floats:
        """The elements."""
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
        """Without a scaling, the values choose their own."""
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
    """A format with no scale of its own."""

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
    """Every float32, so a cast changes nothing."""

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


def within(what: str, text: str, least: int, most: int) -> int:
    """A number in a format's name."""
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
