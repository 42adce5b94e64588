from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from octavo import _core
from octavo.graph.ir import Array
from octavo.runtime.workers import share_jobs

_MOST_PACKERS = 4  # each fills its own huge pages
_BYTES_PER_PACKER = 8 << 20


class Weights:
    """Packs each weight matrix for one instruction set, once for all the plans of a model."""

    def __init__(self, isa: str, constants: Mapping[str, Array], threads: int) -> None:
        self.isa = isa
        self.packed: dict[tuple[str, ...], _core.PackedWeights] = {}
        self._constants = constants
        self._packers = [_core.WeightPacker(isa) for _ in range(min(threads, _MOST_PACKERS))]

    def pack(self, stacks: Iterable[tuple[str, ...]]) -> None:
        """Each stack names matrices that become one. This is the largest part of loading, so threads share it."""

        def pack_stack(names: tuple[str, ...], worker: int) -> None:
            parts = [self._constants[name] for name in names]
            self.packed[names] = self._packers[worker].pack(parts[0] if len(parts) == 1 else np.concatenate(parts))

        new = [names for names in dict.fromkeys(stacks) if names not in self.packed]
        size = sum(self._constants[name].nbytes for names in new for name in names)
        share_jobs(new, pack_stack, min(len(self._packers), 1 + size // _BYTES_PER_PACKER))
