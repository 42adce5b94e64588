"""The one reader of data files, for every command. It streams, and each row knows where it came from."""

from __future__ import annotations

import glob
import gzip
import os
import re
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from octavo.data.files.columns import Wanted, fill_fields, parse_choices
from octavo.data.files.decoding import DAMAGED, Text, check_encoding, is_damaged
from octavo.data.files.headers import starts_a_table
from octavo.data.files.images import IMAGE_SUFFIXES, image_row, with_image_paths
from octavo.data.files.json_rows import holds_json, read_json
from octavo.data.files.parquet import read_parquet
from octavo.data.files.row import Row
from octavo.data.files.tables import read_table
from octavo.errors import OctavoError, checked_path

__all__ = ["Data", "File", "Row", "Wanted", "data_file", "without_faults"]

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t"}
_JSON = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (*_JSON, *_DELIMITERS, ".txt", ".parquet")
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
# What Spark and others leave beside shards, and what people do.
_NOT_DATA = re.compile(r"[._].*|(readme|licen[sc]e)(\..*)?", re.IGNORECASE)


class File(NamedTuple):
    """A data file, or standard input if `path` is None. `name` is for messages, and its suffix gives the format."""

    path: Path | None
    name: str

    @property
    def suffix(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix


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
        source = checked_path(source)
        if encoding is not None:
            check_encoding(encoding)
        found = [File(None, "standard input")] if source == "-" else [File(path, str(path)) for path in _paths(source)]
        images = [file for file in found if file.suffix in IMAGE_SUFFIXES]
        files = [file for file in found if file.suffix not in IMAGE_SUFFIXES] or images
        return cls(files, choices, kept, images, encoding)

    def as_read_for(self, wanted: Wanted) -> Data:
        return replace(self, files=self.images) if self.images and "image" in wanted.fields else self

    def rows(self, wanted: Wanted | None = None) -> Iterator[Row]:
        wanted = wanted or Wanted()
        chosen, files = parse_choices(self.choices, wanted), self.as_read_for(wanted).files
        takes_images, kept = "image" in wanted.fields, self.kept if len(files) > 1 else ()
        for file in files:
            if file.suffix in IMAGE_SUFFIXES:
                yield image_row(file.name, takes_images)
                continue
            rows = fill_fields(_read(file, list(chosen.values()), self.encoding), file.name, wanted, chosen, kept)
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


def _paths(source: str) -> list[Path]:
    path = Path(source)
    try:
        if path.is_dir():
            found = [
                file
                for file in path.rglob("*")
                if File(file, file.name).suffix in _SUFFIXES + IMAGE_SUFFIXES
                and not file.is_dir()
                and not any(map(_NOT_DATA.fullmatch, file.relative_to(path).parts))
            ]
        else:
            found = [path] if path.exists() else [Path(name) for name in glob.glob(source) if Path(name).is_file()]
    except OSError as error:
        raise OctavoError(f"cannot read {source}: {error.strerror or error}") from error
    if not found:
        raise OctavoError(
            f"found no data in {source!r}. Give a file, a folder or a pattern of: {', '.join(_SUFFIXES)}, or images"
        )
    # Numbers in names count by value, so that part-2 comes before part-10.
    return sorted(found, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file))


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
        raise OctavoError(f"cannot read {file.name}. Save it as one of: {', '.join(_SUFFIXES)}")
    if file.suffix == ".parquet":
        yield from read_parquet(stream, file.name)
        return
    text = Text(stream, file.name, encoding)
    try:
        if file.suffix in _DELIMITERS:
            yield from read_table(text, _DELIMITERS[file.suffix], columns)
        elif file.suffix in _JSON or (file.suffix != ".txt" and holds_json(text)):
            yield from read_json(text)
        else:
            yield from _read_text(text, columns)
    finally:
        text.release()


def _read_text(text: Text, columns: Collection[str]) -> Iterator[Row]:
    text.give_back([first := text.line()])
    if starts_a_table(first[:10_000], _DELIMITERS[".csv"], columns):
        yield from read_table(text, _DELIMITERS[".csv"], columns)
        return
    for number, line in enumerate(text, 1):
        where = f"{text.name}, line {number}"
        yield Row(where, {}, DAMAGED) if is_damaged(line) else Row(where, {"text": line.rstrip("\r\n")})
