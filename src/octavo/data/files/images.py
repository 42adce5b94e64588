"""Rows for image files, and the paths that rows give for theirs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from octavo.data.files.row import Row
from octavo.errors import OctavoError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")


def image_row(name: str, takes_images: bool) -> Row:
    """The row for an image file. Its label is its folder's name, as where each class has a folder."""
    if not takes_images:
        raise OctavoError(f"{name} is an image, and the model has no image processor to prepare it with")
    path = Path(os.path.abspath(name))
    columns = {"image": name, "label": path.parent.name}
    return Row(name, columns | {"image": str(path)}, columns=columns)


def with_image_paths(rows: Iterator[Row], folder: Path) -> Iterator[Row]:
    """Resolves relative image paths from the data file's `folder`, images/ there, or the working folder."""
    for row in rows:
        given = row.fields.get("image")
        if isinstance(given, str) and given and "://" not in given:
            places = [os.path.join(start, os.path.expanduser(given)) for start in (folder, folder / "images", "")]
            path = os.path.abspath(next(filter(os.path.isfile, places), places[0]))
            row = row._replace(fields=row.fields | {"image": path}, columns=row.as_read)
        yield row
