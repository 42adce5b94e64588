"""Reads rows from each format. Field names are lower-cased, and a bare text becomes the field "text"."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

from octavo.errors import OctavoError, first_line, missing_extra

_KNOWN_FIELDS = {"text", "text_pair", "question", "context", "tokens", "label", "score"}
_TITLE_LINES = 10  # how far down a table's header may be


class Row(NamedTuple):
    where: str
    fields: dict[str, Any]


def _row(where: str, value: Any) -> Row:
    if isinstance(value, str):
        return Row(where, {"text": value})
    if not isinstance(value, dict):
        raise OctavoError(f"{where} is {json.dumps(value)[:40]}, but a row must be an object or a text")
    # The exact spelling is kept too, for a module whose inputs have capitals.
    return Row(where, {**{_field_name(key): item for key, item in value.items()}, **value})


def _field_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """UTF-8, or UTF-16 with its mark. Guessing any other encoding could change the text without a word."""
    buffered = io.BufferedReader(stream) if not hasattr(stream, "peek") else stream  # type: ignore[type-var]
    is_wide = buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    text = io.TextIOWrapper(buffered, "utf-16" if is_wide else "utf-8-sig", "surrogateescape", newline="")
    try:
        for number, line in enumerate(text, 1):
            if "\0" in line or (not line.isascii() and any("\udc80" <= character <= "\udcff" for character in line)):
                raise OctavoError(f"{name}, line {number} is not UTF-8 text. Save the file as UTF-8.")
            yield line
    except UnicodeError:
        raise OctavoError(f"{name} is not valid UTF-16. Save it as UTF-8.") from None
    finally:
        if not buffered.closed:
            text.detach()  # the stream is the caller's to close


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise OctavoError(f"{where} is not valid JSON: {first_line(error)}") from None


def _json(lines: Iterable[str], name: str) -> Iterator[Row]:
    """JSON Lines, one array, or one object over several lines."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, line in numbered:
        if line.lstrip().startswith("[") or line.strip() == "{":
            whole = _parse("\n" * (number - 1) + line + "".join(rest for _, rest in numbered), name)
            for index, value in enumerate(whole if isinstance(whole, list) else [whole], 1):
                yield _row(f"{name}, item {index}", value)
        else:
            yield _row(f"{name}, line {number}", _parse(line, f"{name}, line {number}"))


def _text(lines: Iterable[str], name: str) -> Iterator[Row]:
    return (_row(f"{name}, line {number}", line.rstrip("\r\n")) for number, line in enumerate(lines, 1))


def _find_header(head: list[str], delimiters: str, name: str) -> tuple[int, str]:
    """The first line that names a field we know, and the delimiter that makes it name the most."""
    for number, line in enumerate(head):
        known = {
            mark: len(_KNOWN_FIELDS.intersection(map(_field_name, next(csv.reader([line], delimiter=mark), []))))
            for mark in delimiters
        }
        if any(known.values()):
            return number, max(delimiters, key=known.__getitem__)
    raise OctavoError(f"{name} needs a header row that names its columns, such as: {', '.join(sorted(_KNOWN_FIELDS))}")


def _table(lines: Iterable[str], name: str, delimiters: str) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    lines = iter(lines)
    head = list(itertools.islice(lines, _TITLE_LINES))
    if not head:
        return
    skipped, delimiter = _find_header(head, delimiters, name)
    pending: list[str] = []  # the lines of the record that is being read

    def remembered() -> Iterator[str]:
        for line in itertools.chain(head[skipped:], lines):
            pending.append(line)
            yield line

    source, header, number = remembered(), None, skipped + 1
    for line in source:
        where = f"{name}, line {number}"
        # Tab-separated files often leave quotes unescaped, so there a record is one line unless it is well quoted.
        plain = line.rstrip("\r\n").split(delimiter)
        if delimiter == "\t" and header is not None and len(plain) == len(header) and not _is_quoted(plain):
            cells = plain
        else:
            try:
                cells = next(csv.reader(itertools.chain([line], source), delimiter=delimiter, strict=True), [])
            except csv.Error as error:
                raise OctavoError(f"{where} has a quote that is not closed or not doubled ({error})") from None
        number += len(pending)
        pending.clear()
        if header is None:
            header = list(map(_field_name, cells))
            for repeated in sorted(field for field in _KNOWN_FIELDS if header.count(field) > 1):
                raise OctavoError(f"{where} names the column {repeated!r} twice")
        elif any(cell.strip() for cell in cells) or (len(header) == 1 and cells):
            if any(cells[len(header) :]) or any(header[len(cells) :]):
                raise OctavoError(
                    f"{where} has {len(cells)} cells, but the header has {len(header)}. "
                    f"Quote text that holds {delimiter!r}."
                )
            yield Row(where, dict(zip(header, cells, strict=False)))


def _is_quoted(cells: list[str]) -> bool:
    """Whether some cell is in quotes, and every cell that opens with one is written as a spreadsheet would."""
    opened = [cell for cell in cells if cell.startswith('"')]
    return bool(opened) and all(
        len(cell) > 1 and cell.endswith('"') and '"' not in cell[1:-1].replace('""', "") for cell in opened
    )


def _parquet(stream: IO[bytes], name: str) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra("reading Parquet", "parquet", error) from error
    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(stream).iter_batches(1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield _row(f"{name}, row {number}", row)
    except pyarrow.ArrowException as error:
        raise OctavoError(f"{name} is not a readable Parquet file: {first_line(error)}") from None


def _json_or_text(lines: Iterable[str], name: str) -> Iterator[Row]:
    lines = iter(lines)
    head = list(itertools.islice(lines, 1))
    start = "".join("".join(head).split())[:2]
    is_json = start in ('{"', "{", "[", "[{", '["', "[]")
    return (_json if is_json else _text)(itertools.chain(head, lines), name)


def _of_lines(read: Callable[[Iterable[str], str], Iterator[Row]]) -> Callable[[IO[bytes], str], Iterator[Row]]:
    return lambda stream, name: read(_lines(stream, name), name)


READERS = {
    ".jsonl": _of_lines(_json),
    ".ndjson": _of_lines(_json),
    ".json": _of_lines(_json),
    ".csv": _of_lines(lambda lines, name: _table(lines, name, ",;\t|")),
    ".tsv": _of_lines(lambda lines, name: _table(lines, name, "\t")),
    ".txt": _of_lines(_text),
    ".parquet": _parquet,
}


def read_stream(stream: IO[bytes], name: str, suffix: str) -> Iterator[Row]:
    """With no suffix that we know, it is JSON if it starts like that, and else an item a line."""
    return READERS.get(suffix, _of_lines(_json_or_text))(stream, name)
