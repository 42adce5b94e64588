"""Messages, tables and progress bars."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import typer
from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

MISSED_BUDGET, USER_ERROR = 1, 2

_UNWRAPPED = 10_000  # columns, for output that a program reads
_SECONDS_BETWEEN_LINES = 30


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    return console


@functools.cache
def _errors() -> Console:
    """The one console for standard error, so that a message goes above a progress bar and not through it."""
    return _console(stderr=True)


def complain(kind: str, message: str) -> None:
    label = Text(f"{kind}: ", {"error": "bold red", "warning": "bold yellow"}.get(kind, "bold"))
    _errors().print(Text.assemble(label, message), soft_wrap=True)


def miss_budget(message: str) -> NoReturn:
    complain("error", message)
    raise typer.Exit(MISSED_BUDGET)


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def print_table(rows: Iterable[Sequence[Any]], headers: Sequence[str] = (), numbers: Sequence[str] = ()) -> None:
    """Prints aligned columns. `numbers` are the headers of those to align right."""
    table = Table(box=None, show_header=bool(headers), pad_edge=False)
    for header in headers or ("", ""):
        table.add_column(header, justify="right" if header in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = _console()
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


@contextlib.contextmanager
def repeating(status: Callable[[], str], enabled: bool) -> Iterator[None]:
    """Writes a line of progress twice a minute, also while one long call runs. It stands in for a bar in a log."""
    is_over = threading.Event()

    def write_lines() -> None:
        while not is_over.wait(_SECONDS_BETWEEN_LINES):
            complain("progress", status())

    if enabled:
        threading.Thread(target=write_lines, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text("" if task.speed is None else f"{task.speed:,.{0 if task.speed >= 10 else 1}f} rows/s")


def progress_bar(enabled: bool = True, of_rows: bool = False) -> progress.Progress:
    """A bar that shows only on a terminal, until it is done. A bar of rows has their rate and the time left."""
    pace = [_Rate(), progress.TextColumn("left:"), progress.TimeRemainingColumn()] if of_rows else []
    console = _errors()
    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        *pace,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (enabled and console.is_terminal),
    )
