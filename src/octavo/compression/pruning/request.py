"""What the user asked of pruning, checked before any work starts."""

from __future__ import annotations

import numbers
from dataclasses import asdict, dataclass

from octavo.compression.judges import check_budget
from octavo.compression.training.progress import Allowance, OnStatus, Progress, check_minutes
from octavo.errors import OctavoError, unknown

BLOCKS, UNITS, TWO_OF_FOUR = STRUCTURES = "blocks", "units", "2:4"

_DEFAULT_MINUTES, _DEFAULT_SEARCH_MINUTES = 10, 30
_DEFAULT_PASSES, _LEAST_DEFAULT_STEPS = 10, 200


@dataclass
class Request:
    """A `sparsity` or a budget. With a budget, no `structure` means units and blocks together."""

    sparsity: float | None = None
    max_drop: float | None = None
    min_sqnr: float | None = None
    structure: str | None = None
    minutes: float | None = None
    device: str | None = None
    rows: int | None = None
    for_size: bool = False

    def __post_init__(self) -> None:
        if self.structure is not None and self.structure not in STRUCTURES:
            raise unknown("structure", self.structure, STRUCTURES)
        check_minutes(self.minutes)
        if self.max_drop is not None or self.min_sqnr is not None:
            if self.sparsity is not None:
                raise OctavoError("give either a sparsity or a budget (max_drop or min_sqnr), not both")
            check_budget(self.max_drop, self.min_sqnr)
            return
        if self.sparsity is None and self.structure != TWO_OF_FOUR:
            raise OctavoError("give a sparsity, such as 0.5, or a budget: max_drop or min_sqnr")
        sparsity = 0.5 if self.sparsity is None else self.sparsity
        if not (isinstance(sparsity, numbers.Real) and 0 < sparsity < 1):
            raise OctavoError(f"sparsity must be a share between 0 and 1, such as 0.8, not {sparsity!r}")
        if self.structure == TWO_OF_FOUR and sparsity > 0.5:
            raise OctavoError(f"2:4 removes half of a layer's weights, so its sparsity is at most 0.5, not {sparsity}")
        self.sparsity, self.structure = float(sparsity), self.structure or BLOCKS

    @property
    def identity(self) -> dict[str, object]:
        """All that must be the same for a job to go on from a checkpoint."""
        kept = {name: value for name, value in asdict(self).items() if name not in ("minutes", "device")}
        return {name: float(value) if isinstance(value, numbers.Real) else value for name, value in kept.items()}

    @property
    def allowance(self) -> Allowance:
        if self.minutes is not None:
            return Allowance(60 * float(self.minutes))
        minutes = _DEFAULT_SEARCH_MINUTES if self.sparsity is None else _DEFAULT_MINUTES
        return Allowance(60 * minutes, _DEFAULT_PASSES, _LEAST_DEFAULT_STEPS)

    def progress(self, on_status: OnStatus) -> Progress:
        return Progress(on_status, self.allowance.until)
