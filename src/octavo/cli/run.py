from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import numpy as np
import typer

from octavo.atomic import replacing
from octavo.cli import options
from octavo.cli.streaming import predict_rows
from octavo.cli.terminal import progress_bar
from octavo.datafiles import Row, count_lines, files_in, read_rows
from octavo.errors import OctavoError
from octavo.model import load

_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".npy", ".octavo")


def command(
    file: options.ModelFile,
    data: Annotated[str | None, typer.Argument(help=options.DATA_HELP, show_default=False)] = None,
    text: Annotated[list[str] | None, typer.Option(help="An item, in place of DATA. May be repeated.")] = None,
    text_pair: Annotated[str | None, typer.Option(help="The second text of each --text.")] = None,
    question: Annotated[str | None, typer.Option(help="A question, with --context.")] = None,
    context: Annotated[str | None, typer.Option(help="The text that holds the answer.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the JSON Lines here.")] = None,
    prompt: options.Prompt = None,
    prompt_name: options.PromptName = None,
    max_length: options.MaxLength = None,
    truncate: options.Truncate = True,
    top_k: Annotated[
        str | None, typer.Option(metavar="N|all", help="List this many labels or words, best first.")
    ] = None,
    activation: Annotated[str | None, typer.Option(help="softmax, sigmoid or none.")] = None,
    aggregation: Annotated[str | None, typer.Option(help="How tokens form entities: simple or first.")] = None,
    dimensions: options.Dimensions = None,
    max_answer_tokens: options.MaxAnswerTokens = None,
    threads: options.Threads = None,
) -> None:
    """Run a model over items, and write one line of JSON for each, in order."""
    typed = [Row("--text", options.given(text=one, text_pair=text_pair)) for one in text or ()]
    if question is not None or context is not None:
        typed.append(Row("--question and --context", options.given(question=question, context=context)))
    if text_pair is not None and not text:
        raise OctavoError("--text-pair goes with --text. In DATA, give each row a text_pair field.")
    if (data is not None) == bool(typed):
        raise OctavoError("give either DATA, or --text, or --question with --context")
    if output is not None and output.suffix.lower() in _OTHER_FORMATS:
        raise OctavoError(f"results are written as JSON Lines, not {output.suffix}. Name the output *.jsonl.")
    read = [file, *([] if data is None or data == "-" else files_in(data))]
    if output is not None and output.exists() and any(path.exists() and output.samefile(path) for path in read):
        raise OctavoError(f"the output {output} is also an input. Name another file.")
    chosen = options.given(
        prompt=prompt,
        prompt_name=prompt_name,
        max_length=max_length,
        activation=activation,
        aggregation=aggregation,
        dimensions=dimensions,
        max_answer_tokens=max_answer_tokens,
    ) | {"truncate": truncate}
    if top_k is not None:
        chosen["top_k"] = None if top_k.lower() in ("all", "none") else int(top_k) if top_k.isdecimal() else top_k

    model = load(file, threads)
    rows: Iterable[Row] = typed if data is None else read_rows(data)
    # A bar would be torn by results on the same terminal.
    with _destination(output) as lines, progress_bar(data is not None and not lines.isatty()) as bar:
        job = bar.add_task("Running", total=None if data is None or bar.disable else count_lines(data))
        for result in predict_rows(model, rows, chosen, lambda count: bar.advance(job, count)):
            lines.write(
                json.dumps(_as_object(result, model.task), ensure_ascii=lines.encoding.lower() != "utf-8") + "\n"
            )


@contextlib.contextmanager
def _destination(path: Path | None) -> Iterator[TextIO]:
    if path is None or str(path) == "-":
        yield sys.stdout
    else:
        with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
            yield file


def _as_object(result: Any, task: str | None) -> Any:
    if isinstance(result, np.ndarray):
        return {"embedding": result.tolist()}
    return result if isinstance(result, dict) else {"entities" if task == "token-classification" else "labels": result}
