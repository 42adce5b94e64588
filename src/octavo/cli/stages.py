"""The progress of a command that goes through fixed stages."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from octavo.cli.terminal import clock, complain, progress_bar, repeating


@contextlib.contextmanager
def showing_stages(stages: Sequence[str]) -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal. Elsewhere, a line as each stage starts, and twice a minute while it lasts."""
    began, latest = time.monotonic(), ("", 0.0)

    def in_words() -> str:
        stage, share = latest
        done = f", {share:.0%} of it done" if share else ""
        return f"{stage} (step {stages.index(stage) + 1} of {len(stages)}{done}, at {clock(time.monotonic() - began)})"

    with progress_bar() as bar, repeating(in_words, bar.disable):
        task = bar.add_task(stages[0], total=len(stages))

        def show(stage: str, share: float) -> None:
            nonlocal latest
            is_new, latest = stage != latest[0], (stage, share)
            bar.update(task, description=stage, completed=stages.index(stage) + min(share, 0.99))
            if is_new and bar.disable:
                complain("progress", in_words())

        show(stages[0], 0)
        yield show
