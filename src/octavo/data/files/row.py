"""What every format's reader gives."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

# The fields that some command reads.
KNOWN_FIELDS = ("text", "text_pair", "question", "context", "tokens", "image", "label", "score")


def field_name(spelling: str) -> str:
    """A column's name in a normal form, so that names match whatever their case and spacing."""
    return spelling.strip().lower().replace(" ", "_")


@functools.lru_cache(maxsize=16)
def repeated_names(names: tuple[str, ...]) -> frozenset[str]:
    """The spellings that would stand for more than one of these columns."""
    exact, normal = Counter(names), Counter(map(field_name, names))
    return frozenset(name for name, count in {**normal, **exact}.items() if count > 1)


class Row(NamedTuple):
    """One row of a data file. `fields` has each column under its field name, and under its own spelling too.

    A row that could not be read keeps its place, and has a `fault`. Where --column has filled a field, `columns`
    has the row as the file did. A name in `repeated` stands for several columns, so it cannot be used.
    """

    where: str
    fields: dict[str, Any]
    fault: str | None = None
    columns: dict[str, Any] | None = None
    repeated: frozenset[str] = frozenset()

    @classmethod
    def of(cls, where: str, columns: Mapping[str, Any], repeated: frozenset[str] = frozenset()) -> Row:
        fields = {**{field_name(name): value for name, value in columns.items()}, **columns}
        return cls(where, fields, repeated=repeated)

    @property
    def as_read(self) -> dict[str, Any]:
        return self.columns or self.fields

    def repeats(self, column: str) -> bool:
        return (column if column in self.as_read else field_name(column)) in self.repeated

    def get(self, column: str) -> Any:
        """A column's value as the file has it."""
        columns = self.as_read
        return columns[column] if column in columns else columns.get(field_name(column))
