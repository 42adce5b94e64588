"""Finds a table's header and delimiter among its first lines."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from octavo.data.files.row import KNOWN_FIELDS, field_name

NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?\s*")

_WORD = re.compile(r"[^\W\d][\w.-]*|")
# Names that mark a first line of plain text as a header: among other cells, and by themselves.
_TELLING_NAMES, _LONE_NAMES = (*KNOWN_FIELDS, "id"), ("text", "question", "context", "image")
_TITLE_LINES = 10  # how far down the header may be


class Record(NamedTuple):
    """The cells on lines `start` to `end`, counted from 0."""

    start: int
    end: int
    delimiter: str
    cells: list[str]
    is_spaced: bool  # a space follows each delimiter

    @property
    def is_solid(self) -> bool:
        """Whether the record fills several cells, unlike a title, which has only its first."""
        return any(cell.strip() for cell in self.cells[1:])

    @property
    def is_prose(self) -> bool:
        """Whether its delimiters are a sentence's commas, with spaces after them and no quotes around them."""
        return self.is_spaced and not any(self.delimiter in cell for cell in self.cells)

    @property
    def has_only_names(self) -> bool:
        names = [cell.strip() for cell in self.cells]
        return not any(name[:1].isdigit() or NUMBER.fullmatch(name) or len(name.split()) > 6 for name in names)

    @property
    def has_only_words(self) -> bool:
        return all(_WORD.fullmatch(cell.strip()) for cell in self.cells)

    def names(self, fields: Collection[str]) -> bool:
        return any(field_name(cell) in fields for cell in self.cells)


def _records(lines: Sequence[str], delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader((line.replace("\0", "") for line in lines), delimiter=delimiter, skipinitialspace=True)
    start = 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            is_spaced = lines[start].count(f"{delimiter} ") >= len(cells) - 1 > 0
            yield Record(start, reader.line_num, delimiter, cells, is_spaced)
        start = reader.line_num


def find_header(lines: Sequence[str], delimiters: str, columns: Collection[str]) -> Record | None:
    """Finds a table's header among its first records. `columns` are those that the user named."""
    tables = [records for delimiter in delimiters if (records := list(_records(lines, delimiter)))]
    chosen = set(map(field_name, columns))
    named = [header for records in tables if (header := _named_header(records, chosen))]
    if named:
        return max(named, key=lambda header: (header.is_solid, -header.start, len(header.cells)))
    return _likely_header(max(tables, key=_evenness)) if tables else None


def header_of_text(lines: Sequence[str], delimiters: str, columns: Collection[str]) -> Record | None:
    """The header of what might be plain text, if it is clearly a table."""
    chosen = set(map(field_name, columns))
    for delimiter in delimiters:
        records = list(_records(lines, delimiter))
        for index, record in enumerate(records[:_TITLE_LINES]):
            below = records[index + 1 :]
            is_header = _is_header_under_title(record, below) if index else _is_first_header(record, below, chosen)
            if is_header and record.end == record.start + 1:
                return record
    return None


def _is_first_header(record: Record, below: Sequence[Record], chosen: Collection[str]) -> bool:
    """Whether a first record has a telling name, or is more like a row of names than the rows of its shape below."""
    is_tight = record.is_solid and not record.is_spaced
    telling = _LONE_NAMES if len(record.cells) == 1 else _TELLING_NAMES if is_tight else ()
    if record.names({*chosen, *telling}):
        return True
    rows = _rows_under(record, below)
    if not is_tight:
        return bool(rows) and record.has_only_words and record.names(_TELLING_NAMES)
    return not all(row.has_only_words if record.has_only_words else row.has_only_names for row in rows)


def _is_header_under_title(record: Record, below: Sequence[Record]) -> bool:
    return not record.is_spaced and record.names(_TELLING_NAMES) and bool(_rows_under(record, below))


def _rows_under(header: Record, below: Sequence[Record]) -> list[Record]:
    """The records that have a header's shape, or none unless it is a row of several names and most of them do."""
    alike = [row for row in below if len(row.cells) == len(header.cells) and (header.is_spaced or not row.is_prose)]
    return alike if header.is_solid and header.has_only_names and 2 * len(alike) > len(below) else []


def _named_header(records: Sequence[Record], chosen: Collection[str]) -> Record | None:
    """The first record that names a field, unless it may be a row of data under a header that names none."""
    lone = None
    for index, record in enumerate(records):
        if record.start >= _TITLE_LINES or not record.names({*KNOWN_FIELDS, *chosen}):
            continue
        above, below = records[:index], records[index + 1 : index + 2]
        if record.is_solid:
            rivals = [
                other
                for other in above
                if len(other.cells) == len(record.cells) and other.is_solid and other.has_only_names
            ]
            has_rival = any(record.is_spaced or not other.is_spaced for other in rivals)  # a comma in prose has a space
            is_data = has_rival or (lone is not None and not record.has_only_names)
            if record.names(chosen) or not is_data:
                return record
        elif len(record.cells) == 1 or not any(other.is_solid for other in below):
            is_data = index > 1 and above[-1].end == record.start and not record.names(chosen)
            lone = lone or (None if is_data else record)
    return lone


def _evenness(records: Sequence[Record]) -> tuple[float, int]:
    """The share of records that have the usual number of cells, and that number."""
    widths = [len(record.cells) for record in records]
    width = max(widths, key=lambda width: (widths.count(width), width))
    return (widths.count(width) / len(widths) if width > 1 else 0, width)


def _likely_header(records: Sequence[Record]) -> Record | None:
    """The first record that is as wide as most are, if it holds names and not data."""
    width = _evenness(records)[1]
    for record, below in zip(records[:_TITLE_LINES], [*records[1:], records[-1]], strict=False):
        if width == 1:
            is_title = record is records[0] and below.start > record.end
        else:
            is_title = len(record.cells) < width or not record.is_solid or (record.is_spaced and not below.is_spaced)
        if not is_title:
            return record if record.has_only_names and not record.cells[-1].endswith((".", "!")) else None
    return None
