"""Writes and reads .octavo files. A file is untrusted: all of it is checked before any of it is used."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from octavo.errors import OctavoError, first_line, unknown
from octavo.formats import Codes
from octavo.graph.ir import Array, Graph, Input, Limits, Node, op_of
from octavo.graph.sizes import Shape, Size
from octavo.graph.verify import infer_types
from octavo.storage.blocks import Blocks, from_blocks, to_blocks
from octavo.storage.contents import MAIN, Contents, Entry
from octavo.storage.schema import from_json, to_json
from octavo.storage.task_settings import TaskSettings
from octavo.support import limits
from octavo.support.atomic import replacing

FORMAT_VERSION = 1

_METADATA_KEY = "octavo"
_TOKENIZER = "tokenizer.json"
_CONSTANT_PREFIX, _KEPT_PREFIX = "constants/", "kept/"
_DTYPES = {"F32": "<f4", "I64": "<i8", "BOOL": "?", "U8": "u1"}
_ENCODINGS = ("plain", "packed", "blocks")
_ATTRIBUTE_TYPES: dict[str, Any] = {"size": Size, "shape": Shape, "ints": tuple[int, ...]}


@dataclass(frozen=True)
class _Constant:
    shape: tuple[int, ...]
    encoding: str
    bits: int | None = None


@dataclass(frozen=True)
class _Document:
    source: str
    recipe: Mapping[str, Any]
    inputs: Mapping[str, Input]
    limits: Mapping[str, Limits]
    constants: Mapping[str, _Constant]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, str]
    extra_inputs: tuple[str, ...] = ()
    extra_outputs: Mapping[str, str] = field(default_factory=dict)
    ignored_inputs: tuple[str, ...] = ()
    settings: TaskSettings | None = None
    sqnr: float | None = None
    clipped: Mapping[str, float] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    peaks: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    module_classes: Mapping[str, str] = field(default_factory=dict)


def checksum(document: Any, tensors: Mapping[str, Array]) -> str:
    listing = [[name, tensors[name].dtype.name, tensors[name].shape] for name in sorted(tensors)]
    digest = hashlib.sha256(json.dumps([document, listing], separators=(",", ":")).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def serialize(contents: Contents) -> tuple[dict[str, Any], dict[str, Array]]:
    """The JSON document and the tensors that a file holds."""
    graph, settings = contents.main.graph, contents.main.settings
    tensors = {_CONSTANT_PREFIX + name: array for name, array in graph.constants.items()}
    entries = {name: _Constant(array.shape, "plain") for name, array in graph.constants.items()}
    for name, codes in graph.codes.items():
        blocks = to_blocks(codes)
        entries[name] = _Constant(codes.shape, "blocks" if blocks else "packed", codes.bits)
        tensors[_CONSTANT_PREFIX + name] = blocks.values if blocks else codes.data
        tensors |= {_KEPT_PREFIX + name: blocks.kept} if blocks else {}
    if settings is not None and settings.tokenizer is not None:
        tensors[_TOKENIZER] = np.frombuffer(settings.tokenizer.encode(), np.uint8)
        settings = replace(settings, tokenizer=_TOKENIZER)
    document = _Document(
        contents.source,
        contents.recipe,
        graph.inputs,
        graph.limits,
        entries,
        graph.nodes,
        graph.outputs,
        graph.extra_inputs,
        graph.extra_outputs,
        graph.ignored_inputs,
        settings,
        contents.main.sqnr,
        contents.main.clipped,
        graph.ranges,
        graph.peaks,
        graph.module_classes,
    )
    return to_json(document), tensors


def deserialize(data: Any, tensors: Mapping[str, Array]) -> Contents:
    nodes = data.get("nodes") if isinstance(data, dict) else None
    limits.check(len(nodes) if isinstance(nodes, list) else 0, limits.NODES, "the graph", "nodes")
    document = from_json(_Document, data, "the model")

    def tensor(name: str) -> Array:
        if name not in tensors:
            raise OctavoError(f"the tensor {name!r} is missing")
        return tensors[name]

    stored = {name: _decode(name, entry, tensor) for name, entry in document.constants.items()}
    constants = {name: value for name, value in stored.items() if not isinstance(value, Codes)}
    codes = {name: value for name, value in stored.items() if isinstance(value, Codes)}
    if not all(name.isidentifier() for name in document.limits):
        raise OctavoError("a size's name is not an identifier")
    graph = Graph(
        document.inputs,
        document.limits,
        constants,
        tuple(map(_with_typed_attributes, document.nodes)),
        document.outputs,
        {},
        document.extra_inputs,
        document.extra_outputs,
        document.ignored_inputs,
        codes,
        document.ranges,
        document.peaks,
        document.module_classes,
    )
    settings = document.settings
    if settings is not None and settings.tokenizer is not None:
        settings = replace(settings, tokenizer=tensor(settings.tokenizer).tobytes().decode(errors="replace"))
    graph = replace(graph, types=infer_types(graph))
    return Contents(document.source, document.recipe, {MAIN: Entry(graph, settings, document.sqnr, document.clipped)})


def _decode(name: str, constant: _Constant, tensor: Callable[[str], Array]) -> Array | Codes:
    data = tensor(_CONSTANT_PREFIX + name)
    if constant.encoding not in _ENCODINGS:
        raise unknown("encoding", constant.encoding, _ENCODINGS)
    if constant.encoding == "plain" and constant.bits is None and data.shape == constant.shape:
        return data
    if constant.encoding == "packed" and constant.shape and constant.bits and data.dtype == np.uint8:
        *rows, length = constant.shape
        if 1 <= constant.bits <= 32 and length > 0 and data.shape == (*rows, Codes.row_bytes(constant.bits, length)):
            return Codes(data, constant.bits, length)
    if constant.encoding == "blocks" and constant.bits == 8:
        codes = from_blocks(Blocks(tensor(_KEPT_PREFIX + name), data), constant.shape)
        if codes is not None:
            return codes
    raise OctavoError(f"the constant {name!r} is not of its declared shape")


def _with_typed_attributes(node: Node) -> Node:
    kinds = op_of(node).attributes
    attrs = {
        name: from_json(_ATTRIBUTE_TYPES.get(kinds.get(name, ""), Any), value, name)
        for name, value in node.attrs.items()
    }
    return replace(node, attrs=attrs)


def write(contents: Contents, path: str | os.PathLike[str]) -> None:
    document, tensors = serialize(contents)
    envelope = {"version": FORMAT_VERSION, "checksum": checksum(document, tensors), "model": document}
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(
                tensors, temporary, {_METADATA_KEY: json.dumps(envelope, separators=(",", ":"))}
            )
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from error


def read(path: str | os.PathLike[str]) -> Contents:
    name = os.fspath(path)
    if not Path(name).is_file():
        raise OctavoError(f"there is no file {name!r}. Make one with: octavo compile MODEL -o FILE")
    try:
        with safetensors.safe_open(name, "np") as file:
            envelope = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
            _check_envelope(name, envelope)
            tensors = _read_tensors(name, file)
    except MemoryError:
        raise OctavoError(f"out of memory while reading {name}") from None
    except OSError as error:
        raise OctavoError(f"cannot read {name}: {error.strerror or error}") from error
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise OctavoError(f"{name} is damaged, cut short or not an Octavo model ({first_line(error)})") from error
    # Hashing releases the GIL, so the graph is checked meanwhile. Damage is the better explanation of any fault there.
    found: list[str] = []
    hashing = threading.Thread(target=lambda: found.append(checksum(envelope.get("model"), tensors)))
    hashing.start()
    try:
        return deserialize(envelope.get("model"), tensors)
    except OctavoError as error:
        raise OctavoError(f"{name} is not a valid Octavo model: {error}") from None
    finally:
        hashing.join()
        if found != [envelope.get("checksum")]:
            raise OctavoError(f"{name} is damaged: its checksum does not match. Copy or compile it again.") from None


def _read_tensors(name: str, header: Any) -> dict[str, Array]:
    """Views of one copy of the data, which safetensors has checked to be back to back.

    A mapping would crash the process if the file were cut later, and a copy for each tensor takes twice as
    long, on small pages.
    """
    with open(name, "rb") as file:
        data = np.fromfile(file, np.uint8, offset=int.from_bytes(file.read(8), "little"))
    tensors, start = {}, 0
    for key in header.offset_keys():
        layout = header.get_slice(key)
        if layout.get_dtype() not in _DTYPES:
            raise ValueError(f"the tensor {key!r} has the dtype {layout.get_dtype()}")
        tensor: Array = np.ndarray(layout.get_shape(), _DTYPES[layout.get_dtype()], data, start)
        tensors[key], start = np.require(tensor, requirements="A"), start + tensor.nbytes
    return tensors


def _check_envelope(name: str, envelope: Any) -> None:
    if not isinstance(envelope, dict) or type(envelope.get("version")) is not int:
        raise OctavoError(f"{name} is a safetensors file, but not an Octavo model, or its header is damaged")
    if envelope["version"] != FORMAT_VERSION:
        raise OctavoError(
            f"{name} has format version {envelope['version']}, and this Octavo reads {FORMAT_VERSION}. Upgrade it."
        )
