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
from octavo.support.json_text import to_json

_ON_ERROR = ("stop", "null")
# What each of these flags means by itself, and what a value for it looks like.
_OPTIONAL_VALUES = {"--ray": (LOCAL, r"auto|local|ray://.+|[^/]+:\d+"), "--on-error": ("null", r"[a-z]+")}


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


def command(
    file: options.ModelFile,
    data: Annotated[str | None, typer.Argument(help=options.DATA_HELP, show_default=False)] = None,
    text: Annotated[list[str] | None, typer.Option(help="An item, in place of DATA. May be repeated.")] = None,
    text_pair: Annotated[str | None, typer.Option(help="The second text of each --text.")] = None,
    question: Annotated[str | None, typer.Option(help="A question, with --context.")] = None,
    context: Annotated[str | None, typer.Option(help="The text that holds the answer.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A .jsonl, .json, .csv, .tsv, .parquet or .npy file. The job can then resume."
        ),
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Columns to carry through. May be repeated.")
    ] = None,
    on_error: Annotated[
        str, typer.Option(metavar="[null|stop]", help="Alone, or with null: a bad row gets null and is logged.")
    ] = "stop",
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run on Ray: a new local one, or the cluster at ADDRESS.")
    ] = None,
    prompt: options.Prompt = None,
    prompt_name: options.PromptName = None,
    max_length: options.MaxLength = None,
    truncate: options.Truncate = True,
    truncation_side: Annotated[str | None, typer.Option(help="The end to cut a long text at: left or right.")] = None,
    top_k: Annotated[
        str | None, typer.Option(metavar="N|all", help="List this many labels or words, best first.")
    ] = None,
    activation: Annotated[str | None, typer.Option(help="softmax, sigmoid or none.")] = None,
    aggregation: Annotated[str | None, typer.Option(help="How tokens form entities: simple or first.")] = None,
    dimensions: options.Dimensions = None,
    normalize: Annotated[
        bool | None, typer.Option("--normalize/--no-normalize", help="Make vectors unit length. The model's files say.")
    ] = None,
    max_answer_tokens: options.MaxAnswerTokens = None,
    threads: options.Threads = None,
    task: options.Task = None,
    route: options.Route = None,
    max_active_dims: options.MaxActiveDims = None,
    per_token: Annotated[bool, typer.Option("--per-token", help="Give an embedder's vectors before pooling.")] = False,
    candidate_labels: Annotated[
        list[str] | None, typer.Option(metavar="LABEL,...", help="For zero-shot classification. May be repeated.")
    ] = None,
    hypothesis_template: options.HypothesisTemplate = None,
    multi_label: Annotated[bool, typer.Option("--multi-label", help="Score each candidate label by itself.")] = False,
) -> None:
    """Run a model over items, and write a result for each, in order."""
    typed = [Row("--text", options.given(text=one, text_pair=text_pair)) for one in text or ()]
    if question is not None or context is not None:
        typed.append(Row("--question and --context", options.given(question=question, context=context)))
    if text_pair is not None and not text:
        raise OctavoError("--text-pair goes with --text. In DATA, give each row a text_pair field.")
    if (data is not None) == bool(typed):
        raise OctavoError("give either DATA, or --text, or --question with --context")
    if typed and (column or keep or encoding):
        raise OctavoError("--column, --keep and --encoding describe DATA, and there is none")
    if on_error not in _ON_ERROR:
        raise unknown("value of --on-error", on_error, _ON_ERROR)
    kept = [name.strip() for names in keep or () for name in names.split(",")]
    found = None if data is None else Data.find(data, column or (), kept, encoding=encoding)
    to_stdout = output is None or str(output) == "-"
    _refuse_own_output([File(Path(file), file), *(found.files if found else ())], None if to_stdout else output)
    chosen = options.given(
        prompt=prompt,
        prompt_name=prompt_name,
        max_length=max_length,
        truncate=None if truncate else False,
        truncation_side=truncation_side,
        activation=activation,
        aggregation=aggregation,
        dimensions=dimensions,
        normalize=normalize,
        max_answer_tokens=max_answer_tokens,
        route=route,
        max_active_dims=max_active_dims,
        per_token=per_token or None,
        # Given once, they are parted at commas. Given several times, each may hold commas.
        candidate_labels=candidate_labels[0] if candidate_labels and len(candidate_labels) == 1 else candidate_labels,
        hypothesis_template=hypothesis_template,
        multi_label=multi_label or None,
    )
    if top_k is not None:
        chosen["top_k"] = None if top_k.lower() in ("all", "none") else int(top_k) if top_k.isdecimal() else top_k

    model = opened(file, 1 if threads is None and ray else threads, task=task)
    # A bar would be torn by results on the same terminal.
    with JobProgress(shown=not typed and not (to_stdout and sys.stdout.isatty())) as progress:
        scorer = functools.partial(score_on_ray, ray) if ray else score_here
        job = Job(model, chosen, progress, kept, on_error == "null", scorer)
        if output is not None and not to_stdout:
            _to_file(job, found, typed, output)
            return
        rows = typed if found is None else found.rows(job.wanted)
        with contextlib.suppress(BrokenPipeError):  # the reader, such as `head`, has all that it wants
            job.to_stream(rows, _count(found, job) if found and progress.has_bar else None, sys.stdout.buffer)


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
    with tempfile.NamedTemporaryFile() as lines:
        lines.writelines(to_json(row.fields) + b"\n" for row in typed)
        lines.flush()
        job.to_file(Data([File(Path(lines.name), typed[0].where)]), output)


def _count(data: Data, job: Job) -> int | None:
    if not all(file.path and file.path.is_file() for file in data.files):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # the job will give them
        return sum(1 for _ in data.rows(job.wanted))
