"""The one reader of data files, for every command. It streams, and each row knows where it came from."""

from __future__ import annotations

import gzip
import itertools
import os
import sys
import warnings
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from octavo.data.files.columns import Wanted, fill_fields, parse_choices
from octavo.data.files.decoding import DAMAGED, Text, check_encoding, is_damaged
from octavo.data.files.headers import header_of_text
from octavo.data.files.images import IMAGE_SUFFIXES, image_row, with_image_paths
from octavo.data.files.json_rows import holds_json, read_json
from octavo.data.files.listing import DELIMITERS, JSON_SUFFIXES, SUFFIXES, File, list_files
from octavo.data.files.parquet import read_parquet
from octavo.data.files.row import Row
from octavo.data.files.tables import read_table
from octavo.errors import DataWarning, OctavoError, checked_path

__all__ = ["Data", "File", "Row", "Wanted", "data_file", "without_faults"]

_SAMPLE_LINES = 32
_UNREAD_SUFFIXES = (
    ".xlsx",
    ".xls",
    ".ods",
    ".zip",
    ".pdf",
    ".docx",
    ".npy",
    ".arrow",
    ".feather",
    ".zst",
    ".bz2",
    ".xz",
)


@dataclass(frozen=True)
class Data:
    """Files, with the user's --column `choices`, and the `kept` columns, which a shard should not lack.

    `images` lie in the same folder as the files, and are what a model that takes images reads of it.
    """

    files: Sequence[File]
    choices: Sequence[str] = ()
    kept: Sequence[str] = ()
    images: Sequence[File] = ()
    encoding: str | None = None

    @classmethod
    def find(
        cls,
        source: str | os.PathLike[str],
        choices: Sequence[str] = (),
        kept: Sequence[str] = (),
        encoding: str | None = None,
    ) -> Data:
        """A file, a folder's or a pattern's files in name order, or standard input for "-"."""
        if encoding is not None:
            check_encoding(encoding)
        found = list_files(checked_path(source))
        images = [file for file in found if file.suffix in IMAGE_SUFFIXES]
        files = [file for file in found if file.suffix not in IMAGE_SUFFIXES] or images
        return cls(files, choices, kept, images, encoding)

    def as_read_for(self, wanted: Wanted) -> Data:
        return replace(self, files=self.images) if self.images and wanted.takes_images else self

    def rows(self, wanted: Wanted | None = None) -> Iterator[Row]:
        wanted = wanted or Wanted()
        chosen, files = parse_choices(self.choices, wanted), self.as_read_for(wanted).files
        takes_images, has_shards = wanted.takes_images, len(files) > 1
        # A shard that is empty now may be where the results go, as with `| tee`.
        for file in [file for file in files if not (has_shards and _is_empty_text(file))]:
            if file.suffix in IMAGE_SUFFIXES:
                yield image_row(file.name, takes_images)
                continue
            rows = _read(file, list(chosen.values()), self.encoding)
            rows = fill_fields(rows, file.name, wanted, chosen, self.kept, has_shards)
            yield from with_image_paths(rows, Path(file.name).parent) if takes_images else rows


def data_file(path: str | os.PathLike[str], *, encoding: str | None = None, columns: str | Sequence[str] = ()) -> Data:
    """A data file, folder or pattern with its `--encoding` and `--column`, to give in place of its path."""
    choices = [columns] if isinstance(columns, str) else columns
    if not isinstance(choices, Sequence) or not all(isinstance(choice, str) for choice in choices):
        raise OctavoError(f"columns must be a name or a list, such as ['review', 'label=stars'], not {columns!r:.60}")
    return Data.find(path, choices, encoding=encoding)


def without_faults(rows: Iterator[Row]) -> Iterator[Row]:
    for row in rows:
        if row.fault:
            raise OctavoError(f"{row.where}: {row.fault}")
        yield row


def _is_empty_text(file: File) -> bool:
    if file.path is None or file.suffix in (".parquet", *IMAGE_SUFFIXES):
        return False
    return os.path.isfile(file.path) and not os.path.getsize(file.path)


def _read(file: File, columns: Collection[str], encoding: str | None) -> Iterator[Row]:
    try:
        if file.path is None:
            yield from _read_stream(sys.stdin.buffer, file, columns, encoding)
            return
        opener: Any = gzip.open if file.name.lower().endswith(".gz") else open
        with opener(file.path, "rb") as stream:
            yield from _read_stream(stream, file, columns, encoding)
    except (OSError, EOFError, zlib.error) as error:
        raise OctavoError(f"cannot read {file.name}: {getattr(error, 'strerror', None) or error}") from error


def _read_stream(stream: IO[bytes], file: File, columns: Collection[str], encoding: str | None) -> Iterator[Row]:
    if file.suffix in _UNREAD_SUFFIXES:
        raise OctavoError(f"cannot read {file.name}. Save it as one of: {', '.join(SUFFIXES)}")
    if file.suffix == ".parquet":
        yield from read_parquet(stream, file.name)
        return
    text = Text(stream, file.name, encoding)
    try:
        if file.suffix in DELIMITERS:
            yield from read_table(text, DELIMITERS[file.suffix], columns)
        elif file.suffix in JSON_SUFFIXES or (file.suffix != ".txt" and holds_json(text)):
            yield from read_json(text)
        else:
            yield from _read_text(text, columns)
    finally:
        text.release()


def _read_text(text: Text, columns: Collection[str]) -> Iterator[Row]:
    text.give_back(head := list(itertools.islice(text, _SAMPLE_LINES)))
    if header := header_of_text(head, DELIMITERS[".csv"], columns):
        if len(header.cells) == 1 and not columns:
            message = f"{text.name}: its first line, {header.cells[0]!r}, is taken as a header and not as an item"
            warnings.warn(message, DataWarning, stacklevel=1)
        yield from read_table(text, DELIMITERS[".csv"], columns)
        return
    for number, line in enumerate(text, 1):
        where = f"{text.name}, line {number}"
        yield Row(where, {}, DAMAGED) if is_damaged(line) else Row(where, {"text": line.rstrip("\r\n")})
