"""The one reader of data files, for every command. It streams, and each row knows where it came from."""

from __future__ import annotations

import functools
import glob
import gzip
import os
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from octavo.datafiles.columns import Wanted, fill_fields, parse_choices
from octavo.datafiles.decoding import Text
from octavo.datafiles.json_rows import read_json, read_json_or_lines, read_lines
from octavo.datafiles.parquet import read_parquet
from octavo.datafiles.row import Row
from octavo.datafiles.tables import read_table
from octavo.errors import OctavoError

__all__ = ["Data", "File", "Row", "Wanted", "without_faults"]

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t"}
_LINE_READERS = {".jsonl": read_json, ".ndjson": read_json, ".json": read_json, ".txt": read_lines}
_SUFFIXES = (*_LINE_READERS, *_DELIMITERS, ".parquet")


class File(NamedTuple):
    """`path` is None for standard input. `name` is for messages, and its suffix gives the format."""

    path: Path | None
    name: str

    @property
    def suffix(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class Data:
    """Files, with the user's --column `choices`, and the other columns that the user has `named`."""

    files: Sequence[File]
    choices: Sequence[str] = ()
    named: Sequence[str] = ()

    @classmethod
    def find(cls, source: str | os.PathLike[str], choices: Sequence[str] = (), named: Sequence[str] = ()) -> Data:
        """A file, a folder's or a pattern's files in name order, or standard input for "-"."""
        source = os.fspath(source)
        files = [File(None, "standard input")] if source == "-" else [File(path, str(path)) for path in _paths(source)]
        return cls(files, choices, named)

    def rows(self, wanted: Wanted | None = None) -> Iterator[Row]:
        wanted = wanted or Wanted()
        chosen = parse_choices(self.choices, wanted)
        for file in self.files:
            yield from fill_fields(_read(file, [*chosen.values(), *self.named]), file.name, wanted, chosen)


def without_faults(rows: Iterator[Row]) -> Iterator[Row]:
    for row in rows:
        if row.fault:
            raise OctavoError(f"{row.where}: {row.fault}")
        yield row


def _paths(source: str) -> list[Path]:
    path = Path(source)
    try:
        if path.is_dir():
            # Names that start with a dot or an underscore are the notes that Spark and others leave beside shards.
            found = [
                file
                for file in path.rglob("*")
                if File(file, file.name).suffix in _SUFFIXES
                and not file.is_dir()
                and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
            ]
        else:
            found = [path] if path.exists() else [Path(name) for name in glob.glob(source) if Path(name).is_file()]
    except OSError as error:
        raise OctavoError(f"cannot read {source}: {error.strerror or error}") from error
    if not found:
        raise OctavoError(f"found no data in {source!r}. Give a file, a folder or a pattern of: {', '.join(_SUFFIXES)}")
    return sorted(found)


def _read(file: File, columns: Collection[str]) -> Iterator[Row]:
    try:
        if file.path is None:
            yield from _read_stream(sys.stdin.buffer, file, columns)
            return
        opener: Any = gzip.open if file.name.lower().endswith(".gz") else open
        with opener(file.path, "rb") as stream:
            yield from _read_stream(stream, file, columns)
    except (OSError, EOFError, zlib.error) as error:
        raise OctavoError(f"cannot read {file.name}: {getattr(error, 'strerror', None) or error}") from error


def _read_stream(stream: IO[bytes], file: File, columns: Collection[str]) -> Iterator[Row]:
    if file.suffix == ".parquet":
        yield from read_parquet(stream, file.name)
        return
    read: Callable[[Text], Iterator[Row]] = _LINE_READERS.get(file.suffix, read_json_or_lines)
    if file.suffix in _DELIMITERS:
        read = functools.partial(read_table, delimiters=_DELIMITERS[file.suffix], columns=columns)
    text = Text(stream, file.name)
    try:
        yield from read(text)
    finally:
        text.release()
