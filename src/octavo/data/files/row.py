"""What every format's reader gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

# The fields that some command reads.
KNOWN_FIELDS = ("text", "text_pair", "question", "context", "tokens", "image", "label", "score")


def field_name(spelling: str) -> str:
    """A column's name in a normal form, so that names match whatever their case and spacing."""
    return spelling.strip().lower().replace(" ", "_")


class Row(NamedTuple):
    """One row of a data file. `fields` has each column under its field name, and under its own spelling too.

    A row that could not be read keeps its place, and has a `fault`. Where --column has filled a field, `columns`
    has the row as the file did.
    """

    where: str
    fields: dict[str, Any]
    fault: str | None = None
    columns: dict[str, Any] | None = None

    @classmethod
    def of(cls, where: str, columns: Mapping[str, Any]) -> Row:
        return cls(where, {**{field_name(name): value for name, value in columns.items()}, **columns})

    @property
    def as_read(self) -> dict[str, Any]:
        return self.columns or self.fields

    def get(self, column: str) -> Any:
        """A column's value as the file has it."""
        columns = self.as_read
        return columns[column] if column in columns else columns.get(field_name(column))
