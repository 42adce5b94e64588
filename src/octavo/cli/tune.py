from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from octavo.cli import options
from octavo.cli.long_work import checkpoint_beside, limit_torch_threads, showing_status
from octavo.cli.terminal import complain, miss_budget, print_json, print_table
from octavo.data.files import Data
from octavo.errors import BudgetError, OctavoError
from octavo.support.atomic import check_writable

if TYPE_CHECKING:
    from octavo.compression.tuning.outcome import Training


def command(
    source: options.Source,
    data: Annotated[str, typer.Argument(help=options.DATA_HELP, show_default=False)],
    output: options.OutputFile,
    max_drop: options.MaxDrop = None,
    min_sqnr: options.MinSqnr = None,
    prefer: Annotated[str, typer.Option(help="speed or size.")] = "speed",
    save_recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where the recipe goes. The default is NAME.recipe.yaml.")
    ] = None,
    rows: Annotated[
        int | None, typer.Option(help="The most rows to draw. The default is 400, or 2,000 with labels.")
    ] = None,
    calibration: options.Calibration = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    task: options.Task = None,
    tokenizer: options.Tokenizer = None,
    image_processor: options.ImageProcessor = None,
    prompts: options.Prompts = None,
    max_length: options.MaxLength = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
    prune: Annotated[bool, typer.Option("--prune", help="Remove weights too. Run it again to resume.")] = False,
    minutes: Annotated[
        float | None, typer.Option(help="How long to train through the casts, or with --prune, to prune (30).")
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(help="The recipe to train through. With neither it nor a budget, that is int4.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where pruning's curve goes. The default is NAME.curve.svg.")
    ] = None,
) -> None:
    """Find the fastest or smallest model that meets an accuracy budget, or train one through its casts."""
    from octavo.cli import curve
    from octavo.compression.tuning.stages import tune_source

    recipe_file = save_recipe or output.with_name(f"{output.stem}.recipe.yaml")
    if recipe_file.resolve() == output.resolve():
        raise OctavoError("the model and its recipe cannot have one name")
    plot_file = plot or output.with_name(f"{output.stem}.curve.svg")
    if plot and not (
        prune and plot.suffix.lower() == ".svg" and plot.resolve() not in (output.resolve(), recipe_file.resolve())
    ):
        raise OctavoError("the plot is of pruning, so it needs --prune, and a name of its own that ends in .svg")
    check_writable(output)
    check_writable(recipe_file)
    if prune:
        check_writable(plot_file)
    is_long = prune or minutes is not None
    if is_long and threads is not None:
        limit_torch_threads(threads)
    try:
        with checkpoint_beside(output) if is_long else contextlib.nullcontext() as checkpoint, showing_status() as show:
            tuned = tune_source(
                source,
                data=Data.find(data, column or (), encoding=encoding),
                max_drop=max_drop,
                min_sqnr=min_sqnr,
                prefer=prefer,
                rows=rows,
                calibration=calibration and Data.find(calibration, column or (), encoding=encoding),
                threads=threads,
                prune=prune,
                minutes=minutes,
                recipe=recipe,
                on_status=show,
                checkpoint=checkpoint,
                **options.for_source(locals()),
            )
            tuned.model.save(output)
    except BudgetError as error:
        miss_budget(f"{error}. Nothing was written.")
    tuned.model.recipe.save(recipe_file)
    size, found, training = output.stat().st_size, tuned.pruning, tuned.training
    if found:
        curve.draw_curve(found, source, plot_file)
    if as_json:
        names = ("choices", "searched", "searched_rows", "held_out", "held_out_rows", "speed_up", "warning")
        files = {"file": str(output), "recipe": str(recipe_file), "bytes": size}
        pruning = {"plot": str(plot_file), **curve.as_json(found)} if found else {}
        trained = {"training": training._asdict()} if training else {}
        print_json(files | {name: getattr(tuned, name) for name in names} | pruning | trained)
    else:
        held_out = (
            "none left" if tuned.held_out is None else f"{tuned.spell(tuned.held_out)} on {tuned.held_out_rows} rows"
        )
        searched = f"{tuned.spell(tuned.searched)} on {tuned.searched_rows} rows"
        repeats = (
            f"which has the formats, and not the {'trained' if training else 'pruned'} weights"
            if training or (found and found.best)
            else "which compile takes with the same options"
        )
        print_table(
            [
                ("File", f"{output} ({size / 1e6:.1f} MB)"),
                ("Recipe", f"{recipe_file}, {repeats}"),
                *([*curve.summary(found), ("Plot", plot_file)] if found else []),
                ("Layers", "; ".join(f"{count} {choice}" for choice, count in sorted(tuned.choices.items()))),
                ("Speed-up", f"{tuned.speed_up:.1f}x over Octavo in float"),
                *([("In the search", searched)] if tuned.searched_rows else []),
                *([("Training", _in_words(training, tuned.spell))] if training else []),
                ("Held out", held_out),
            ]
        )
        if found:
            curve.print_curve(found, tuned.spell)
    if tuned.warning:
        complain("warning", tuned.warning)


def _in_words(training: Training, spell: Callable[[float], str]) -> str:
    result = f"from {spell(training.before)}" if training.is_kept else "which gained nothing, and were undone"
    return f"{training.steps:,} steps, {result}"
