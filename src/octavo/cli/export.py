from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from octavo.cli import options
from octavo.cli.opening import opened
from octavo.cli.terminal import print_json, progress_bar
from octavo.data.files import Data
from octavo.model import export_model, route_of


def command(
    file: options.ModelFile,
    to: Annotated[str, typer.Option(help="onnx, executorch or neural-engine.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file or folder to write.", show_default=False)],
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Inputs to measure on. The default is built-in text.")
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    signed_weights: Annotated[
        bool | None,
        typer.Option(
            "--signed-weights/--unsigned-weights",
            help="For ONNX. Signed is faster, but wrong on x86 without VNNI. The default suits this CPU.",
        ),
    ] = None,
    max_batch: Annotated[
        int | None, typer.Option(help="For ExecuTorch: the largest batch. The default is 8, or less for long texts.")
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(help="For ExecuTorch: the longest input. The default is the model's limit.")
    ] = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
    route: options.Route = None,
    generate: Annotated[
        bool, typer.Option("--generate", help="Write a decoding step, with its KV cache as inputs and outputs.")
    ] = False,
) -> None:
    """Write a model for another runtime, and say what that changed."""
    model = route_of(opened(file, threads), route)
    chosen = options.given(signed_weights=signed_weights, max_batch=max_batch, max_length=max_length)
    with progress_bar() as bar:
        job = bar.add_task("Exporting", total=None)
        rows = data and Data.find(data, column or (), encoding=encoding)
        report = export_model(
            model,
            output,
            to,
            rows,
            chosen,
            generate,
            lambda stage: bar.update(job, description=stage),
        )
    if as_json:
        print_json(dataclasses.asdict(report) | {"changes": [change._asdict() for change in report.changes]})
    else:
        print(report)
