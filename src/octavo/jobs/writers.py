"""Writes records as JSON Lines, a JSON array, CSV, TSV or .npy."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from octavo.data.files.headers import NUMBER
from octavo.errors import OctavoError
from octavo.jobs.results import ERROR_COLUMN
from octavo.support.json_text import to_json
from octavo.tasks.columns import ColumnType, Vector

Record = Mapping[str, Any]

_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


class Writer(ABC):
    """Writes records in one format. The bytes must not depend on how calls split them, since resuming changes that."""

    def __init__(self, columns: Mapping[str, ColumnType]) -> None:
        self.columns = columns

    def open(self, stream: IO[bytes]) -> None:
        self.stream = stream

    def survey(self, kept: Sequence[Record]) -> None:  # noqa: B027
        """Shows it all the kept columns' values, a part at a time, before it is opened."""

    def inherit_types(self, sources: Sequence[Path], kept: Mapping[str, str]) -> None:  # noqa: B027
        """Says that the data is these Parquet files, and which of their columns each kept one is."""

    @abstractmethod
    def write(self, records: Sequence[Record]) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Ends the file."""

    def abandon(self) -> None:  # noqa: B027
        """Lets go of a file that will not be finished."""


class JsonLines(Writer):
    def write(self, records: Sequence[Record]) -> None:
        self.stream.writelines(to_json(record) + b"\n" for record in records)
        self.stream.flush()


class JsonArray(Writer):
    _before = b"["

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            self.stream.write(self._before + b"\n" + to_json(record))
            self._before = b","

    def finish(self) -> None:
        self.stream.write(b"[]\n" if self._before == b"[" else b"\n]\n")


class Table(Writer):
    """CSV or TSV. A vector has a column for each of its values, and a list or an object is a cell of JSON."""

    def __init__(self, columns: Mapping[str, ColumnType], delimiter: str) -> None:
        super().__init__(columns)
        self._delimiter = delimiter

    def open(self, stream: IO[bytes]) -> None:
        super().open(stream)
        names = [
            [f"{name}_{index}" for index in range(kind.width)] if isinstance(kind, Vector) else [name]
            for name, kind in self.columns.items()
        ]
        self._write_line([self._cell(name) for group in names for name in group])

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            self._write_line(
                [
                    self._vector(record.get(name), kind) if isinstance(kind, Vector) else self._cell(record.get(name))
                    for name, kind in self.columns.items()
                ]
            )

    def _write_line(self, cells: Sequence[str]) -> None:
        line = self._delimiter.join(cells) or '""'  # a blank line would be no row at all
        self.stream.write(line.encode("utf-8", "backslashreplace") + b"\r\n")

    def _vector(self, vector: Any, kind: Vector) -> str:
        if vector is None:
            return self._delimiter * (kind.width - 1)
        return to_json(vector)[1:-1].decode().replace("null", "nan").replace(",", self._delimiter)

    def _cell(self, value: Any) -> str:
        if value is None or isinstance(value, int | float):
            return "" if value is None else str(value)
        text = as_text(value)
        # A spreadsheet would run this as a formula, and shows it as text after an apostrophe.
        if (text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))) and not NUMBER.fullmatch(
            text
        ):
            text = "'" + text
        # Quoting at every usual delimiter keeps a cell whole in a spreadsheet that is set to another.
        return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def as_text(value: Any) -> str:
    """Text as it is, and anything else as its JSON, without the quotes around a date or the like."""
    if isinstance(value, str):
        return value
    return to_json(value).decode().strip('"')


class Npy(Writer):
    """An embedder's vectors or a reranker's scores, in float32. A bad row is NaN."""

    def __init__(self, columns: Mapping[str, ColumnType]) -> None:
        super().__init__(columns)
        (self._name, kind), *others = columns.items()
        if not (isinstance(kind, Vector) or kind is float) or [name for name, _ in others] not in ([], [ERROR_COLUMN]):
            raise OctavoError(
                f"a .npy file holds only one vector or score for each row, and not this {', '.join(columns)}. "
                "Write .parquet, .csv or .jsonl."
            )
        self._shape = (kind.width,) if isinstance(kind, Vector) else ()
        self._rows = 0

    def open(self, stream: IO[bytes]) -> None:
        super().open(stream)
        self._write_header()

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            value = record[self._name]
            self.stream.write(np.full(self._shape, np.nan if value is None else value, "<f4").tobytes())
        self._rows += len(records)

    def finish(self) -> None:
        self.stream.seek(0)
        self._write_header()  # NumPy pads it so that the number of rows can grow in place

    def _write_header(self) -> None:
        header = {"descr": "<f4", "fortran_order": False, "shape": (self._rows, *self._shape)}
        np.lib.format.write_array_header_1_0(self.stream, header)
