"""What `octavo run` and `octavo generate` share: from their flags to a job, and its results to a file or a stream."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import stat
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Annotated, Any

import typer
from typer.core import TyperCommand

from octavo.cli import options
from octavo.cli.job_progress import JobProgress
from octavo.cli.opening import opened
from octavo.data.files import Data, File, Row
from octavo.errors import DataWarning, OctavoError, unknown
from octavo.jobs.job import Job, score_here
from octavo.jobs.on_ray import LOCAL, score_on_ray
from octavo.jobs.work import Work
from octavo.support.json_text import to_json

_ON_ERROR = ("stop", "null")
# What each of these flags means by itself, and what a value for it looks like.
_OPTIONAL_VALUES = {"--ray": (LOCAL, r"auto|local|ray://.+|[^/]+:\d+"), "--on-error": ("null", r"[a-z]+")}

DataFile = Annotated[str | None, typer.Argument(help=options.DATA_HELP, show_default=False)]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="A .jsonl, .json, .csv, .tsv, .parquet or .npy file. The job can then resume."),
]
Keep = Annotated[list[str] | None, typer.Option(metavar="NAME,...", help="Columns to carry through. May be repeated.")]
OnError = Annotated[
    str, typer.Option(metavar="[null|stop]", help="Alone, or with null: a bad row gets null and is logged.")
]
Ray = Annotated[
    str | None, typer.Option(metavar="[ADDRESS]", help="Run on Ray: a new local one, or the cluster at ADDRESS.")
]


class OptionalValues(TyperCommand):
    """Typer has no flags whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        filled = list(args)
        for index, (flag, following) in enumerate(zip(args, [*args[1:], ""], strict=False)):
            if flag in _OPTIONAL_VALUES:
                alone, pattern = _OPTIONAL_VALUES[flag]
                if not re.fullmatch(pattern, following) or Path(following).exists():
                    filled[index] = f"{flag}={alone}"
        return super().parse_args(ctx, filled)


class BatchJob:
    """Its rows are those of `data`, or else the `typed` ones. The flags are checked before the model is opened."""

    def __init__(
        self,
        file: str,
        data: str | None,
        typed: list[Row],
        output: Path | None,
        column: list[str] | None,
        encoding: str | None,
        keep: list[str] | None,
        on_error: str,
        ray: str | None,
    ) -> None:
        if typed and (column or keep or encoding):
            raise OctavoError("--column, --keep and --encoding describe DATA, and there is none")
        if on_error not in _ON_ERROR:
            raise unknown("value of --on-error", on_error, _ON_ERROR)
        self._file, self._typed, self._goes_on, self._ray = file, typed, on_error == "null", ray
        self._kept = [name.strip() for names in keep or () for name in names.split(",")]
        self._data = None if data is None else Data.find(data, column or (), self._kept, encoding=encoding)
        self._output = None if str(output) == "-" else output
        _refuse_own_output([File(Path(file), file), *(self._data.files if self._data else ())], self._output)

    def run(self, work: Work, threads: int | None, task: str | None = None) -> None:
        data, ray = self._data, self._ray
        model = opened(self._file, 1 if threads is None and ray else threads, task=task)
        # A bar would be torn by results on the same terminal.
        with JobProgress(shown=not self._typed and not (self._output is None and sys.stdout.isatty())) as progress:
            scorer = functools.partial(score_on_ray, ray) if ray else score_here
            job = Job(model, work, progress, self._kept, self._goes_on, scorer)
            if self._output is not None:
                _to_file(job, data, self._typed, self._output)
                return
            rows = self._typed if data is None else data.rows(job.wanted)
            with contextlib.suppress(BrokenPipeError):  # the reader, such as `head`, has all that it wants
                job.to_stream(rows, _count(data, job) if data and progress.has_bar else None, sys.stdout.buffer)


def _refuse_own_output(inputs: Sequence[File], output: Path | None) -> None:
    """Stops a job that would overwrite an input, or read its own results or messages without end."""
    results = {f"the output {output}": output} if output else {"standard output": sys.stdout}
    targets: dict[str, Path | IO[str]] = {**results, "standard error": sys.stderr}
    written = {identity: name for name, target in targets.items() if (identity := _identity(target))}
    for file in inputs if written else ():
        if name := written.get(_identity(file.path or sys.stdin)):
            raise OctavoError(f"{name} is also an input: {file.name}. Write to a file outside the data.")


def _identity(file: Path | IO[str]) -> tuple[int, ...]:
    """A regular file's device and inode, by whatever name it is reached. Empty for anything else."""
    try:
        status = os.stat(file if isinstance(file, Path) else file.fileno())
    except (OSError, ValueError):
        return ()
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else ()


def _to_file(job: Job, data: Data | None, typed: list[Row], output: Path) -> None:
    if data is not None:
        return job.to_file(data, output)
    with tempfile.TemporaryDirectory(prefix="octavo-") as folder:
        (lines := Path(folder, "typed")).write_bytes(b"".join(to_json(row.fields) + b"\n" for row in typed))
        job.to_file(Data([File(lines, typed[0].where)]), output)


def _count(data: Data, job: Job) -> int | None:
    if not all(file.path and file.path.is_file() for file in data.files):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # the job will give them
        return sum(1 for _ in data.rows(job.wanted))
