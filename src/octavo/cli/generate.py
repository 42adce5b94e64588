from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from octavo.cli import batch_job, generation_options, options
from octavo.cli.batch_job import BatchJob
from octavo.data.files import Row
from octavo.errors import OctavoError, blaming
from octavo.jobs.work import Generating


def command(
    file: options.ModelFile,
    data: batch_job.DataFile = None,
    text: Annotated[list[str] | None, typer.Option(help="A prompt, in place of DATA. May be repeated.")] = None,
    output: batch_job.Output = None,
    chat: Annotated[bool, typer.Option("--chat", help="Give each text as a user's message.")] = False,
    system: generation_options.System = None,
    max_new_tokens: generation_options.MaxNewTokens = None,
    min_new_tokens: Annotated[int | None, typer.Option(help="The fewest tokens to add.")] = None,
    do_sample: generation_options.DoSample = None,
    temperature: generation_options.Temperature = None,
    top_k: generation_options.TopK = None,
    top_p: generation_options.TopP = None,
    min_p: generation_options.MinP = None,
    seed: generation_options.Seed = None,
    repetition_penalty: generation_options.RepetitionPenalty = None,
    no_repeat_ngram_size: Annotated[int | None, typer.Option(help="Never repeat this many tokens in a row.")] = None,
    num_beams: Annotated[int | None, typer.Option(help="Search with this many beams.")] = None,
    length_penalty: Annotated[float | None, typer.Option(help="Higher favours longer beams.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the text before this. May be repeated.")] = None,
    json_schema: Annotated[
        str | None, typer.Option(metavar="FILE|JSON", help="Hold each text to this JSON schema.")
    ] = None,
    logprobs: Annotated[bool, typer.Option("--logprobs", help="Give each token's log-probability.")] = False,
    speculate: Annotated[bool, typer.Option(help="Guess tokens from the prompt. It changes only the speed.")] = True,
    column: options.Column = None,
    encoding: options.Encoding = None,
    keep: batch_job.Keep = None,
    on_error: batch_job.OnError = "stop",
    ray: batch_job.Ray = None,
    threads: options.Threads = None,
) -> None:
    """Generate text for prompts, and write a result for each, in order."""
    chosen = generation_options.among(locals()) | ({"json_schema": _read_schema(json_schema)} if json_schema else {})
    if (data is not None) == bool(text):
        raise OctavoError("give either DATA or --text")
    job = BatchJob(
        file, data, [Row("--text", {"text": one}) for one in text or ()], output, column, encoding, keep, on_error, ray
    )
    job.run(Generating(chosen, chat or system is not None, system), threads)


def _read_schema(given: str) -> Any:
    with blaming("--json-schema is not JSON", ValueError):
        return json.loads(given if given.lstrip().startswith("{") else Path(given).read_bytes())
