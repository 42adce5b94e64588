"""Reads CSV and TSV, finding the header and the delimiter. Every cell stays text, "NA" and "007" too."""

from __future__ import annotations

import csv
import itertools
import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from octavo.datafiles.decoding import DAMAGED, Text, is_damaged
from octavo.datafiles.row import KNOWN_FIELDS, Row, field_name
from octavo.errors import DataWarning, OctavoError

NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?\s*")

_TITLE_LINES = 10  # how far down the header may be
_SAMPLE_LINES = 40
_LENIENT_LINES = 1000  # how far a quote that may be only text is followed
_WHOLE_LINE = "\x1f"  # the delimiter of a table with one column, whose commas need no quotes


class _Dialect(NamedTuple):
    delimiter: str
    is_spaced: bool  # a space follows each delimiter
    is_lenient: bool  # quotes may be only text, as they often are in a .tsv file


def read_table(text: Text, delimiters: str, columns: Collection[str]) -> Iterator[Row]:
    """`columns` are those that the user named, which mark the header as the known fields do."""
    csv.field_size_limit(2**31 - 1)
    head = list(itertools.islice(text, _SAMPLE_LINES))
    if not "".join(head).strip():
        return
    wanted = {*KNOWN_FIELDS, *map(field_name, columns)}
    above, delimiter = _named_header(head, delimiters, wanted) or _likely_header(head, delimiters, text.name)
    if title := "".join(head[:above]).strip():
        warnings.warn(
            f"{text.name}: the header is on line {above + 1}, and {title[:40]!r} above it is taken as a title",
            DataWarning,
            stacklevel=1,
        )
    header = [name.strip() for name in _cells(head[above], delimiter)]
    for name, count in Counter(map(field_name, header)).items():
        if count > 1 and name in wanted:
            raise OctavoError(f"{text.name}, line {above + 1} names the column {name!r} twice")
    lines = itertools.chain(head[above + 1 :], text)
    is_spaced = head[above].count(f"{delimiter} ") == len(header) - 1 > 0
    dialect = _Dialect(delimiter if len(header) > 1 else _WHOLE_LINE, is_spaced, is_lenient=delimiters == "\t")
    yield from _rows(lines, text.name, above + 2, header, dialect)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])


def _could_be_header(cells: Sequence[str]) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()]
    return len(names) >= min(2, max(1, len(cells))) and not any(
        NUMBER.fullmatch(name) or len(name.split()) > 4 or name.endswith((".", "!")) for name in names
    )


def _named_header(head: Sequence[str], delimiters: str, wanted: set[str]) -> tuple[int, str] | None:
    """The first line that names a wanted field. If that is all it holds, it may be a title above a wider one."""
    lone = None
    for number, line in enumerate(head[:_TITLE_LINES]):
        split = {mark: _cells(line, mark) for mark in delimiters}
        named = {mark: len(wanted.intersection(map(field_name, cells))) for mark, cells in split.items()}
        mark = max(delimiters, key=lambda mark: (named[mark], len(split[mark])))
        # Further down, a row of data might hold such a word.
        if named[mark] and (number == 0 or _could_be_header([cell for cell in split[mark] if cell.strip()])):
            if len(split[mark]) > 1:
                return number, mark
            lone = lone or (number, mark)
    return lone


def _likely_header(head: Sequence[str], delimiters: str, name: str) -> tuple[int, str]:
    """The first line that is as wide as most are, by the delimiter that splits them most evenly."""

    def usual_width(mark: str) -> tuple[float, int]:
        widths = [
            len(cells) for cells in csv.reader((line.replace("\0", "") for line in head), delimiter=mark) if cells
        ]
        width = max(widths, key=lambda width: (widths.count(width), width))
        return (widths.count(width) / len(widths) if width > 1 else 0, width)

    mark = max(delimiters, key=usual_width)
    width = usual_width(mark)[1]
    for number, line in enumerate(head[:_TITLE_LINES]):
        cells = _cells(line, mark)
        is_title = sum(bool(cell.strip()) for cell in cells) < min(2, width) or len(cells) < width
        if not is_title and not (width == 1 and head[number + 1 : number + 2] in (["\n"], ["\r\n"])):
            if _could_be_header(cells):
                return number, mark
            break
    raise OctavoError(
        f"{name} needs a header row that names its columns, such as: {', '.join(KNOWN_FIELDS)}. "
        "If it has one, name its column with --column."
    )


def _rows(lines: Iterator[str], name: str, number: int, header: Sequence[str], dialect: _Dialect) -> Iterator[Row]:
    delimiter, is_spaced, is_lenient = dialect
    unread: list[str] = []  # read ahead and given back, the next one last
    width = len(header)

    def more(record: list[str], most: float) -> Iterator[str]:
        while len(record) < most and (line := unread.pop() if unread else next(lines, "")):
            record.append(line)
            yield line.replace("\0", "")

    while line := unread.pop() if unread else next(lines, ""):
        record, where, fault = [line], f"{name}, line {number}", None
        cells = [cell.lstrip(" ") if is_spaced else cell for cell in line.rstrip("\r\n").split(delimiter)]
        if '"' in line:
            may_be_plain = is_lenient and len(cells) == width
            source = itertools.chain([line], more(record, _LENIENT_LINES if may_be_plain else math.inf))
            try:
                unquoted = next(csv.reader(source, delimiter=delimiter, skipinitialspace=is_spaced, strict=True))
            except csv.Error as error:
                unquoted, fault = [], f"it has a quote that is not closed or not doubled ({error})"
            spans_rows = width > 1 and len(record) > 1 and all(own.count(delimiter) == width - 1 for own in record)
            if may_be_plain and (len(unquoted) != width or spans_rows):
                unread += reversed(record[1:])
                record, fault = record[:1], None
            elif fault and len(record) > 1:  # there is no telling where the next row starts
                raise OctavoError(f"{where}: {fault}")
            else:
                cells = unquoted
        number += len(record)
        if any(map(is_damaged, record)):
            fault = DAMAGED
        if not fault and not any(cell.strip() for cell in cells) and (width > 1 or line.isspace()):
            continue
        if not fault and (any(cells[width:]) or any(header[len(cells) :])):
            fault = f"it has {len(cells)} cells, but the header has {width}. Quote text that holds {delimiter!r}."
        yield Row(where, {}, fault) if fault else Row.of(where, dict(zip(header, cells, strict=False)))
