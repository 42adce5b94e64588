"""What `prune` and `tune` share as commands that run for minutes: their progress, checkpoint and threads."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from octavo.cli.terminal import clock, complain, progress_bar, repeating
from octavo.compression.training.progress import RESUMING, OnStatus, Status
from octavo.errors import BudgetError, positive_integer
from octavo.support.extras import importing_extra


@contextlib.contextmanager
def showing_status() -> Iterator[OnStatus]:
    """A bar on a terminal, and elsewhere a line twice a minute, also while one long call runs."""
    latest = Status("Starting", 0.0, None, 0.0), time.monotonic()

    def in_words() -> str:
        status, since = latest[0], time.monotonic() - latest[1]
        left = (status.seconds_left or 0) - since
        return status.doing + (f" ({status.share:.0%} done, about {clock(left)} left)" if left > 0 else "")

    with progress_bar() as bar, repeating(in_words, bar.disable):
        task = bar.add_task("Starting", total=None)

        def show(status: Status) -> None:
            nonlocal latest
            latest = status, time.monotonic()
            if status.doing == RESUMING:
                complain("note", "resuming from the checkpoint")
            bar.update(
                task, description=in_words(), completed=int(100 * status.share), total=100 if status.share else None
            )

        yield show


@contextlib.contextmanager
def checkpoint_beside(output: Path) -> Iterator[Path]:
    """Where the work so far is kept. It goes once the job has ended, with a result or with a missed budget."""
    folder = output.resolve().with_name(f"{output.resolve().name}.checkpoint")
    try:
        yield folder
    except KeyboardInterrupt:
        if folder.exists():
            complain("note", f"{folder} holds the work so far. Run the same command to go on.")
        raise
    except BudgetError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)


def limit_torch_threads(threads: int) -> None:
    with importing_extra("training", "torch"):
        import torch
    torch.set_num_threads(positive_integer("threads", threads))
