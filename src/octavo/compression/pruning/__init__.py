"""Prunes a trained model to 4x1 blocks, and fine-tunes it on its own outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from octavo.interop.imported import SourceOptions, source_options_among
from octavo.support.extras import importing_extra

if TYPE_CHECKING:
    from octavo.compression.pruning.job import Job


def prune(
    source: Any,
    example: Any = None,
    *,
    data: Any,
    sparsity: float,
    minutes: float | None = None,
    task: str | None = None,
    tokenizer: Any = None,
    max_length: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    device: str | None = None,
) -> Any:
    """A copy of the source as a torch module, with the share `sparsity` of its linear layers' 4x1 blocks zero.

    `data` is like `compile`'s calibration, and needs no labels. The work takes about `minutes`, or by default ten
    passes over the data or ten minutes, whichever is less. docs/sparse.md has the method.
    """
    options = SourceOptions(**source_options_among(locals()))
    job = open_job(source, example, data, options, sparsity=sparsity, minutes=minutes, device=device)
    return job.run(job.items)


def open_job(source: Any, *arguments: Any, **settings: Any) -> Job:
    with importing_extra("pruning", "torch"):
        from octavo.compiler.pipeline import naming_failures
        from octavo.compression.pruning.job import Job

    with naming_failures(source):
        return Job(source, *arguments, **settings)
