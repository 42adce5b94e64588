"""The format's names and conventions, for reading and for writing."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from octavo.graph.ir import Array

CONF_FILE, WEIGHTS_FILE = "conf.yaml", "model.bin"
DTYPES = {"fp32": "<f4", "s8": "i1", "u8": "u1", "s32": "<i4", "int32": "<i4"}
# Our function for each of the engine's names.
ACTIVATIONS = {
    "gelu_tanh": "gelu_tanh",
    "gelu_erf": "gelu",
    "relu": "relu",
    "tanh": "tanh",
    "sigmoid": "sigmoid",
    "swish": "silu",
}
TRANSPOSED_EPSILON = 1e-5  # of the norm that follows a sparse layer, whatever its attribute says
_LEAST_SPAN = np.float32(1e-10)


def codes_per_unit(dtype: str, lowest: Array, highest: Array) -> Array:
    """The reciprocal of a range's scale, as the engine computes it."""
    if dtype == "u8":
        return np.float32(255) / np.maximum(highest - lowest, _LEAST_SPAN)
    return np.float32(127) / np.maximum(np.maximum(abs(lowest), abs(highest)), _LEAST_SPAN)


@dataclass(frozen=True)
class Coding:
    """How the engine holds a tensor in 8 bits: as "u8" or "s8", over a range."""

    dtype: str
    lowest: float
    highest: float

    @property
    def per_unit(self) -> float:
        return float(codes_per_unit(self.dtype, *np.array([self.lowest, self.highest], np.float32)))

    @property
    def origin(self) -> float:
        """What the code 0 stands for."""
        return self.lowest if self.dtype == "u8" else 0.0
