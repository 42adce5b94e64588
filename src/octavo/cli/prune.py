from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from octavo.cli import options
from octavo.cli.terminal import complain, print_json, print_table, progress_bar
from octavo.compression.pruning import open_job
from octavo.data.files import Data
from octavo.errors import OctavoError, positive_integer
from octavo.interop.imported import SourceOptions
from octavo.support.atomic import check_new_folder
from octavo.support.system import usable_cpus

_SECONDS_BETWEEN_LINES = 60


def command(
    source: Annotated[str, typer.Argument(help="A Hugging Face name or a model folder.", show_default=False)],
    data: Annotated[str, typer.Argument(help=f"Inputs like your real ones. {options.DATA_HELP}", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The new folder to write.", show_default=False)],
    sparsity: Annotated[float, typer.Option(help="The share of 4x1 blocks to remove.")] = 0.8,
    minutes: Annotated[
        float | None,
        typer.Option(help="How long to work; 0 prunes without fine-tuning. By default, ten passes or ten minutes."),
    ] = None,
    eval_data: Annotated[
        str | None, typer.Option("--eval", metavar="DATA", help="Rows to measure on, in place of a part of DATA.")
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    task: options.Task = None,
    tokenizer: options.Tokenizer = None,
    max_length: options.MaxLength = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. The default is a GPU if there is one.")] = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Prune a model to 4x1 blocks and fine-tune it on its own outputs. Run it again to resume."""
    check_new_folder(output)
    threads = usable_cpus() if threads is None else positive_integer("threads", threads)
    training_data, measuring_data = (
        name and Data.find(name, column or (), encoding=encoding) for name in (data, eval_data)
    )
    described = SourceOptions(**options.for_source(locals()))
    checkpoint = output.resolve().with_name(f"{output.resolve().name}.checkpoint")

    with progress_bar() as bar:
        shown = _ProgressDisplay(bar)
        job = open_job(source, None, training_data, described, sparsity=sparsity, minutes=minutes, device=device)
        import torch

        from octavo.compression.pruning import accuracy
        from octavo.compression.pruning.folder import write_folder
        from octavo.compression.pruning.layers import sparsity_of

        torch.set_num_threads(threads)
        rows = list(job.items)
        rows, held_out = (rows, list(job.reader.items(measuring_data))) if measuring_data else accuracy.hold_out(rows)
        if not rows or not held_out:
            raise OctavoError(f"{eval_data if rows else data} has no rows")

        # First, so that a fault in the labels shows before the long part.
        shown.say("Measuring the original")
        before = accuracy.measure(job.in_float(job.checkpoint.model, threads), held_out)
        try:
            pruned = job.run(rows, shown.report, checkpoint)
        except KeyboardInterrupt:
            if checkpoint.exists():
                complain("note", f"{checkpoint} holds the work so far. Run the same command to go on.")
            raise
        write_folder(pruned, job.checkpoint, output)
        checkpoint.unlink(missing_ok=True)
        shown.say("Measuring the pruned model")
        model = job.in_float(pruned, threads)
        after, sqnr = accuracy.measure(model, held_out), accuracy.signal_to_noise(model, job, held_out)

    done, same = job.training.progress, after.agreement(before)
    layers = {path: sparsity_of([layer]) for path, layer in job.training.layers.items()}
    if as_json:
        work = {"sparsity": done.sparsity, "minutes": done.seconds / 60, "steps": done.steps}
        found = {"before": before.scores, "after": after.scores, "same_answer": same, "sqnr": sqnr}
        print_json({"folder": str(output), **work, "rows": len(held_out), **found, "layers": layers})
        return
    spread = f"{min(layers.values()):.0%} to {max(layers.values()):.0%} in each of {len(layers)} layers"
    where = eval_data or ("the data, held out" if len(held_out) < len(rows) else "the data, too few to hold any out")
    print_table(
        [
            ("Folder", output),
            ("Sparsity", f"{done.sparsity:.1%} of the blocks: {spread}"),
            ("Work", f"{done.seconds / 60:.1f} minutes, {done.steps:,} steps of fine-tuning"),
            ("Measured on", f"{len(held_out):,} rows of {where}, in float"),
            *((name, f"{points:.2f} before, {after.scores[name]:.2f} after") for name, points in before.scores.items()),
            *([] if same is None else [("Same answer", f"{same:.1f}% of the rows")]),
            ("Signal-to-noise", f"{sqnr:.1f} dB against the original"),
        ]
    )


class _ProgressDisplay:
    """Shows progress: a bar on a terminal, and elsewhere a line each minute."""

    def __init__(self, bar: Any) -> None:
        self._bar, self._task, self._last_line = bar, bar.add_task("Loading the model", total=100), time.monotonic()

    def say(self, doing: str) -> None:
        self._bar.update(self._task, description=doing)

    def report(self, doing: str, share: float, progress: Any) -> None:
        state = f"{progress.sparsity:.0%} sparse" + ("" if progress.loss is None else f", loss {progress.loss:.3f}")
        self._bar.update(self._task, description=f"{doing}: {state}", completed=int(100 * share))
        if doing == "Resuming":
            complain("note", f"resuming after {progress.seconds / 60:.1f} minutes, {state}")
        elif self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            complain("progress", f"{share:.0%} done, step {progress.steps:,}, {state}")
