"""Writes records as Parquet, with vectors as fixed-size lists of float32."""

from __future__ import annotations

import base64
import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from octavo.data.files import Row
from octavo.data.files.parquet import ExactTime, import_pyarrow
from octavo.errors import DataWarning, OctavoError, first_line
from octavo.jobs.writers import Record, Writer, as_text
from octavo.tasks.columns import ColumnType, Matrix, Numbers, Records, Vector

_GROUP_ROWS = 2048
_WIDE_GROUP_ROWS = 512  # where a row may hold a hundred vectors
_EXACT_IN_FLOAT = 2**53

pa = import_pyarrow("writing Parquet")
_MISFITS = (pa.ArrowException, OverflowError, UnicodeError, RecursionError)


def _arrow_type(kind: ColumnType) -> Any:
    if isinstance(kind, Vector):
        return pa.list_(pa.float32(), kind.width)
    if isinstance(kind, Matrix):
        return pa.list_(pa.list_(pa.float32()))
    if isinstance(kind, Numbers):
        return pa.list_(pa.float32() if kind.kind is float else pa.int32())
    if isinstance(kind, Records):
        return pa.list_(pa.struct({name: _arrow_type(field) for name, field in kind.fields.items()}))
    return {int: pa.int64(), float: pa.float64()}.get(kind, pa.string())


def _common_type(*types: Any) -> Any:
    schemas = [pa.schema({"value": kind}) for kind in types]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _for_arrow(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _for_arrow(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_for_arrow, value))
    return value.scalar if isinstance(value, ExactTime) else value


def _large_integers(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The paths in a value to integers that a float would round."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _large_integers(item, (*path, name))
    elif isinstance(value, list):
        for item in value:
            yield from _large_integers(item, path)
    elif isinstance(value, int) and abs(value) > _EXACT_IN_FLOAT:
        yield path


def _as_cell(value: Any) -> bytes | None:
    is_null = value is None or (isinstance(value, float) and math.isnan(value))
    return None if is_null else as_text(value).encode("utf-8", "backslashreplace")


def _of_any_size(field: Any) -> Any:
    return field.with_type(pa.list_(field.type.value_field)) if pa.types.is_fixed_size_list(field.type) else field


class Parquet(Writer):
    """Writes Parquet. A column of any JSON value is text, unless it is a kept one whose values all fit one type.

    pyarrow up to 25 cannot read a null in a column of fixed-size lists. Parquet stores all lists alike, and only
    Arrow's schema in the footer fixes their size, so that is left open for a column that turns out to have a null.
    """

    def __init__(self, columns: Mapping[str, ColumnType]) -> None:
        super().__init__(columns)
        self._inherited: dict[str, Any] = {}
        self._seen: dict[str, Any] = {}  # None where no type fits
        self._large: dict[str, dict[tuple[str, ...], Any]] = {}  # a value for each place that holds a large integer
        self._with_nulls: set[str] = set()
        self._waiting: list[Record] = []
        is_wide = any(isinstance(kind, Matrix | Numbers) for kind in columns.values())
        self._group_rows = _WIDE_GROUP_ROWS if is_wide else _GROUP_ROWS

    def inherit_types(self, sources: Sequence[Path], kept: Mapping[str, str]) -> None:
        schemas = [pa.parquet.read_schema(path) for path in sources]
        types = [Row.of("", dict(zip(schema.names, schema.types, strict=True))) for schema in schemas]
        for name, column in kept.items():
            if len(found := {by_column.get(column) for by_column in types} - {None}) == 1:
                self._inherited[name] = found.pop()
            elif found and all(map(pa.types.is_timestamp, found)):  # shards may differ in their unit
                with contextlib.suppress(*_MISFITS):
                    self._inherited[name] = _common_type(*found)

    def survey(self, kept: Sequence[Record]) -> None:
        for name in kept[0] if kept else ():
            if (before := self._seen.get(name, pa.null())) is not None:
                try:
                    values, large = [_for_arrow(record[name]) for record in kept], self._large.setdefault(name, {})
                    large.update((path, value) for value in values for path in _large_integers(value))
                    self._seen[name] = _common_type(before, pa.array(values).type)
                    pa.array(list(large.values()), self._seen[name])  # which fails if their place is now float
                except _MISFITS:
                    self._seen[name] = None

    def open(self, stream: IO[bytes]) -> None:
        types = self._seen | self._inherited
        for name in (name for name, kind in types.items() if kind is None):
            warnings.warn(
                f"the values of {name!r} fit no one type, so they are written as text", DataWarning, stacklevel=1
            )
        self._kept = set(types)
        self._as_text = {name for name, kind in self.columns.items() if kind in (object, str) and not types.get(name)}
        self._schema = pa.schema({name: types.get(name) or _arrow_type(kind) for name, kind in self.columns.items()})
        plain = [name for name, kind in self.columns.items() if not isinstance(kind, Vector | Matrix | Numbers)]
        written = pa.schema(map(_of_any_size, self._schema))
        try:
            self._file = pa.parquet.ParquetWriter(
                stream, written, use_dictionary=plain, write_statistics=plain, store_schema=False
            )
        except _MISFITS as error:
            raise OctavoError(f"Parquet cannot hold a kept column: {first_line(error)}") from None

    def write(self, records: Sequence[Record]) -> None:
        self._waiting += records
        while len(self._waiting) >= self._group_rows:
            self._write_group()

    def finish(self) -> None:
        if self._waiting:
            self._write_group()
        schema = pa.schema(_of_any_size(field) if field.name in self._with_nulls else field for field in self._schema)
        self._file.add_key_value_metadata({"ARROW:schema": base64.b64encode(schema.serialize())})
        self._file.close()

    def abandon(self) -> None:
        with contextlib.suppress(OSError, *_MISFITS):
            self._file.close()
        self._file.is_open = False  # or it would try again when it is collected, and print the failure

    def _write_group(self) -> None:
        records, self._waiting = self._waiting[: self._group_rows], self._waiting[self._group_rows :]
        arrays = {
            field.name: self._array(field, [record.get(field.name) for record in records])
            for field in self._file.schema
        }
        self._with_nulls.update(name for name, array in arrays.items() if array.null_count)
        self._file.write_table(pa.table(arrays, schema=self._file.schema))

    def _array(self, field: Any, values: list[Any]) -> Any:
        if field.name in self._as_text:
            values = list(map(_as_cell, values))
        elif field.name in self._kept:
            values = list(map(_for_arrow, values))
        elif isinstance(self.columns[field.name], Matrix):
            values = [None if matrix is None else list(matrix) for matrix in values]
        try:
            return pa.array(values, field.type)
        except _MISFITS as error:
            raise OctavoError(f"the column {field.name!r} does not fit {field.type}: {first_line(error)}") from None
