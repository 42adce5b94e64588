from __future__ import annotations

from typing import Annotated

import typer

from octavo.cli import batch_job, options
from octavo.data.files import Row
from octavo.errors import OctavoError
from octavo.jobs.work import Predicting


def command(
    file: options.ModelFile,
    data: batch_job.DataFile = None,
    text: Annotated[list[str] | None, typer.Option(help="An item, in place of DATA. May be repeated.")] = None,
    text_pair: Annotated[str | None, typer.Option(help="The second text of each --text.")] = None,
    question: Annotated[str | None, typer.Option(help="A question, with --context.")] = None,
    context: Annotated[str | None, typer.Option(help="The text that holds the answer.")] = None,
    output: batch_job.Output = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    keep: batch_job.Keep = None,
    on_error: batch_job.OnError = "stop",
    ray: batch_job.Ray = None,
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
    job = batch_job.BatchJob(file, data, typed, output, column, encoding, keep, on_error, ray)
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

    job.run(Predicting(chosen), threads, task)
