"""Reads an ONNX file: a float model, one with QuantizeLinear and DequantizeLinear, or a dynamically quantized one."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Graph
from octavo.interop.onnx.importer.translate import translate
from octavo.interop.onnx.metadata import serialization_of
from octavo.support.quiet import quiet


def read(path: Path) -> Graph:
    try:
        with quiet():  # it logs each fault that `translate` then names
            model = ir.load(path.absolute(), serialization_of(path))
    except Exception as error:
        raise OctavoError(f"cannot read {path} as an ONNX model: {first_line(error)}") from error
    try:
        return translate(model)
    except OctavoError as error:
        raise OctavoError(f"cannot compile {path}: {error}") from None
