from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from octavo.cli import options
from octavo.cli.terminal import complain, miss_budget, print_json, print_table, progress_bar
from octavo.data.files import Data
from octavo.errors import BudgetError, OctavoError
from octavo.support.atomic import check_writable


def command(
    source: options.Source,
    data: Annotated[str, typer.Argument(help=options.DATA_HELP, show_default=False)],
    output: options.OutputFile,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help="The most that the task's metric may fall. It needs labels.")
    ] = None,
    min_sqnr: Annotated[float | None, typer.Option(metavar="DB", help="The least signal-to-noise to accept.")] = None,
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
) -> None:
    """Find the fastest or smallest model that meets an accuracy budget, and write it with its recipe."""
    from octavo.compression.tuning.stages import tune_source

    recipe_file = save_recipe or output.with_name(f"{output.stem}.recipe.yaml")
    if recipe_file.resolve() == output.resolve():
        raise OctavoError("the model and its recipe cannot have one name")
    check_writable(output)
    check_writable(recipe_file)
    try:
        with progress_bar() as bar:
            job = bar.add_task("Starting", total=None)
            tuned = tune_source(
                source,
                data=Data.find(data, column or (), encoding=encoding),
                max_drop=max_drop,
                min_sqnr=min_sqnr,
                prefer=prefer,
                rows=rows,
                calibration=calibration and Data.find(calibration, column or (), encoding=encoding),
                threads=threads,
                on_stage=lambda stage: bar.update(job, description=stage),
                **options.for_source(locals()),
            )
    except BudgetError as error:
        miss_budget(f"{error}. Nothing was written.")
    tuned.model.save(output)
    tuned.model.recipe.save(recipe_file)
    size = output.stat().st_size
    if as_json:
        names = ("choices", "searched", "searched_rows", "held_out", "held_out_rows", "speed_up", "warning")
        files = {"file": str(output), "recipe": str(recipe_file), "bytes": size}
        print_json(files | {name: getattr(tuned, name) for name in names})
    else:
        held_out = (
            "none left" if tuned.held_out is None else f"{tuned.spell(tuned.held_out)} on {tuned.held_out_rows} rows"
        )
        print_table(
            [
                ("File", f"{output} ({size / 1e6:.1f} MB)"),
                ("Recipe", f"{recipe_file}, which compile takes with the same options"),
                ("Layers", "; ".join(f"{count} {choice}" for choice, count in sorted(tuned.choices.items()))),
                ("Speed-up", f"{tuned.speed_up:.1f}x over Octavo in float"),
                ("In the search", f"{tuned.spell(tuned.searched)} on {tuned.searched_rows} rows"),
                ("Held out", held_out),
            ]
        )
    if tuned.warning:
        complain("warning", tuned.warning)
