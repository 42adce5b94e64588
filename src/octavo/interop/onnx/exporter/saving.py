"""Saves an ONNX model whole or not at all."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx_ir as ir

from octavo.interop.onnx.metadata import serialization_of
from octavo.support.atomic import replacing

_MOST_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph


def save(model: ir.Model, path: Path) -> str | None:
    """Saves a model, and returns the name of the file beside it that holds the weights, if they need one."""
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    data_file = f"{path.name}.data" if size > _MOST_INLINE_BYTES else None
    with replacing(path) as temporary, tempfile.TemporaryDirectory(dir=temporary.parent, prefix=".") as folder:
        ir.save(model, Path(folder, "model"), serialization_of(path), data_file)
        Path(folder, "model").replace(temporary)
        if data_file:
            Path(folder, data_file).replace(temporary.with_name(data_file))
    return data_file
