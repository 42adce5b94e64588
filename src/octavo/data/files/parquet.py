"""Reads Parquet, a few rows at a time however large its row groups are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

from octavo.data.files.row import Row, repeated_names
from octavo.errors import OctavoError, first_line, missing_extra
from octavo.support.json_text import to_json

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}


def import_pyarrow(purpose: str) -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra(purpose, "parquet", error) from error
    return pyarrow


class ExactTime:
    """A time that Python's types may not hold: one in nanoseconds, or past the year 9999. Its text is ISO 8601."""

    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar  # Arrow's

    def __str__(self) -> str:
        import pyarrow

        scalar, kind = self.scalar, self.scalar.type
        if not (pyarrow.types.is_time(kind) and scalar.value % 1000):  # where as_py would drop digits in silence
            with contextlib.suppress(ValueError, OverflowError):
                return to_json(scalar.as_py()).decode().strip('"')
        if pyarrow.types.is_duration(kind):
            return f"{'-' if scalar.value < 0 else ''}PT{Decimal(abs(scalar.value)).scaleb(-_DIGITS[kind.unit]):f}S"
        if getattr(kind, "tz", None):
            return f"{_iso_text(pyarrow.scalar(scalar.value, pyarrow.timestamp(kind.unit)))}Z"
        return _iso_text(scalar)


def _iso_text(scalar: Any) -> str:
    return scalar.cast("string").as_py().replace(" ", "T", 1)


def read_parquet(stream: IO[bytes], name: str) -> Iterator[Row]:
    pyarrow = import_pyarrow("reading Parquet")
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = tuple(file.schema_arrow.names)
        repeated, batches = repeated_names(names), file.iter_batches(512, use_threads=False)
        rows = (row for batch in batches for row in zip(*map(_values, batch.columns), strict=True))
        for number, row in enumerate(rows, 1):
            yield Row.of(f"{name}, row {number}", dict(zip(names, row, strict=True)), repeated)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise OctavoError(f"{name} is not a readable Parquet file: {first_line(error)}") from None


def _values(column: Any) -> list[Any]:
    """A column's values in Python, where a time that would not fit stays in Arrow."""
    if "[ns" not in str(column.type):
        with contextlib.suppress(ValueError, OverflowError):
            return column.to_pylist()
    return list(map(_with_exact_times, column))


def _with_exact_times(scalar: Any) -> Any:
    import pyarrow

    if not scalar.is_valid:
        return None
    if isinstance(scalar, pyarrow.MapScalar):
        return [tuple(_with_exact_times(entry).values()) for entry in scalar.values]
    if isinstance(scalar, pyarrow.ListScalar):
        return list(map(_with_exact_times, scalar.values))
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _with_exact_times(value) for name, value in scalar.items()}
    if isinstance(scalar, pyarrow.ExtensionScalar):
        return _with_exact_times(scalar.value)
    return ExactTime(scalar) if pyarrow.types.is_temporal(scalar.type) else scalar.as_py()
