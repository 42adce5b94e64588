"""Reads a model of Intel's Neural Engine: a folder with its graph, conf.yaml, and its constants, model.bin."""

from __future__ import annotations

import os
from pathlib import Path

from octavo.errors import blaming
from octavo.graph.ir import Graph
from octavo.interop.neural_engine.dialect import CONF_FILE, WEIGHTS_FILE

_FILES = (CONF_FILE, WEIGHTS_FILE)
_CHECKPOINTS = [
    f"{name}{index}" for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
]


def folder_of(path: Path) -> Path | None:
    """The model's folder, if the path is one or names its graph.

    One file is enough, so that the error names the other. A folder that also has PyTorch's weights means those.
    """
    if path.name == CONF_FILE and os.path.isfile(path):
        return path.parent
    has_checkpoint = any(os.path.isfile(path / name) for name in _CHECKPOINTS)
    return path if any(os.path.isfile(path / name) for name in _FILES) and not has_checkpoint else None


def read(folder: Path, by_token: bool) -> Graph:
    """Reads a folder's model. With `by_token`, an output whose rows are all the batch's tokens gets a batch axis."""
    from octavo.interop.neural_engine.importer.files import read_files
    from octavo.interop.neural_engine.importer.translate import translate

    with blaming(f"cannot read the Neural Engine model in {folder}"):
        return translate(read_files(*(folder / name for name in _FILES)), by_token)
