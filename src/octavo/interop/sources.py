"""Decides what kind of source it was given, and imports it."""

from __future__ import annotations

import enum
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from octavo.errors import OctavoError
from octavo.graph.ir import Graph
from octavo.interop.imported import (
    JOINT_PROCESSOR_FILE,
    PROCESSOR_FILE,
    TOKENIZER_FILES,
    Imported,
    SourceOptions,
    is_simulation,
)
from octavo.interop.judge import Encode
from octavo.interop.neural_engine import importer as neural_engine
from octavo.support.extras import importing_extra


class SourceKind(enum.Enum):
    COMPILED = enum.auto()  # an .octavo file
    NEURAL_ENGINE = enum.auto()
    ONNX = enum.auto()
    PROGRAM = enum.auto()  # an ExportedProgram, or a .pt2 file
    MODULE = enum.auto()  # a torch.nn.Module
    CHECKPOINT = enum.auto()  # a hub name or a model's folder, and so whatever is none of the above


def kind_of(source: Any) -> SourceKind:
    """Classifies a source, without importing any framework."""
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        if neural_engine.folder_of(path):
            return SourceKind.NEURAL_ENGINE
        if path.suffix in (".onnx", ".textproto") and not path.is_dir():
            return SourceKind.ONNX
        return {".octavo": SourceKind.COMPILED, ".pt2": SourceKind.PROGRAM}.get(path.suffix, SourceKind.CHECKPOINT)
    torch = sys.modules.get("torch")  # its objects exist only once it is imported
    if torch and isinstance(source, torch.nn.Module):
        return SourceKind.MODULE
    return SourceKind.PROGRAM if torch and isinstance(source, torch.export.ExportedProgram) else SourceKind.CHECKPOINT


def import_source(
    source: Any, example: Any, options: SourceOptions, lazily: bool = False, with_decoder: bool = False
) -> Imported:
    """The graph and settings of any kind of source.

    With `lazily`, a large PyTorch model's matrices stay in its files or its module, and its graph is lazy. An
    encoder-decoder brings only its encoder, unless it is asked for `with_decoder`, which generating needs.
    """
    kind = kind_of(source)
    if kind in (SourceKind.NEURAL_ENGINE, SourceKind.ONNX):
        options.refuse_both_preparations()
    if kind is SourceKind.NEURAL_ENGINE and (folder := neural_engine.folder_of(Path(os.path.expanduser(source)))):
        graph = neural_engine.read(folder, options.task is not None)
        return _with_text(folder.resolve().name, graph, [folder], options)[0]
    if kind is SourceKind.ONNX:
        return _import_onnx(Path(os.path.expanduser(source)), example, options)
    with importing_extra("compiling", "torch"):
        from octavo.interop.torch_source import import_checkpoint, import_exported, open_checkpoint
    if is_simulation(source):
        return source.imported(options)
    if kind is SourceKind.MODULE and any(map(is_simulation, source.modules())):
        raise OctavoError(
            f"a simulation inside this {type(source).__name__} would lose its casts. Simulate the whole module."
        )
    if kind is SourceKind.PROGRAM:
        return import_exported(source, example, options)
    checkpoint = open_checkpoint(source, options, example is not None, lazily, with_decoder)
    return import_checkpoint(checkpoint, example, options, lazily)


def _import_onnx(path: Path, example: Any, options: SourceOptions) -> Imported:
    with importing_extra("reading an ONNX model", "onnx"):
        from octavo.interop.onnx import importer as onnx
        from octavo.interop.onnx.judge import RuntimeJudge
    folder = path.absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]  # as on the hub
    with_tokenizer = _with_tokenizer(folders)
    is_fed_text = example is None and (options.tokenizer is not None or with_tokenizer)
    first_position = onnx.first_position([*with_tokenizer, *folders][0]) if is_fed_text else None
    graph, coarse_places = onnx.read(path, first_position)
    takes_text = options.tokenizer is not None or any(spec.type.dtype == "int64" for spec in graph.inputs.values())
    with_processor = [
        folder
        for folder in folders
        if any((folder / file).is_file() for file in (PROCESSOR_FILE, JOINT_PROCESSOR_FILE))
    ]
    takes_images = [spec.type.rank for spec in graph.inputs.values()] == [4]
    if options.image_processor is not None or (with_processor and takes_images):
        imported, encode = _with_images(path.stem, graph, [*with_processor, *folders][0], options), None
    else:
        imported, encode = _with_text(path.stem, graph, folders if takes_text else [], options)
    task = imported.settings.task if imported.settings else None
    judge = RuntimeJudge(path, imported.graph, task, encode, first_position or 0)
    return replace(
        imported, example=example, judges=[judge], has_inner_casts=True, coarse_places=frozenset(coarse_places)
    )


def _with_tokenizer(folders: Sequence[Path]) -> list[Path]:
    return [folder for folder in folders if any((folder / file).is_file() for file in TOKENIZER_FILES)]


def _with_images(name: str, graph: Graph, folder: Path, options: SourceOptions) -> Imported:
    with importing_extra("reading an image processor", "torch"):
        from octavo.interop.huggingface.beside import images_from_folder
    return Imported(name, *images_from_folder(name, graph, folder, options))


def _with_text(
    name: str, graph: Graph, folders: Sequence[Path], options: SourceOptions
) -> tuple[Imported, Encode | None]:
    """Adds text settings to a file's graph, from the tokenizer option or the first folder that has a tokenizer."""
    with_tokenizer = _with_tokenizer(folders)
    if options.tokenizer is None and not with_tokenizer:
        options.refuse_text_options(name)
        return Imported(name, graph, None), None
    with importing_extra("reading a tokenizer", "torch"):
        from octavo.interop.huggingface.beside import text_from_folder
    graph, settings, encode = text_from_folder(name, graph, [*with_tokenizer, *folders][0], options)
    return Imported(name, graph, settings), encode
