"""Collects operators and constants, and saves them as conf.yaml and model.bin."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.interop.neural_engine.dialect import CONF_FILE, DTYPES, WEIGHTS_FILE
from octavo.interop.target import claim_name
from octavo.support.atomic import replacing
from octavo.support.yaml_text import write_yaml

_ALIGNMENT = 64


class Document:
    def __init__(self, inputs: Sequence[str]) -> None:
        self.inputs = list(inputs)
        self._tensors: dict[str, Any] = {f"{name}:0": {"dtype": "int32", "shape": [-1, -1]} for name in inputs}
        self._operators: dict[str, Any] = {}
        self._arrays: list[tuple[int, Array]] = []
        self._size = 0
        self._taken = {"input_data", "output_data", *inputs}
        self.outputs: list[str] = []

    def constant(self, name: str, array: Array) -> str:
        name, offset = f"{claim_name(self._taken, name)}:0", -(-self._size // _ALIGNMENT) * _ALIGNMENT
        dtype = next(spelled for spelled, code in DTYPES.items() if array.dtype == code)
        self._tensors[name] = {"dtype": dtype, "shape": list(array.shape), "location": [offset, array.nbytes]}
        self._arrays.append((offset, array))
        self._size = offset + array.nbytes
        return name

    def bounds(self, stem: str, lowest: Any, highest: Any) -> list[str]:
        """Adds a range's min and max, under new names each time, since an operator cannot list one tensor twice."""
        pair = {"min": lowest, "max": highest}
        return [self.constant(f"{stem}_{end}", np.asarray(bound, np.float32).ravel()) for end, bound in pair.items()]

    def operator(self, name: str, kind: str, inputs: Sequence[str], **attrs: Any) -> str:
        """Adds an operator and returns its output. Attributes that are None are left out, and tuples become text."""
        name = claim_name(self._taken, name)
        given = {
            key: ",".join(map(str, value)) if isinstance(value, tuple) else value
            for key, value in attrs.items()
            if value is not None
        }
        assert len(set(inputs)) == len(inputs)
        entry = {"type": kind, "input": {tensor: {} for tensor in inputs}, "output": {f"{name}:0": {}}}
        self._operators[name] = entry | ({"attr": given} if given else {})  # any key after attr would discard it
        return f"{name}:0"

    def save(self, folder: Path) -> None:
        operators = {
            "input_data": {"type": "Input", "output": self._tensors},
            **self._operators,
            "output_data": {"type": "Output", "input": {name: {} for name in self.outputs}},
        }
        if (folder / WEIGHTS_FILE).exists() != (folder / CONF_FILE).exists():
            raise OctavoError(
                f"{folder} has a model.bin or a conf.yaml that is not a Neural Engine model's. Name another."
            )
        try:
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise OctavoError(f"cannot make the folder {folder}: {error.strerror or error}") from error
        with replacing(folder / CONF_FILE) as conf, replacing(folder / WEIGHTS_FILE) as weights:
            conf.write_text(write_yaml({"model": {"name": "model", "operator": operators}}), "utf-8")
            with weights.open("wb") as file:
                for offset, array in self._arrays:
                    file.seek(offset)
                    file.write(np.ascontiguousarray(array).data)
