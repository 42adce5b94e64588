"""Decides which of a file's columns fill the fields that a command needs."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from octavo.data.files.headers import NUMBER
from octavo.data.files.row import KNOWN_FIELDS, Row, field_name
from octavo.errors import DataWarning, OctavoError, did_you_mean

_SAMPLE_ROWS = 32
_OTHER_FIELDS = ("answers", "tags")
_NEVER_TEXT = re.compile(r"|(.*_)?(id|uuid|guid|key|idx|index)|label|score")


@dataclass(frozen=True)
class Wanted:
    """A task's `fields`, of which it cannot do without the first `needed`. Rows with one of `instead` need none."""

    fields: tuple[str, ...] = ()
    needed: int = 0
    instead: tuple[str, ...] = ()


def parse_choices(choices: Sequence[str], wanted: Wanted) -> dict[str, str]:
    """Reads each --column, which is FIELD=COLUMN, or a bare column for the task's next field."""
    pairs = [choice.partition("=") for choice in choices]
    chosen = {field: column for field, equals, column in pairs if equals and field in KNOWN_FIELDS + _OTHER_FIELDS}
    bare = [
        choice for choice, (field, equals, _) in zip(choices, pairs, strict=True) if not equals or field not in chosen
    ]
    free = [field for field in wanted.fields if field not in chosen]
    if len(bare) > len(free):
        raise OctavoError(
            f"--column {bare[len(free)]!r} is one too many: this model reads {' and '.join(wanted.fields) or 'no text'}"
        )
    return chosen | dict(zip(free, bare, strict=False))


def check_columns(columns: Iterable[str], found: Collection[str], source: str) -> None:
    for column in _lacking(columns, found):
        names = _listed(found)
        raise OctavoError(
            f"{source} has no column {column!r}.{did_you_mean(field_name(column), names)} It has: {', '.join(names)}."
        )


def _lacking(columns: Iterable[str], found: Collection[str]) -> list[str]:
    return [column for column in columns if column not in found and field_name(column) not in found]


def _listed(columns: Iterable[str]) -> list[str]:
    return [name for name in dict.fromkeys(map(field_name, columns)) if name]


def fill_fields(
    rows: Iterator[Row], source: str, wanted: Wanted, chosen: dict[str, str], kept: Sequence[str]
) -> Iterator[Row]:
    """Copies the chosen columns of one file's rows to their fields, or else its only column of text."""
    head = list(itertools.islice(rows, _SAMPLE_ROWS))
    readable = [row for row in head if not row.fault]
    found = dict.fromkeys(name for row in readable for name in row.fields)
    if found:
        for column in _lacking(kept, found):
            warnings.warn(f"{source} has no column {column!r}, so that is null for its rows", DataWarning, stacklevel=1)
        check_columns(chosen.values(), found, source)
        missing = [field for field in wanted.fields[: wanted.needed] if field not in found and field not in chosen]
        if missing and not found.keys() & set(wanted.instead):
            chosen = chosen | {missing[0]: _only_text_column(readable, source, missing, wanted)}
    for row in itertools.chain(head, rows):
        if not chosen or row.fault:
            yield row
        else:
            filled = {field: row.get(column) for field, column in chosen.items()}
            yield Row(row.where, row.fields | filled, columns=row.fields)


def _only_text_column(head: Sequence[Row], source: str, missing: Sequence[str], wanted: Wanted) -> str:
    names = _listed(name for row in head for name in row.fields)
    texts = [
        name
        for name in names
        if not _NEVER_TEXT.fullmatch(name)
        and any(isinstance(value := row.get(name), str) and value and not NUMBER.fullmatch(value) for row in head)
    ]
    if wanted.needed == 1 and len(texts) == 1:
        warnings.warn(f"{source} has no {missing[0]!r}, so its column {texts[0]!r} is used", DataWarning, stacklevel=1)
        return texts[0]
    flags = " ".join(f"--column {field + '=' if wanted.needed > 1 else ''}NAME" for field in missing)
    doubt = f", and which to use is ambiguous: {' or '.join(map(repr, texts))}" if len(texts) > 1 else ""
    raise OctavoError(
        f"{source} has no column {' or '.join(map(repr, missing))}{doubt}. "
        f"Choose with {flags}, from: {', '.join(names)}."
    )
