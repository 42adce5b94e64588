from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from octavo.cli import options
from octavo.cli.opening import opened
from octavo.cli.terminal import print_json, print_table, progress_bar
from octavo.data.files import Data, Row, without_faults
from octavo.inspection.evaluate import evaluate
from octavo.jobs.scoring import predict_rows, wanted_by


def command(
    file: options.ModelFile,
    data: Annotated[str, typer.Argument(help=f"Labelled rows. {options.DATA_HELP}", show_default=False)],
    column: options.Column = None,
    encoding: options.Encoding = None,
    prompt: options.Prompt = None,
    prompt_name: options.PromptName = None,
    max_length: options.MaxLength = None,
    truncate: options.Truncate = True,
    dimensions: options.Dimensions = None,
    max_answer_tokens: options.MaxAnswerTokens = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
    task: options.Task = None,
    hypothesis_template: options.HypothesisTemplate = None,
    max_active_dims: options.MaxActiveDims = None,
) -> None:
    """Score a model on labelled data, with its task's usual metric."""
    model = opened(file, threads, task=task)
    rows = list(
        without_faults(
            Data.find(data, column or (), encoding=encoding).rows(wanted_by(model, {}, instead=("question", "tokens")))
        )
    )
    chosen = options.given(
        prompt=prompt,
        prompt_name=prompt_name,
        max_length=max_length,
        truncate=None if truncate else False,
        dimensions=dimensions,
        max_answer_tokens=max_answer_tokens,
        hypothesis_template=hypothesis_template,
        max_active_dims=max_active_dims,
    )
    with progress_bar() as bar:

        def predict(items: Sequence[Row], **of_metric: Any) -> list[Any]:
            return list(bar.track(predict_rows(model, items, chosen | of_metric), len(items), description="Evaluating"))

        found = evaluate(model, rows, predict)
    if as_json:
        print_json(
            {
                "task": model.task,
                "rows": len(rows),
                "metric": next(iter(found.scores)),
                **found.scores,
                "notes": found.notes,
            }
        )
    else:
        print_table([*((name, f"{points:.2f}") for name, points in found.scores.items()), ("rows", len(rows))])
        for note in found.notes:
            print(note)
