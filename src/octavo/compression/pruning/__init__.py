"""Removes a trained model's least useful weights, and corrects the rest so that its answers stay."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from octavo.errors import AccuracyWarning
from octavo.interop.imported import SourceOptions, source_options_among
from octavo.support.extras import importing_extra

if TYPE_CHECKING:
    from octavo.compression.pruning.job import Job
    from octavo.compression.pruning.request import Request


def prune(
    source: Any,
    example: Any = None,
    *,
    data: Any,
    sparsity: float | None = None,
    minutes: float | None = None,
    task: str | None = None,
    tokenizer: Any = None,
    max_length: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    device: str | None = None,
    structure: str | None = None,
    max_drop: float | None = None,
    min_sqnr: float | None = None,
) -> Any:
    """A copy of the source as a torch module, with the share `sparsity` of its pruned layers' weights zero.

    `structure` is "blocks" of 4x1, which is the default, whole "units" (neurons, heads and channels), or "2:4". A
    budget, as for `tune`, may stand in place of `sparsity`, and then units and blocks are mixed by default. `data` is
    like `compile`'s calibration, and needs labels only for `max_drop`. The work takes about `minutes`, and 0 leaves
    out the fine-tuning. docs/reference/compression.md has the method.
    """
    options = SourceOptions(**source_options_among(locals()))
    from octavo.compression.pruning.request import Request  # late, so that running a model imports none of it

    request = Request(sparsity, max_drop, min_sqnr, structure, minutes, device)
    progress = request.progress(lambda status: None)
    job = open_job(source, example, data, options, request)
    pruned = job.run(job.parted(), progress)
    for warning in pruned.found.warnings if pruned.found else ():
        warnings.warn(warning, AccuracyWarning, stacklevel=2)
    return pruned.module


def open_job(
    source: Any, example: Any, data: Any, options: SourceOptions, request: Request, threads: int | None = None
) -> Job:
    with importing_extra("pruning", "torch"):
        from octavo.compiler.pipeline import naming_failures
        from octavo.compression.pruning.job import Job

    with naming_failures(source):
        return Job(source, example, data, options, request, threads)
