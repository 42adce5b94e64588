"""Reads Parquet, a few rows at a time however large its row groups are."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO, Any

from octavo.data.files.row import Row
from octavo.errors import OctavoError, first_line, missing_extra


def import_pyarrow(purpose: str) -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra(purpose, "parquet", error) from error
    return pyarrow


def read_parquet(stream: IO[bytes], name: str) -> Iterator[Row]:
    pyarrow = import_pyarrow("reading Parquet")
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        rows = (row for batch in file.iter_batches(512, use_threads=False) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Row.of(f"{name}, row {number}", row)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise OctavoError(f"{name} is not a readable Parquet file: {first_line(error)}") from None
