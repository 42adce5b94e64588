"""Takes images from a request's body, as base64 or as the body itself. A path or a URL is never read."""

from __future__ import annotations

import base64
import binascii
import io
import re
import warnings
from collections.abc import Mapping

import PIL.Image

from octavo.errors import OctavoError

# Pillow knows dozens more, of which some are little tested, and one runs another program.
_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")


def file_in(item: object) -> bytes:
    """The image file that an item holds, by itself or as its `image`."""
    given = item.get("image") if isinstance(item, Mapping) else item
    if isinstance(given, bytes):
        return given
    if isinstance(given, str) and given:
        start = _DATA_URL.match(given)
        try:
            return base64.b64decode("".join(given[start.end() if start else 0 :].split("\n")), validate=True)
        except (binascii.Error, ValueError):
            pass
    raise OctavoError("an image must be its file's bytes in base64, or a data: URL. The server reads no path or URL.")


def pixels_in(file: bytes) -> float:
    """How many pixels the file's header declares. None is decoded."""
    try:
        with PIL.Image.open(io.BytesIO(file)) as image:
            kind, pixels = image.format, image.width * image.height
    except PIL.Image.DecompressionBombError:
        return float("inf")
    except Exception:  # Pillow's readers raise many kinds
        kind = None
    if kind not in _FORMATS:
        raise OctavoError(
            "it is not an image in JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF, as base64. The server reads no path or URL."
        )
    return pixels


def leave_limits_to_the_server() -> None:
    """Pillow would warn of a large image that the server is about to refuse, or has been told to take."""
    warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
