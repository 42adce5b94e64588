"""How a vision model's images are resized, cropped and normalized."""

from __future__ import annotations

import math
from dataclasses import dataclass

from octavo.errors import OctavoError

RESAMPLINGS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in the order of Pillow's numbers
MOST_PIXELS = 1 << 26  # of a resized image; a thin strip grows long when its short edge is scaled up


@dataclass(frozen=True)
class Preparation:
    """Image preprocessing: a resize, a centre crop to `size`, and then `(pixel * scale - mean) / std`.

    Sizes are (height, width). `resize` is such a size, or only the shorter edge, or empty. Where the margins of the
    crop cannot be equal, transformers takes the floor, and torchvision `rounds_margins` to even. A transparent pixel
    is laid `on_white`, or else keeps its colour. `reverses_channels` gives BGR.
    """

    size: tuple[int, ...]
    resize: tuple[int, ...]
    resample: str
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rounds_margins: bool = False
    on_white: bool = False
    reverses_channels: bool = False

    def __post_init__(self) -> None:
        if not (
            len(self.size) == 2
            and len(self.resize) <= 2
            and all(0 < edge <= math.isqrt(MOST_PIXELS) for edge in (*self.size, *self.resize))
            and self.resample in RESAMPLINGS
            and len(self.mean) == len(self.std) in (1, 3)
            and all(map(math.isfinite, (self.scale, *self.mean, *self.std)))
            and all(self.std)
        ):
            raise OctavoError(f"images cannot be prepared with these settings: {self}")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one prepared image, channels first."""
        return (len(self.mean), *self.size)

    def __str__(self) -> str:
        resize, size = ("x".join(map(str, edges)) for edges in (self.resize, self.size))
        steps = {
            f"{self.resample} resize to {'a shorter edge of ' if len(self.resize) == 1 else ''}{resize}": resize,
            f"centre crop to {size}": resize != size,
            f"scale {self.scale:.6g}, mean {list(self.mean)}, std {list(self.std)}": True,
            "BGR": self.reverses_channels,
        }
        return ", ".join(step for step, is_taken in steps.items() if is_taken)
