"""Lists the data files that a path, a folder or a pattern stands for."""

from __future__ import annotations

import glob
import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

from octavo.data.files.images import IMAGE_SUFFIXES
from octavo.errors import DataWarning, OctavoError

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t"}
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, *DELIMITERS, ".txt", ".parquet")

# What Spark and others leave beside shards, and what people do.
_NOT_DATA = re.compile(r"[._].*|(readme|licen[sc]e)(\..*)?", re.IGNORECASE)
_LISTED_NAMES = 10


class File(NamedTuple):
    """A data file, or standard input if `path` is None. `name` is for messages, and its suffix gives the format."""

    path: Path | None
    name: str

    @property
    def suffix(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix


def list_files(source: str) -> list[File]:
    """The files in name order, or standard input for "-". Warns of what is there and will not be read."""
    if source == "-":
        return [File(None, "standard input")]
    path = Path(source)
    try:
        found, unread = _in_folder(path) if path.is_dir() else ([path], []) if path.exists() else _matching(source)
    except OSError as error:
        raise OctavoError(f"cannot read {source}: {error.strerror or error}") from error
    more = f" and {len(unread) - _LISTED_NAMES:,} more" if len(unread) > _LISTED_NAMES else ""
    listed = ", ".join(sorted(unread)[:_LISTED_NAMES]) + more
    formats = f"{', '.join(SUFFIXES)}, or images"
    if not found:
        instead = f", only {listed}" if unread else ""
        raise OctavoError(f"found no data in {source!r}{instead}. Give a file, a folder or a pattern of: {formats}")
    if unread:
        warnings.warn(f"not read from {source}: {listed}. Data files are {formats}", DataWarning, stacklevel=1)
    # Numbers in names count by value, so that part-2 comes before part-10.
    found.sort(key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file))
    return [File(file, str(file)) for file in found]


def _in_folder(folder: Path) -> tuple[list[Path], list[str]]:
    """The data files under a folder, and the names of the rest. A linked folder could repeat rows, or loop."""
    found, unread = [], []

    def note_closed(error: OSError) -> None:
        unread.append(f"{os.path.relpath(error.filename, folder)} ({error.strerror})")

    for parent, folders, names in os.walk(folder, onerror=note_closed):
        folders[:] = [name for name in folders if not _NOT_DATA.fullmatch(name)]
        links = [path for name in folders if (path := Path(parent, name)).is_symlink()]
        unread += [f"{link.relative_to(folder)} (a link to a folder)" for link in links]
        for path in (Path(parent, name) for name in names if not _NOT_DATA.fullmatch(name)):
            if File(path, path.name).suffix in SUFFIXES + IMAGE_SUFFIXES:
                found.append(path)
            else:
                unread.append(str(path.relative_to(folder)))
    return found, unread


def _matching(pattern: str) -> tuple[list[Path], list[str]]:
    """The files that match a pattern, and the names of its other matches that hold none of those."""
    matches = set(map(Path, glob.glob(pattern, recursive=True)))
    found = [path for path in matches if path.is_file()]
    others = matches.difference(found, *(path.parents for path in found))
    return found, [f"{path} ({'a folder' if path.is_dir() else 'not a file'})" for path in others]
