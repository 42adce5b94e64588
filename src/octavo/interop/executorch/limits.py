"""The largest input that a program takes. ExecuTorch plans all its memory for that one."""

from __future__ import annotations

from octavo.graph.ir import Graph
from octavo.storage.task_settings import TaskSettings

_USUAL_BATCH, _USUAL_LENGTH = 8, 512
# Attention's memory grows with the square of the length. So by default a length stops here, and a batch of long texts
# has only as many rows as fit the scores of the usual batch at 2,048 tokens.
_LONGEST_BY_DEFAULT = 8192
_MOST_SCORES = _USUAL_BATCH * 2048**2


def size_limits(
    graph: Graph, settings: TaskSettings | None, max_batch: int | None, max_length: int | None
) -> dict[str, int]:
    """The most that each named size may be. The batch is the size of that name, or else the first input's first."""
    first = next((str(size) for spec in graph.inputs.values() for size in spec.type.shape[:1]), None)
    batch = "batch" if "batch" in graph.limits else first
    kept_tokens = settings.max_length if settings else None
    usual_length = min(kept_tokens or _USUAL_LENGTH, _LONGEST_BY_DEFAULT)
    lengths = {
        name: span.nearest(max_length or span.most or usual_length)
        for name, span in graph.limits.items()
        if name != batch
    }
    rows = _USUAL_BATCH
    if kept_tokens and lengths:
        rows = max(1, min(rows, _MOST_SCORES // max(lengths.values()) ** 2))
    return {name: lengths.get(name) or span.nearest(max_batch or rows) for name, span in graph.limits.items()}
