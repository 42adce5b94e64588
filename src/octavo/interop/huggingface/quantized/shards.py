"""The tensors of a checkpoint's files, as NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import torch

from octavo.errors import OctavoError
from octavo.formats import BFLOAT16, FLOAT16, SAME, Codes, Grid
from octavo.graph.ir import Array


class Shards:
    """Finds a tensor in whichever file has it. Those that a reader has `claimed` are hidden from transformers."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self.claimed: set[str] = set()
        for path in files:
            with safetensors.safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    part, self._files[name] = file.get_slice(name), path
                    self.shapes[name], self.dtypes[name] = tuple(part.get_shape()), part.get_dtype()

    def modules_with(self, part: str) -> list[str]:
        """The paths of the modules that have a tensor of this name."""
        return [name.removesuffix(f".{part}") for name in self._files if name.endswith(f".{part}")]

    def claim(self, module: str, *parts: str) -> None:
        self.claimed.update(f"{module}.{part}" for part in parts)

    def read(self, name: str) -> Array:
        """Integers in their own type, and floats as float32."""
        if name not in self._files:
            raise OctavoError(f"it lacks the tensor {name}")
        with safetensors.safe_open(self._files[name], "pt") as file:
            tensor = file.get_tensor(name)
        return (tensor.to(torch.float32) if tensor.is_floating_point() else tensor).numpy()

    def expect_floats(self, name: str) -> None:
        if not self.dtypes[name].startswith(("F", "BF")):
            raise OctavoError(f"{name} holds {self.dtypes[name]}, and not floats")

    def grid_of(self, name: str) -> Grid:
        """The grid that holds a tensor of scales as it is stored."""
        return {"F16": FLOAT16, "BF16": BFLOAT16}.get(self.dtypes[name], SAME)


def unpacked(words: Array, bits: int, length: int) -> Array:
    """The unsigned values that are packed along a matrix's rows, from each word's lowest bit up."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if words.ndim != 2 or words.dtype.kind not in "iu" or not 0 <= data.shape[1] - Codes.row_bytes(bits, length) < 4:
        raise OctavoError(f"its {words.dtype}{list(words.shape)} does not hold {length} values of {bits} bits a row")
    return Codes(np.ascontiguousarray(data[:, : Codes.row_bytes(bits, length)]), bits, length).unpack()


def group_order(groups: Array, length: int) -> Array | None:
    """The order of the columns that makes each group's neighbours, or None if they are. `groups` has each column's."""
    order = np.argsort(groups, kind="stable").astype(np.int64)
    if not np.array_equal(groups[order], np.arange(len(groups)) // length):
        raise OctavoError(f"its g_idx does not put {length} columns in each group")
    return None if np.array_equal(order, np.arange(len(order))) else order
