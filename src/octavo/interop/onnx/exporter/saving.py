"""Saves an ONNX model whole or not at all."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from octavo.support.atomic import replacing

_MOST_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph


def save(model: Any, path: Path) -> str | None:
    """Returns the name of the file beside it that holds the weights, if they need one."""
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    data_file = f"{path.name}.data" if size > _MOST_INLINE_BYTES else None
    format = "textproto" if path.suffix == ".textproto" else "protobuf"
    with replacing(path) as temporary, tempfile.TemporaryDirectory(dir=temporary.parent, prefix=".") as folder:
        ir.save(model, Path(folder, "model"), format, data_file)
        Path(folder, "model").replace(temporary)
        if data_file:
            Path(folder, data_file).replace(temporary.with_name(data_file))
    return data_file
