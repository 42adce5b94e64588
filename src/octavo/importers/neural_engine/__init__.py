"""Reads a model of Intel's Neural Engine: a folder with its graph, conf.yaml, and its constants, model.bin."""

from __future__ import annotations

import os
from pathlib import Path

from octavo.errors import OctavoError
from octavo.graph.ir import Graph

_FILES = ("conf.yaml", "model.bin")


def folder_of(path: Path) -> Path | None:
    """The model's folder, if the path is one or names its graph. One file is enough, so that the other is missed."""
    if path.name == _FILES[0] and os.path.isfile(path):
        return path.parent
    has_weights_alone = os.path.isfile(path / _FILES[1]) and not os.path.isfile(path / "config.json")
    return path if os.path.isfile(path / _FILES[0]) or has_weights_alone else None


def read(folder: Path, by_token: bool) -> Graph:
    """With `by_token`, an output whose rows are all the batch's tokens gets a batch axis."""
    from octavo.importers.neural_engine.files import read_files
    from octavo.importers.neural_engine.translate import translate

    try:
        return translate(read_files(*(folder / name for name in _FILES)), by_token)
    except OctavoError as error:
        raise OctavoError(f"cannot read the Neural Engine model in {folder}: {error}") from None
