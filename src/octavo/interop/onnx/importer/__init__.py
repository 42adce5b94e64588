"""Reads an ONNX file: a float model, a quantized one, or one that ONNX Runtime's optimizer has fused."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from octavo.errors import OctavoError, blaming, first_line
from octavo.graph.ir import Graph
from octavo.interop.onnx.importer.text_inputs import first_position
from octavo.interop.onnx.importer.translate import translate
from octavo.interop.onnx.metadata import COARSE, serialization_of
from octavo.support.quiet import quiet

__all__ = ["first_position", "read"]


def read(path: Path, first_position: int | None = None) -> tuple[Graph, list[str]]:
    """A file's graph, and where it was coarse if Octavo wrote it.

    Given a text's `first_position`, the graph takes only what a tokenizer gives.
    """
    try:
        with quiet():  # it logs each fault that `translate` then names
            model = ir.load(path.absolute(), serialization_of(path))
    except Exception as error:
        raise OctavoError(f"cannot read {path} as an ONNX model: {first_line(error)}") from error
    with blaming(f"cannot compile {path}"):
        return translate(model, first_position), model.metadata_props.get(COARSE, "").splitlines()
