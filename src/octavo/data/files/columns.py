"""Decides which of a file's columns fill the fields that a command needs."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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

    @property
    def takes_images(self) -> bool:
        return "image" in (*self.fields, *self.instead)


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
    rows: Iterator[Row], source: str, wanted: Wanted, chosen: dict[str, str], kept: Sequence[str], is_shard: bool
) -> Iterator[Row]:
    """Copies the chosen columns of one file's rows to their fields, or else its only column of text."""
    head = list(itertools.islice(rows, _SAMPLE_ROWS))
    readable = [row for row in head if not row.fault]
    found = dict.fromkeys(name for row in readable for name in row.fields)
    # A column that is chosen for one text does not also fill the one of its own name, which would pair it with itself.
    inputs = {*wanted.fields, "text_pair"}
    moved = {field_name(column) for field, column in chosen.items() if field in inputs} & (inputs - chosen.keys())
    if found:
        for column in _lacking(kept, found) if is_shard else ():
            warnings.warn(f"{source} has no column {column!r}, so that is null for its rows", DataWarning, stacklevel=1)
        check_columns(chosen.values(), found, source)
        filled_fields = (found.keys() - moved) | chosen.keys()
        missing = [field for field in wanted.fields[: wanted.needed] if field not in filled_fields]
        if missing and not found.keys() & set(wanted.instead):
            taken = inputs | set(map(field_name, chosen.values()))
            chosen = chosen | {missing[0]: _only_text_column(readable, source, missing, wanted, taken)}
    used = [*chosen.values(), *kept, *(field for field in wanted.fields if field not in chosen)]
    if readable and (twice := [column for column in used if all(row.repeats(column) for row in readable)]):
        raise OctavoError(f"{source} names the column {twice[0]!r} twice. Rename one.")
    for row in itertools.chain(head, rows):
        if row.repeated and not row.fault and (twice := list(filter(row.repeats, used))):
            row = row._replace(fault=f"it names the column {twice[0]!r} twice")
        if not chosen or row.fault:
            yield row
        else:
            fields = {name: value for name, value in row.fields.items() if name not in moved}
            filled = {field: row.get(column) for field, column in chosen.items()}
            yield Row(row.where, fields | filled, columns=row.fields, repeated=row.repeated.difference(chosen))


def _only_text_column(head: Sequence[Row], source: str, missing: Sequence[str], wanted: Wanted, taken: set[str]) -> str:
    """The one column of text that is not `taken` for another field."""
    names = _listed(name for row in head for name in row.fields)
    texts = [
        name
        for name in names
        if name not in taken and not _NEVER_TEXT.fullmatch(name) and any(_is_text(row.get(name)) for row in head)
    ]
    flags = " ".join(f"--column {field + '=' if wanted.needed > 1 else ''}NAME" for field in missing)
    lack = f"{source} has no column {' or '.join(map(repr, missing))}"
    if holder := _holder_of_rows(head, missing):
        raise OctavoError(
            f"{lack}, and its rows may be those nested in {holder!r}. Save them as JSON Lines or as one array, "
            f"or choose with {flags}, from: {', '.join(names)}."
        )
    if wanted.needed == 1 and len(texts) == 1:
        warnings.warn(f"{source} has no {missing[0]!r}, so its column {texts[0]!r} is used", DataWarning, stacklevel=1)
        return texts[0]
    doubt = f", and which to use is ambiguous: {' or '.join(map(repr, texts))}" if len(texts) > 1 else ""
    raise OctavoError(f"{lack}{doubt}. Choose with {flags}, from: {', '.join(names)}.")


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and not NUMBER.fullmatch(value)


def _holder_of_rows(head: Sequence[Row], missing: Collection[str]) -> str | None:
    """A column with a missing field nested in it, or with any text nested in it if the file is only one object."""
    for row in head:
        for column, value in row.fields.items():
            nested = _leaves(value) if isinstance(value, dict | list) else ()
            if any(_is_text(leaf) and (len(head) == 1 or field_name(key) in missing) for key, leaf in nested):
                return column
    return None


def _leaves(container: Any) -> Iterator[tuple[str, Any]]:
    """The plain values at any depth, each with the nearest key above it."""
    waiting = [("", container)]
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += [(key, item) for item in value]
        else:
            yield key, value
