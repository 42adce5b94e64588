"""Opens images, and turns them into a model's pixel values. Pillow is imported only when one is opened."""

from __future__ import annotations

import base64
import contextlib
import io
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Array
from octavo.storage.image_settings import MOST_PIXELS, RESAMPLINGS, Preparation

DATA_URL = "data:image/"


def is_image(item: Any) -> bool:
    """Whether a value is of a type that `prepare` takes. It may still be a damaged image."""
    if isinstance(item, Mapping):  # as Hugging Face's data sets store one
        return is_image(item.get("bytes") or item.get("path"))
    return isinstance(item, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(item, "getexif")


def prepare(source: Any, settings: Preparation) -> Array:
    """The pixel values of a path, a file's bytes or data URL, or a PIL image, which is left as it was."""
    import PIL.Image
    import PIL.ImageOps

    if not is_image(source):
        raise OctavoError(f"an image must be a path, a file's bytes or a PIL image, not {type(source).__name__}")
    while isinstance(source, Mapping):
        source = source.get("bytes") or source["path"]
    is_inline = isinstance(source, str) and source.startswith(DATA_URL)
    is_path, is_open = isinstance(source, str | os.PathLike) and not is_inline, isinstance(source, PIL.Image.Image)
    try:
        source = base64.b64decode(source.partition(",")[2]) if is_inline else source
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
        if height * width > MOST_PIXELS:
            raise ValueError(f"at {image.width}x{image.height} pixels it is too thin to resize. Crop it")
        image = image.resize((width, height), RESAMPLINGS.index(settings.resample))
    height, width = settings.size
    whole = round if settings.rounds_margins else math.floor
    top, left = whole((image.height - height) / 2), whole((image.width - width) / 2)
    return image.crop((left, top, left + width, top + height))  # black where it is too small


def normalized(pixels: Array, settings: Preparation) -> Array:
    """Rescales and normalizes an image of [channels, height, width] bytes."""
    levels = (np.arange(256) * settings.scale).astype(np.float32)
    planes = [
        ((levels - np.float32(mean)) / np.float32(std))[plane]
        for plane, mean, std in zip(pixels, settings.mean, settings.std, strict=True)
    ]
    return np.stack(planes[::-1] if settings.reverses_channels else planes)
