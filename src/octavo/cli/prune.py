from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from octavo.cli import options
from octavo.cli.long_work import checkpoint_beside, limit_torch_threads, showing_status
from octavo.cli.terminal import complain, miss_budget, print_json, print_table
from octavo.compression.pruning import open_job
from octavo.data.files import Data
from octavo.errors import BudgetError
from octavo.interop.imported import SourceOptions
from octavo.support.atomic import check_new_folder
from octavo.support.system import usable_cpus

_HELD_OUT = 0.1, 400, 10  # the share of the rows, the most, and the fewest worth having


def command(
    source: Annotated[str, typer.Argument(help="A Hugging Face name or a model folder.", show_default=False)],
    data: Annotated[str, typer.Argument(help=f"Inputs like your real ones. {options.DATA_HELP}", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The new folder to write.", show_default=False)],
    sparsity: Annotated[
        float | None, typer.Option(help="The share of weights to remove. The default is 0.8 of blocks, 0.3 of units.")
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(
            help="How long to work; 0 prunes without fine-tuning. By default 10 at most, or 30 with a budget."
        ),
    ] = None,
    eval_data: Annotated[
        str | None, typer.Option("--eval", metavar="DATA", help="Rows to measure on, in place of a part of DATA.")
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    task: options.Task = None,
    tokenizer: options.Tokenizer = None,
    image_processor: options.ImageProcessor = None,
    max_length: options.MaxLength = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. The default is a GPU if there is one.")] = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
    structure: Annotated[
        str | None,
        typer.Option(help="blocks (4x1), units (neurons, heads, channels) or 2:4. A budget mixes the first two."),
    ] = None,
    max_drop: options.MaxDrop = None,
    min_sqnr: options.MinSqnr = None,
) -> None:
    """Remove a share of a model's weights, or as many as a budget allows. Run it again to resume."""
    from octavo.cli import curve
    from octavo.compression.pruning.request import BLOCKS, UNITS, Request

    check_new_folder(output)
    if sparsity is None and max_drop is None and min_sqnr is None:
        sparsity = {BLOCKS: 0.8, UNITS: 0.3}.get(structure or BLOCKS)
    request = Request(sparsity, max_drop, min_sqnr, structure, minutes, device)
    threads = usable_cpus() if threads is None else threads
    training_data, measuring_data = (
        name and Data.find(name, column or (), encoding=encoding) for name in (data, eval_data)
    )
    described = SourceOptions(**options.for_source(locals()))
    try:
        with checkpoint_beside(output) as checkpoint, showing_status() as show:
            progress = request.progress(show)
            progress.start("Loading the model")
            limit_torch_threads(threads)
            job = open_job(source, None, training_data, described, request, threads)
            from octavo.compression.pruning.accuracy import BeforeAndAfter
            from octavo.compression.pruning.folder import write_folder

            parted = job.parted() if measuring_data else job.parted(*_HELD_OUT)
            measured = BeforeAndAfter(job.in_float(), parted, measuring_data, progress)
            pruned = job.run(parted, progress, checkpoint, measured.measure_original)
            minutes_taken = progress.seconds / 60
            result = measured.against(job.in_float(pruned.student))
            write_folder(pruned.module, job.checkpoint, output, has_given_processor=image_processor is not None)
    except BudgetError as error:
        miss_budget(f"{error}. Nothing was written.")

    layers, found = dict(pruned.removed), pruned.found
    removed = layers.pop("")
    if as_json:
        work = {"folder": str(output), "sparsity": removed, "minutes": minutes_taken, "steps": pruned.steps}
        print_json(work | asdict(result) | {"layers": layers} | (curve.as_json(found) if found else {}))
    else:
        spread = f"{min(layers.values()):.0%} to {max(layers.values()):.0%} in each of {len(layers)} layers"
        where = eval_data or ("the data, held out" if parted.is_apart else "the data, too few to hold any out")
        scores = result.before.items()
        print_table(
            [
                ("Folder", output),
                *(curve.summary(found) if found else [("Sparsity", f"{removed:.1%} of the weights: {spread}")]),
                ("Work", f"{minutes_taken:.1f} minutes, {pruned.steps:,} steps of fine-tuning"),
                ("Measured on", f"{result.rows:,} rows of {where}, in float"),
                *((name, f"{points:.2f} before, {result.after[name]:.2f} after") for name, points in scores),
                *([] if result.same_answer is None else [("Same answer", f"{result.same_answer:.1f}% of the rows")]),
                ("Signal-to-noise", f"{result.sqnr:.1f} dB against the original"),
            ]
        )
        if found:
            curve.print_curve(found, pruned.spell)
    for warning in found.warnings if found else ():
        complain("warning", warning)
