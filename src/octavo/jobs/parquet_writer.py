"""Writes records as Parquet, with vectors as fixed-size lists of float32."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from octavo.data.files import Row
from octavo.data.files.parquet import import_pyarrow
from octavo.errors import DataWarning, OctavoError, first_line
from octavo.jobs.writers import Record, Writer, as_text
from octavo.tasks.columns import ColumnType, Records, Vector

_GROUP_ROWS = 2048

pa = import_pyarrow("writing Parquet")
_MISFITS = (pa.ArrowException, OverflowError, UnicodeError)


def _arrow_type(kind: ColumnType) -> Any:
    if isinstance(kind, Vector):
        return pa.list_(pa.float32(), kind.width)
    if isinstance(kind, Records):
        return pa.list_(pa.struct({name: _arrow_type(field) for name, field in kind.fields.items()}))
    return {int: pa.int64(), float: pa.float64()}.get(kind, pa.string())


def _common_type(*types: Any) -> Any:
    schemas = [pa.schema({"value": kind}) for kind in types]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


class Parquet(Writer):
    """Writes Parquet. A column of any JSON value is text, unless it is a kept one whose values all fit one type."""

    def __init__(self, columns: Mapping[str, ColumnType]) -> None:
        super().__init__(columns)
        self._inherited: dict[str, Any] = {}
        self._seen: dict[str, Any] = {}  # None where no type fits
        self._waiting: list[Record] = []

    def inherit_types(self, sources: Sequence[Path], kept: Mapping[str, str]) -> None:
        schemas = [pa.parquet.read_schema(path) for path in sources]
        types = [Row.of("", dict(zip(schema.names, schema.types, strict=True))) for schema in schemas]
        for name, column in kept.items():
            if len(found := {by_column.get(column) for by_column in types} - {None}) == 1:
                self._inherited[name] = found.pop()

    def survey(self, kept: Sequence[Record]) -> None:
        for name in kept[0] if kept else ():
            if (before := self._seen.get(name, pa.null())) is not None:
                try:
                    self._seen[name] = _common_type(before, pa.array([record[name] for record in kept]).type)
                except _MISFITS:
                    self._seen[name] = None

    def open(self, stream: IO[bytes]) -> None:
        types = self._seen | self._inherited
        for name in (name for name, kind in types.items() if kind is None):
            warnings.warn(
                f"the values of {name!r} fit no one type, so they are written as text", DataWarning, stacklevel=1
            )
        self._as_text = {name for name, kind in self.columns.items() if kind in (object, str) and not types.get(name)}
        self._schema = pa.schema({name: types.get(name) or _arrow_type(kind) for name, kind in self.columns.items()})
        plain = [name for name, kind in self.columns.items() if not isinstance(kind, Vector)]
        try:
            self._file = pa.parquet.ParquetWriter(stream, self._schema, use_dictionary=plain, write_statistics=plain)
        except _MISFITS as error:
            raise OctavoError(f"Parquet cannot hold a kept column: {first_line(error)}") from None

    def write(self, records: Sequence[Record]) -> None:
        self._waiting += records
        while len(self._waiting) >= _GROUP_ROWS:
            self._write_group()

    def finish(self) -> None:
        if self._waiting:
            self._write_group()
        self._file.close()

    def _write_group(self) -> None:
        records, self._waiting = self._waiting[:_GROUP_ROWS], self._waiting[_GROUP_ROWS:]
        arrays = [self._array(field, [record.get(field.name) for record in records]) for field in self._schema]
        self._file.write_table(pa.Table.from_arrays(arrays, schema=self._schema))

    def _array(self, field: Any, values: list[Any]) -> Any:
        if isinstance(self.columns[field.name], Vector) and all(value is not None for value in values):
            return pa.FixedSizeListArray.from_arrays(np.concatenate(values), type=field.type)
        if field.name in self._as_text:
            values = [None if value is None else as_text(value).encode("utf-8", "backslashreplace") for value in values]
        try:
            return pa.array(values, field.type)
        except _MISFITS as error:
            raise OctavoError(f"the column {field.name!r} does not fit {field.type}: {first_line(error)}") from None
