"""Reads CSV and TSV, finding the header and the delimiter. Every cell stays text, "NA" and "007" too."""

from __future__ import annotations

import csv
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from octavo.data.files.decoding import DAMAGED, Text, is_damaged
from octavo.data.files.headers import Record, find_header, header_of_text
from octavo.data.files.row import KNOWN_FIELDS, Row, field_name, repeated_names
from octavo.errors import DataWarning, OctavoError

_SAMPLE_LINES = 40
_LENIENT_LINES = 1000  # how far a quote that may be only text is followed
_WARNED_JOINS = 5
_WHOLE_LINE = "\x1f"  # the delimiter of a table with one column, whose commas need no quotes


def read_table(text: Text, delimiters: str, columns: Collection[str]) -> Iterator[Row]:
    """The rows of a CSV or TSV file. `columns`, which the user named, mark the header as known fields do."""
    head = list(itertools.islice(text, _SAMPLE_LINES))
    if not "".join(head).strip():
        return
    header = find_header(head, delimiters, columns)
    if header is None:
        raise OctavoError(
            f"{text.name} needs a header row that names its columns, such as: {', '.join(columns or KNOWN_FIELDS)}."
            + ("" if columns else " If it has one, name its column with --column.")
        )
    if delimiters == "\t" and len(header.cells) == 1 and not header.names(set(map(field_name, columns))):
        other = header_of_text(head, ",;", ())
        if other and other.is_solid and other.start == header.start:
            raise OctavoError(f"{text.name} is separated by {other.delimiter!r} and not by tabs. Name it .csv.")
    if title := "".join(head[: header.start]).strip():
        message = (
            f"{text.name}: the header is on line {header.start + 1}, and {title[:40]!r} above it is taken as a title"
        )
        warnings.warn(message, DataWarning, stacklevel=1)
    for name, count in Counter(map(field_name, header.cells)).items():
        if count > 1 and name in (*KNOWN_FIELDS, *map(field_name, columns)):
            raise OctavoError(f"{text.name}, line {header.start + 1} names the column {name!r} twice")
    text.give_back(head[header.end :])
    yield from _rows(text, header, is_lenient=delimiters == "\t")


def _rows(text: Text, header: Record, is_lenient: bool) -> Iterator[Row]:
    """Parses records. If `is_lenient`, quotes that make no sense as quoting are text, as they often are in TSV."""
    names, width, number = [name.strip() for name in header.cells], len(header.cells), header.end + 1
    delimiter = header.delimiter if width > 1 else _WHOLE_LINE
    repeated, joins = repeated_names(tuple(names)), 0

    def more(record: list[str], most: float) -> Iterator[str]:
        while len(record) < most and (line := text.line()):
            record.append(line)
            yield line

    for line in text:
        record, where, fault = [line], f"{text.name}, line {number}", None
        cells = [cell.lstrip(" ") if header.is_spaced else cell for cell in line.rstrip("\r\n").split(delimiter)]
        if '"' in line:
            may_be_plain = is_lenient and len(cells) == width
            lines = itertools.chain([line], more(record, _LENIENT_LINES if may_be_plain else math.inf))
            try:
                unquoted = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=header.is_spaced, strict=True))
            except csv.Error as error:
                unquoted, fault = [], f"it has a quote that is not closed or not doubled ({error})"
            if may_be_plain and len(unquoted) != width:
                text.give_back(record[1:])
                record, fault = record[:1], None
            elif fault and len(record) > 1:  # there is no telling where the next row starts
                raise OctavoError(f"{where}: {fault}")
            elif not fault:
                cells = unquoted
                if len(record) > 1 and joins < _WARNED_JOINS and _could_be_rows(record, header):
                    joins += 1
                    message = f"{where}: quotes join {len(record)} lines into one row, though each could be a row"
                    ending = ". Later rows like it are not listed" if joins == _WARNED_JOINS else ""
                    warnings.warn(message + ending, DataWarning, stacklevel=1)
        number += len(record)
        if any(map(is_damaged, record)):
            fault = DAMAGED
        if not fault and not any(cell.strip() for cell in cells) and (width > 1 or line.isspace()):
            continue
        if not fault and (any(cells[width:]) or any(names[len(cells) :])):
            fault = f"it has {len(cells)} cells, but the header has {width}. Quote text that holds {delimiter!r}."
        # In a bad row, only the first cell, which is often the id, is sure to be in its column.
        columns = dict(zip(names, cells[:1] if fault else cells, strict=False))
        yield Row.of(where, columns, repeated)._replace(fault=fault)


def _could_be_rows(lines: Sequence[str], header: Record) -> bool:
    """Whether each of a record's lines has a row's delimiters, as when two stray quotes have paired up."""
    delimiter = header.delimiter
    is_prose_spaced = delimiter != "\t" and not header.is_spaced  # so a space after one marks it as text
    filled = [line for line in lines if not line.isspace()]
    counts = [line.count(delimiter) - (line.count(f"{delimiter} ") if is_prose_spaced else 0) for line in filled]
    return min(counts) >= len(header.cells) - 1
