"""The one reader of data files, for every command. It streams, and each row knows where it came from."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from octavo.datafiles.formats import READERS, Row, read_stream
from octavo.errors import OctavoError

__all__ = ["Row", "count_lines", "files_in", "read_rows"]


def files_in(source: str) -> list[Path]:
    path = Path(source)
    if path.is_dir():
        found = [file for file in path.iterdir() if file.suffix.lower() in READERS and not file.name.startswith(".")]
    else:
        found = [path] if path.exists() else [Path(name) for name in glob.glob(source) if Path(name).is_file()]
    if not found:
        raise OctavoError(f"found no data in {source!r}. Give a file, a folder or a pattern of: {', '.join(READERS)}.")
    return sorted(found)


def read_rows(source: str | os.PathLike[str]) -> Iterator[Row]:
    """The rows of a file, of a folder's or a pattern's files in name order, or of standard input for "-"."""
    if os.fspath(source) == "-":
        yield from read_stream(sys.stdin.buffer, "standard input", "")
        return
    for file in files_in(os.fspath(source)):
        try:
            with file.open("rb") as stream:
                yield from read_stream(stream, str(file), file.suffix.lower())
        except OSError as error:
            raise OctavoError(f"cannot read {file}: {error.strerror or error}") from error


def count_lines(source: str) -> int | None:
    """About how many rows there are, for a progress bar. None if that is not cheap to tell."""
    files = [] if source == "-" else files_in(source)
    if not files or not all(file.is_file() and file.suffix.lower() not in (".json", ".parquet") for file in files):
        return None
    lines = 0
    for file in files:
        with file.open("rb") as stream:
            lines += sum(1 for _ in stream)
    return lines
