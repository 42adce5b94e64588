from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from octavo import _core
from octavo.graph.ir import Array


class Weights:
    """Packs each weight matrix for one instruction set, once for all the plans of a model."""

    def __init__(self, isa: str, constants: Mapping[str, Array]) -> None:
        self.isa = isa
        self._constants = constants
        self._packer = _core.WeightPacker(isa)
        self._packed: dict[tuple[str, ...], _core.PackedWeights] = {}

    def packed(self, names: tuple[str, ...]) -> _core.PackedWeights:
        """These matrices, stacked into one."""
        if names not in self._packed:
            parts = [self._constants[name] for name in names]
            self._packed[names] = self._packer.pack(parts[0] if len(parts) == 1 else np.concatenate(parts))
        return self._packed[names]
