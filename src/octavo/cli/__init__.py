"""The `octavo` command. Results go to standard output, and everything else to standard error."""

from __future__ import annotations

import contextlib
import sys
import warnings
from typing import Annotated, Any

import typer

import octavo
from octavo.cli import (
    batch_job,
    bench,
    cache,
    chat,
    compare,
    compile,
    evaluate,
    export,
    generate,
    inspect,
    prune,
    run,
    serve,
    tune,
)
from octavo.cli.streams import guarded_streams
from octavo.cli.terminal import USER_ERROR, complain

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("compile")(compile.command)
app.command("run", cls=batch_job.OptionalValues)(run.command)
app.command("generate", cls=batch_job.OptionalValues)(generate.command)
app.command("chat")(chat.command)
app.command("eval")(evaluate.command)
app.command("bench")(bench.command)
app.command("inspect")(inspect.command)
app.command("compare")(compare.command)
app.command("tune")(tune.command)
app.command("prune")(prune.command)
app.command("export")(export.command)
app.command("serve")(serve.command)
app.command("cache")(cache.command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"octavo {octavo.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile a PyTorch model to one small file, and run it fast on a CPU."""


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    complain("warning", str(message))


def _run_command() -> None:
    try:
        app(windows_expand_args=False)  # or a text such as "*" would become the names of files
    finally:
        with contextlib.suppress(BrokenPipeError):  # which must not change the exit status
            sys.stdout.flush()


def main() -> None:
    warnings.showwarning = _show_warning
    with guarded_streams():
        try:
            _run_command()
        except (octavo.OctavoError, OSError) as error:
            complain("error", str(error))
            sys.exit(USER_ERROR)
