"""Decides what kind of source it was given, and imports it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from octavo.errors import missing_extra
from octavo.graph.ir import Graph
from octavo.interop.imported import PROCESSOR_FILE, TOKENIZER_FILES, Imported, SourceOptions
from octavo.interop.neural_engine import importer as neural_engine


def import_source(source: Any, example: Any, options: SourceOptions) -> Imported:
    path = Path(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else None
    if path is not None and (folder := neural_engine.folder_of(path)):
        return _with_text(
            folder.resolve().name, neural_engine.read(folder, options.task is not None), [folder], options
        )
    if path is not None and path.suffix in (".onnx", ".textproto") and not path.is_dir():
        return _import_onnx(path, example, options)
    try:
        from octavo.interop.torch_source import import_torch
    except ImportError as error:
        raise missing_extra("compiling", "torch", error) from error
    return import_torch(source, example, options)


def _import_onnx(path: Path, example: Any, options: SourceOptions) -> Imported:
    try:
        from octavo.interop.onnx import importer as onnx
    except ImportError as error:
        raise missing_extra("reading an ONNX model", "onnx", error) from error
    graph, folder = onnx.read(path), path.absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]  # as on the hub
    takes_text = options.tokenizer is not None or any(spec.type.dtype == "int64" for spec in graph.inputs.values())
    with_processor = [folder for folder in folders if (folder / PROCESSOR_FILE).is_file()]
    takes_images = [spec.type.rank for spec in graph.inputs.values()] == [4]
    if options.image_processor is not None or (with_processor and takes_images):
        imported = _with_images(path.stem, graph, [*with_processor, *folders][0], options)
    else:
        imported = _with_text(path.stem, graph, folders if takes_text else [], options)
    return replace(imported, example=example, has_inner_casts=True)


def _with_images(name: str, graph: Graph, folder: Path, options: SourceOptions) -> Imported:
    try:
        from octavo.interop.huggingface.beside import images_from_folder
    except ImportError as error:
        raise missing_extra("reading an image processor", "torch", error) from error
    return Imported(name, *images_from_folder(name, graph, folder, options))


def _with_text(name: str, graph: Graph, folders: Sequence[Path], options: SourceOptions) -> Imported:
    """For a graph from a file: with the tokenizer option, or with the first of these folders that has a tokenizer."""
    with_tokenizer = [folder for folder in folders if any((folder / file).is_file() for file in TOKENIZER_FILES)]
    if options.tokenizer is None and not with_tokenizer:
        options.refuse_text_options(name)
        return Imported(name, graph, None)
    try:
        from octavo.interop.huggingface.beside import text_from_folder
    except ImportError as error:
        raise missing_extra("reading a tokenizer", "torch", error) from error
    return Imported(name, *text_from_folder(name, graph, [*with_tokenizer, *folders][0], options))
