"""Opens images, and turns them into a model's pixel values. Pillow is imported only when one is opened."""

from __future__ import annotations

import contextlib
import io
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Array

RESAMPLINGS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in the order of Pillow's numbers
_MOST_PIXELS = 1 << 26  # of a resized image; a thin strip grows long when its short edge is scaled up


@dataclass(frozen=True)
class Preparation:
    """An image is resized, has `size` cut from its centre, and becomes `(pixel * scale - mean) / std`.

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
            and all(0 < edge <= math.isqrt(_MOST_PIXELS) for edge in (*self.size, *self.resize))
            and self.resample in RESAMPLINGS
            and len(self.mean) == len(self.std) in (1, 3)
            and all(map(math.isfinite, (self.scale, *self.mean, *self.std)))
            and all(self.std)
        ):
            raise OctavoError(f"images cannot be prepared with these settings: {self}")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one prepared image, channels first."""
        return (len(self.mean), *self.size)

    def __str__(self) -> str:
        resize, size = ("x".join(map(str, edges)) for edges in (self.resize, self.size))
        steps = [f"{self.resample} resize to {'a shorter edge of ' * (len(self.resize) == 1)}{resize}"] * bool(resize)
        steps += [f"centre crop to {size}"] * (resize != size)
        steps += [f"scale {self.scale:.6g}, mean {list(self.mean)}, std {list(self.std)}"]
        return ", ".join(steps + ["BGR"] * self.reverses_channels)


def is_image(item: Any) -> bool:
    """Whether it is a form that `prepare` takes, sound or not."""
    if isinstance(item, Mapping):  # as Hugging Face's data sets store one
        return is_image(item.get("bytes") or item.get("path"))
    return isinstance(item, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(item, "getexif")


def prepare(source: Any, settings: Preparation) -> Array:
    """From a path, a file's bytes or a PIL image, which is left as it was."""
    import PIL.Image
    import PIL.ImageOps

    if not is_image(source):
        raise OctavoError(f"an image must be a path, a file's bytes or a PIL image, not {type(source).__name__}")
    while isinstance(source, Mapping):
        source = source.get("bytes") or source["path"]
    is_path, is_open = isinstance(source, str | os.PathLike), isinstance(source, PIL.Image.Image)
    try:
        with (
            contextlib.nullcontext(source)
            if is_open
            else PIL.Image.open(os.path.expanduser(source) if is_path else io.BytesIO(source))
        ) as image:
            fitted = _fitted(_in_8_bits(PIL.ImageOps.exif_transpose(image), settings), settings)
    except Exception as error:  # Pillow's decoders raise many kinds
        name = f"the image {os.fsdecode(source)[:300]!r}" if is_path else "the image"
        reason = getattr(error, "strerror", None) or first_line(error)
        if isinstance(error, PIL.UnidentifiedImageError):
            reason = "it is damaged, or not in a format that Pillow knows"
        elif is_path and "://" in os.fsdecode(source):
            reason = "Octavo fetches no URLs. Download it first"
        raise OctavoError(f"cannot read {name}: {reason}") from None
    return normalized(np.atleast_3d(fitted).transpose(2, 0, 1), settings)


def _in_8_bits(image: Any, settings: Preparation) -> Any:
    import PIL.Image

    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels have no known range. Convert them to 8 or 16 bits")
        # Pillow's own conversion clips at 255, which leaves a 16-bit image nearly all white.
        image = PIL.Image.fromarray(((values.astype(np.uint32) + 128) // 257).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if settings.on_white:
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB" if len(settings.mean) == 3 else "L")


def _fitted(image: Any, settings: Preparation) -> Any:
    if settings.resize:
        height, width = (
            settings.resize
            if len(settings.resize) == 2
            else (settings.resize[0] * edge // min(image.size) for edge in (image.height, image.width))
        )
        if height * width > _MOST_PIXELS:
            raise ValueError(f"at {image.width}x{image.height} pixels it is too thin to resize. Crop it")
        image = image.resize((width, height), RESAMPLINGS.index(settings.resample))
    height, width = settings.size
    whole = round if settings.rounds_margins else math.floor
    top, left = whole((image.height - height) / 2), whole((image.width - width) / 2)
    return image.crop((left, top, left + width, top + height))  # black where it is too small


def normalized(pixels: Array, settings: Preparation) -> Array:
    """From [channels, height, width] bytes."""
    levels = (np.arange(256) * settings.scale).astype(np.float32)
    planes = [
        ((levels - np.float32(mean)) / np.float32(std))[plane]
        for plane, mean, std in zip(pixels, settings.mean, settings.std, strict=True)
    ]
    return np.stack(planes[::-1] if settings.reverses_channels else planes)


def made_up_image(seed: int, height: int, width: int) -> Array:
    """[height, width, 3] bytes with the statistics of a photograph: shaded discs of all sizes, which hide each other.

    This is the "dead leaves" model. A density of radii that falls with their cube makes it alike at every scale.
    """
    random = np.random.default_rng(seed)
    rows, columns = np.ogrid[:height, :width]
    pixels = np.full((height, width, 3), random.uniform(60, 200))
    least, most = max(height, width) / 40, max(height, width) / 2
    for radius in random.uniform(most**-2, least**-2, 600) ** -0.5:
        y, x = random.uniform(0, (height, width))
        box = tuple(slice(max(0, int(centre - radius)), int(centre + radius) + 1) for centre in (y, x))
        down, across = (rows[box[0]] - y) / radius, (columns[:, box[1]] - x) / radius
        shade = down * random.normal(0, 15) + across * random.normal(0, 15)
        colour = random.normal(115, 50) + random.normal(0, 20, 3)
        pixels[box] = np.where((down**2 + across**2 <= 1)[..., None], shade[..., None] + colour, pixels[box])
    return np.clip(pixels + random.normal(0, 4, (height, width, 1)), 0, 255).astype(np.uint8)
