"""Parses conf.yaml and model.bin, and checks all that the engine itself takes on trust."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from octavo.errors import OctavoError, blaming, unknown
from octavo.graph.ir import Array
from octavo.graph.ops.record import expect
from octavo.interop.neural_engine.dialect import DTYPES
from octavo.support import limits
from octavo.support.yaml_text import read_yaml


@dataclass(frozen=True)
class Operator:
    """One entry of conf.yaml. Its attributes are text, as the engine reads them."""

    name: str
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, str]

    def __str__(self) -> str:
        return f"the {self.kind} {self.name!r}"

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def output_dtype(self) -> str:
        return self.attrs.get("output_dtype", "fp32")

    def ints(self, key: str) -> list[int]:
        return _whole_numbers([part for part in self.attrs.get(key, "").split(",") if part.strip()], f"its {key}")

    def int(self, key: str, default: int) -> int:
        found = self.ints(key) or [default]
        expect(len(found) == 1, f"its {key} must be one number")
        return found[0]

    def number(self, key: str, default: float) -> float:
        try:
            if math.isfinite(value := float(self.attrs.get(key, default))):
                return value
        except ValueError:
            pass
        raise OctavoError(f"its {key} is {self.attrs[key]!r:.40}, which is not a number")


@dataclass(frozen=True)
class Files:
    """A model as parsed. `inputs` has each run-time input's dtype and shape, with -1 for a size that varies."""

    inputs: dict[str, tuple[np.dtype[Any], list[int]]]
    constants: dict[str, Array]
    operators: list[Operator]
    outputs: tuple[str, ...]


def read_files(conf: Path, weights: Path) -> Files:
    try:
        expect(not weights.is_char_device() and not weights.is_fifo(), f"{weights.name} is not a regular file")
        document, data = _document(conf), np.fromfile(weights, np.uint8)
    except OSError as error:
        raise OctavoError(f"cannot read {Path(error.filename or conf).name}: {error.strerror or error}") from error
    entries = _mapping(_mapping(_mapping(document, conf.name).get("model"), "model").get("operator"), "model.operator")
    operators = [_operator(name, entry) for name, entry in entries.items()]
    expect(operators and operators[0].kind == "Input", "the first operator must be of the type Input")
    expect(operators[-1].kind == "Output" and operators[-1].inputs, "the last operator must be an Output with inputs")

    files = Files({}, {}, operators[1:-1], operators[-1].inputs)
    for name, record in entries[operators[0].name].get("output", {}).items():
        with blaming(f"the tensor {name!r}"):
            _add_tensor(files, name, _mapping(record, "its record"), data)
    defined = set(operators[0].outputs)
    for operator in operators[1:]:
        for name in operator.inputs:
            expect(name in defined, f"{operator} reads the tensor {name!r}, which nothing before it defines")
        for name in operator.outputs:
            expect(name not in defined, f"{operator} defines the tensor {name!r} a second time")
            defined.add(name)
    return files


def _document(conf: Path) -> Any:
    with blaming(conf.name):
        return read_yaml(conf, only_text=True)


def _mapping(value: Any, what: str) -> dict[str, Any]:
    expect(
        isinstance(value, dict) and all(isinstance(key, str) for key in value), f"{what} is missing or not a mapping"
    )
    return value


def _whole_numbers(values: Any, what: str) -> list[int]:
    try:
        if isinstance(values, list) and all(isinstance(value, str) and abs(int(value)) < 2**62 for value in values):
            return list(map(int, values))
    except ValueError:
        pass
    raise OctavoError(f"{what} must be a list of whole numbers")


def _operator(name: str, entry: Any) -> Operator:
    entry = _mapping(entry, f"the operator {name!r}")
    inputs, outputs, attrs = (
        _mapping(entry.get(key) or {}, f"the {key} of {name!r}") for key in ("input", "output", "attr")
    )
    expect(isinstance(entry.get("type"), str), f"the operator {name!r} has no type")
    expect(not attrs or list(entry)[-1] == "attr", f"{name!r} has a key after attr, so the engine would drop them all")
    for key, value in attrs.items():
        expect(isinstance(value, str), f"the attribute {key!r} of {name!r} must be text, with commas for a list")
    return Operator(name, entry["type"], tuple(inputs), tuple(outputs), attrs)


def _add_tensor(files: Files, name: str, record: dict[str, Any], data: Array) -> None:
    spelled = record.get("dtype", "fp32")
    if not isinstance(spelled, str) or spelled not in DTYPES:
        raise unknown("dtype", spelled if isinstance(spelled, str) else "...", DTYPES)
    expect(not record.get("strides"), "it has strides, which Octavo does not read")
    dtype, shape = np.dtype(DTYPES[spelled]), _whole_numbers(record.get("shape"), "its shape")
    is_constant = "location" in record
    limits.check(len(shape), limits.RANK, "it", "axes")
    expect(all(size > 0 or (size == -1 and not is_constant) for size in shape), f"its shape {shape} is not valid")
    if not is_constant:
        files.inputs[name] = dtype, shape
        return
    location = _whole_numbers(record["location"], "its location")
    expect(len(location) == 2 and min(location) >= 0, f"its location {location} is not [offset, size]")
    (offset, size), needed = location, math.prod(shape) * dtype.itemsize
    expect(size == needed, f"its location has a size of {size:,} bytes, but {spelled}{shape} takes {needed:,}")
    expect(
        offset + size <= len(data),
        f"its offset {offset:,} and size {size:,} reach past the end of model.bin, which has {len(data):,} bytes",
    )
    files.constants[name] = data[offset : offset + size].copy().view(dtype).reshape(shape)
