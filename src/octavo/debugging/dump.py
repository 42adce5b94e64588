"""Writes chosen layers' values, a safetensors file for each input, so that none is held for long."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from octavo.debugging.subjects.subject import Layer
from octavo.errors import OctavoError, did_you_mean, first_line
from octavo.graph.ir import Array
from octavo.interop.target import claim_name
from octavo.quantization.rule import is_within


class Dump:
    def __init__(self, folder: Path, patterns: Sequence[str], layers: Sequence[Layer]) -> None:
        paths = [layer.module for layer in layers]
        for pattern in patterns:
            if not any(is_within(path, pattern) for path in paths):
                raise OctavoError(f"no matched layer is in a module like {pattern!r}.{did_you_mean(pattern, paths)}")
        chosen = [one for one in layers if not patterns or any(is_within(one.module, like) for like in patterns)]
        taken: set[str] = set()
        self._titles = {layer.name: claim_name(taken, layer.module or layer.family) for layer in chosen}
        self._folder, self._count = folder, 0
        self._tensors: dict[str, Array] = {}

    def wants(self, layer: Layer) -> bool:
        return layer.name in self._titles

    def add(self, layer: Layer, values: Mapping[str, Array]) -> None:
        for kind, array in values.items():
            self._tensors[f"{self._titles[layer.name]}/{kind}"] = np.ascontiguousarray(array)

    def write(self, label: str) -> None:
        path, self._count = self._folder / f"{self._count:06}.safetensors", self._count + 1
        try:
            safetensors.numpy.save_file(self._tensors, path, {"input": label.encode(errors="replace").decode()})
        except safetensors.SafetensorError as error:
            raise OctavoError(f"cannot write the dump: {first_line(error)}") from error
        self._tensors = {}
