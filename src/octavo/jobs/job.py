"""One job, from rows to records."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Protocol

from octavo.data.files import Data, Row, Wanted
from octavo.data.files.columns import check_columns
from octavo.errors import DataWarning, OctavoError
from octavo.jobs.journal import Journal
from octavo.jobs.results import ERROR_COLUMN, as_columns, beside_results
from octavo.jobs.scoring import Chunk, Failure
from octavo.jobs.work import Work
from octavo.jobs.workspace import Workspace, digest_of, stamps_of, workspace_for
from octavo.jobs.writers import JsonArray, JsonLines, Npy, Record, Table, Writer
from octavo.model import Model, checksum_of
from octavo.support.atomic import replacing
from octavo.support.version import __version__
from octavo.tasks.columns import ColumnType

_SURVEYED_ROWS = 1024

Scored = Iterator[tuple[list[Row], list[Any]]]
Scorer = Callable[[Model, Work, Iterable[Chunk]], Scored]


class Observer(Protocol):
    def start(self, total: int | None, resumed: int) -> None: ...
    def advance(self, rows: int) -> None: ...
    def bad_row(self, where: str, reason: str) -> None: ...


def score_here(model: Model, work: Work, chunks: Iterable[Chunk]) -> Scored:
    """Scores chunks in this process. While one is scored, the one before is written and the one after is read."""
    chunks = iter(chunks)
    with ThreadPoolExecutor(1) as background:
        chunk = next(chunks, None)
        scoring = chunk and background.submit(work.score, model, chunk.items)
        while chunk and scoring:
            following = next(chunks, None)
            results = scoring.result()
            scoring = following and background.submit(work.score, model, following.items)
            yield chunk.rows, results
            chunk = following


@dataclass(frozen=True)
class Job:
    """A batch job. With `goes_on`, a bad row keeps its place with null results and does not stop it."""

    model: Model
    work: Work
    observer: Observer
    keep: Sequence[str] = ()
    goes_on: bool = False
    scorer: Scorer = score_here

    def __post_init__(self) -> None:
        self.work.check(self.model)

    def to_stream(self, rows: Iterable[Row], total: int | None, stream: IO[bytes]) -> None:
        """Writes JSON Lines as they come."""
        rows = iter(rows)
        head = list(itertools.islice(rows, _SURVEYED_ROWS if self.keep else 0))
        self._check_kept({name for row in head for name in row.as_read})
        writer = JsonLines(self._columns)
        writer.open(stream)
        self.observer.start(total, 0)
        for done, results in self._scored(itertools.chain(head, rows)):
            writer.write(self._records(done, results))
            self.observer.advance(len(done))

    def to_file(self, data: Data, output: Path) -> None:
        """Writes the output, resuming from an earlier run of the same job. The file appears only once it is whole."""
        writer = _writer_for(output, self._columns)
        with workspace_for(output) as workspace:
            data = workspace.rereadable(data.as_read_for(self.wanted))
            paths = [file.path for file in data.files if file.path]
            stamps, total = stamps_of(paths), self._survey(data, writer)
            journal_path = self._journal_path(workspace, data, paths)
            with (
                replacing(output, workspace.unfinished_output) as temporary,
                temporary.open("wb") as stream,
                journal_path.open("a+b") as journal,
                warnings.catch_warnings(),
            ):
                writer.open(stream)
                warnings.simplefilter("ignore", DataWarning)  # the survey gave them
                try:
                    self._write(data.rows(self.wanted), total, Journal(journal), writer)
                    writer.finish()
                except BaseException:
                    writer.abandon()
                    raise
                finally:
                    if stamps_of(paths) != stamps:
                        journal.truncate(0)  # so the workspace does not keep it
                        raise OctavoError("the data changed while the job ran. Run it again.")

    @cached_property
    def wanted(self) -> Wanted:
        return self.work.wanted(self.model)

    def _scored(self, rows: Iterable[Row]) -> Scored:
        return self.scorer(self.model, self.work, self.work.chunks(self.model, rows))

    def _write(self, rows: Iterator[Row], total: int, journal: Journal, writer: Writer) -> None:
        resumed = 0
        for results in journal.replay():
            writer.write(self._records(list(itertools.islice(rows, len(results))), results))
            resumed += len(results)
        self.observer.start(total, resumed)
        for done, results in self._scored(rows):
            journal.append(results)
            writer.write(self._records(done, results))
            self.observer.advance(len(done))

    def _survey(self, data: Data, writer: Writer) -> int:
        """Reads all the data once, so that what would stop the job does so before the long work. Returns its rows."""
        rows, total, names = data.rows(self.wanted), 0, set[str]()
        while part := list(itertools.islice(rows, _SURVEYED_ROWS)):
            total += len(part)
            for row in part:
                if row.fault and not self.goes_on:
                    raise _stopped(row, row.fault)
            if self.keep:
                names.update(name for row in part for name in row.as_read)
                writer.survey(list(map(self._kept_values, part)))
        self._check_kept(names)
        if all(file.name.lower().endswith(".parquet") for file in data.files):
            writer.inherit_types([file.path for file in data.files if file.path], self._kept)
        return total

    def _journal_path(self, workspace: Workspace, data: Data, paths: Sequence[Path]) -> Path:
        model = checksum_of(self.model)
        reading = [file.suffix for file in data.files], data.choices, data.encoding
        path = workspace.journal_path(digest_of(paths, (__version__, model, self.work, reading)))
        if (journals := workspace.journals()) and path not in journals:
            warnings.warn(
                "the unfinished work on this output had a different model, data or options, so the job starts afresh",
                DataWarning,
                stacklevel=1,
            )
        return path

    @cached_property
    def _results(self) -> dict[str, ColumnType]:
        return self.work.columns(self.model)

    @cached_property
    def _kept(self) -> dict[str, str]:
        return beside_results(self.keep, [*self._results, ERROR_COLUMN] if self.goes_on else list(self._results))

    @cached_property
    def _columns(self) -> dict[str, ColumnType]:
        return {**dict.fromkeys(self._kept, object), **self._results, **({ERROR_COLUMN: str} if self.goes_on else {})}

    def _check_kept(self, found: set[str]) -> None:
        if found:
            check_columns(self.keep, sorted(found), "the data")

    def _kept_values(self, row: Row) -> dict[str, Any]:
        return {name: row.get(column) for name, column in self._kept.items()}

    def _records(self, rows: Sequence[Row], results: Sequence[Any]) -> list[Record]:
        records: list[Record] = []
        for row, result in zip(rows, results, strict=True):
            if not isinstance(result, Failure):
                records.append(self._kept_values(row) | as_columns(result, self._results))
                continue
            if not self.goes_on:
                raise _stopped(row, result.reason)
            self.observer.bad_row(row.where, result.reason)
            error = f"{os.path.basename(row.where)}: {result.reason}"
            records.append(self._kept_values(row) | dict.fromkeys(self._results) | {ERROR_COLUMN: error})
        return records


def _stopped(row: Row, reason: str) -> OctavoError:
    return OctavoError(f"{row.where}: {reason.rstrip('.')}. To give such rows null and go on, add --on-error.")


def _writer_for(path: Path, columns: Mapping[str, ColumnType]) -> Writer:
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".txt" | "":
            return JsonLines(columns)
        case ".json":
            return JsonArray(columns)
        case ".csv":
            return Table(columns, ",")
        case ".tsv":
            return Table(columns, "\t")
        case ".npy":
            return Npy(columns)
        case ".parquet":
            from octavo.jobs.parquet_writer import Parquet

            return Parquet(columns)
    raise OctavoError(f"cannot write {path.suffix} files. Name the output .jsonl, .json, .csv, .tsv, .parquet or .npy.")
