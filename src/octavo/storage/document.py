"""Converts a model's contents to the JSON document and tensors that a file holds, and back."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from octavo.errors import OctavoError, unknown
from octavo.formats import Codes, parse_format
from octavo.graph import ir, sizes
from octavo.graph.verify import infer_types
from octavo.storage import schema
from octavo.storage.blocks import Blocks, from_blocks, to_blocks
from octavo.storage.contents import MAIN, Contents, Entry
from octavo.storage.generation_settings import DECODER, GenerationSettings
from octavo.storage.image_settings import Preparation
from octavo.storage.migrations import Json, migrated
from octavo.storage.task_settings import ChatFormat, Expansion, TaskSettings, TokenFilter
from octavo.support import limits

Tensors = Mapping[str, ir.Array]
Pool = Mapping[str, ir.Array | Codes]

_CONSTANT_PREFIX, _KEPT_PREFIX = "constants/", "kept/"
_ENCODINGS = ("plain", "packed", "blocks")

T = TypeVar("T")


def _as(kind: type[T], value: Any, **changes: object) -> T:
    """A schema's record as the graph's class of the same fields, or the other way round."""
    if isinstance(value, schema.Record):
        return kind(**msgspec.structs.asdict(value) | changes)
    return kind(**{field.name: getattr(value, field.name) for field in dataclasses.fields(value)} | changes)


def serialize(contents: Contents) -> tuple[Json, dict[str, ir.Array]]:
    writer = _Writer(by_value=len(contents.entries) > 1)
    entries = {name: writer.entry(entry) for name, entry in contents.entries.items()}
    generation = _as(schema.Generation, contents.generation) if contents.generation else None
    document = schema.Document(contents.source, dict(contents.recipe), writer.constants, entries, generation)
    return msgspec.to_builtins(document), writer.tensors


class _Writer:
    """Gathers the pool. Entries that were compiled apart have equal constants, which `by_value` stores once."""

    def __init__(self, by_value: bool) -> None:
        self.constants: dict[str, schema.Constant] = {}
        self.tensors: dict[str, ir.Array] = {}
        self._by_value, self._names = by_value, dict[Hashable, str]()
        self._tokenizers: dict[str, str] = {}

    def entry(self, entry: Entry) -> schema.Entry:
        settings = self._settings(entry.settings) if entry.settings else None
        return schema.Entry(self._graph(entry.graph), settings, entry.sqnr, dict(entry.clipped), entry.checked_against)

    def _graph(self, graph: ir.Graph) -> schema.Graph:
        return schema.Graph(
            inputs={
                name: _as(schema.Input, spec, type=schema.Type(spec.type.dtype, _spelled(spec.type.shape)))
                for name, spec in graph.inputs.items()
            },
            limits={name: _as(schema.Limits, allowed) for name, allowed in graph.limits.items()},
            constants={name: self._pooled(name, constant) for name, constant in graph.stored.items()},
            nodes=tuple(map(_written_node, graph.nodes)),
            outputs=dict(graph.outputs),
            extra_inputs=graph.extra_inputs,
            extra_outputs=dict(graph.extra_outputs),
            ignored_inputs=graph.ignored_inputs,
            ranges=dict(graph.ranges),
            peaks={name: dict(peaks) for name, peaks in graph.peaks.items()},
            module_classes=dict(graph.module_classes),
        )

    def _settings(self, settings: TaskSettings) -> schema.Settings:
        text = settings.tokenizer
        if text is not None and text not in self._tokenizers:
            name = f"tokenizer.{len(self._tokenizers) + 1}.json" if self._tokenizers else "tokenizer.json"
            self._tokenizers[text], self.tensors[name] = name, np.frombuffer(text.encode(), np.uint8)
        return _as(
            schema.Settings,
            settings,
            tokenizer=None if text is None else self._tokenizers[text],
            prompts=dict(settings.prompts),
            image=settings.image and _as(schema.Image, settings.image),
            chat=settings.chat and _as(schema.Chat, settings.chat, variables=dict(settings.chat.variables)),
            routes=dict(settings.routes),
            route_lengths=dict(settings.route_lengths),
            expansion=settings.expansion and _as(schema.Expansion, settings.expansion),
            token_filter=settings.token_filter and _as(schema.TokenFilter, settings.token_filter),
        )

    def _pooled(self, wanted: str, constant: ir.Array | Codes) -> str:
        """Adds a constant to the pool unless it is there, and returns its name there."""
        data, bits = (constant.data, constant.bits) if isinstance(constant, Codes) else (constant, None)
        data = np.require(data, requirements="C")
        key = (constant.shape, data.dtype, bits, hashlib.sha256(data.data).digest()) if self._by_value else wanted
        if key not in self._names:
            name = self._names[key] = wanted if wanted not in self.constants else self._free_name(wanted)
            blocks = to_blocks(constant) if isinstance(constant, Codes) else None
            encoding = "plain" if bits is None else "blocks" if blocks else "packed"
            self.constants[name] = schema.Constant(constant.shape, encoding, bits)
            self.tensors[_CONSTANT_PREFIX + name] = blocks.values if blocks else data
            if blocks:
                self.tensors[_KEPT_PREFIX + name] = blocks.kept
        return self._names[key]

    def _free_name(self, wanted: str) -> str:
        names = (f"{wanted}#{number}" for number in range(2, len(self.constants) + 3))
        return next(name for name in names if name not in self.constants)


def _spelled(value: Any) -> Any:
    """An attribute or a shape, with each size expression as its text."""
    if isinstance(value, tuple):
        return tuple(map(_spelled, value))
    return str(value) if isinstance(value, sizes.Expression) else value


def _parsed(size: Any) -> Any:
    """The inverse of `_spelled`, for a size or a shape."""
    if isinstance(size, tuple):
        return tuple(map(_parsed, size))
    return sizes.parse(size) if isinstance(size, str) else size


def _written_node(node: ir.Node) -> schema.Node:
    defaults, earlier = ir.op_of(node).defaults, len(node.inputs) - ir.op_of(node).later_operands
    return _as(
        schema.Node,
        node,
        inputs=node.inputs if any(node.inputs[earlier:]) else node.inputs[:earlier],
        attrs={name: _spelled(value) for name, value in node.attrs.items() if (name, value) not in defaults.items()},
        casts={slot: _as(schema.Cast, cast, format=str(cast.format)) for slot, cast in node.casts.items()},
        origin=None if node.origin == ir.Origin() else _as(schema.Origin, node.origin),
    )


class _GraphExtent(msgspec.Struct):
    nodes: list[object] = []


class _EntryExtent(msgspec.Struct):
    graph: _GraphExtent


class _Extent(msgspec.Struct):
    """Just enough of a document to count its parts, before anything is built for each."""

    entries: dict[str, _EntryExtent]


def deserialize(json: object, tensors: Tensors, version: int = schema.VERSION) -> tuple[Contents, Pool]:
    """Checks all of an untrusted document. The constants are views of the tensors, and are not read."""
    try:
        json = migrated(json, version)
        extents = msgspec.convert(json, _Extent).entries.values()
        limits.check(len(extents), limits.ENTRIES, "the model", "entries")
        limits.check(sum(len(entry.graph.nodes) for entry in extents), limits.NODES, "the model", "nodes")
        document = msgspec.convert(json, schema.Document)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise OctavoError(str(error)[:400]) from None
    generation = _as(GenerationSettings, document.generation) if document.generation else None
    for name in (MAIN, DECODER) if generation and generation.encoder_output else (MAIN,):
        if name not in document.entries:
            raise OctavoError(f"it has no entry named {name!r}")
    pool = {name: _read_constant(name, constant, tensors) for name, constant in document.constants.items()}
    entries = {
        name: _as(
            Entry,
            entry,
            graph=_read_graph(entry.graph, pool),
            settings=entry.settings and _read_settings(entry.settings, tensors),
        )
        for name, entry in document.entries.items()
    }
    return Contents(document.source, document.recipe, entries, generation), pool


def _named(kind: str, name: str, among: Mapping[str, T]) -> T:
    if name not in among:
        raise OctavoError(f"the {kind} {name!r} is missing")
    return among[name]


def _read_constant(name: str, constant: schema.Constant, tensors: Tensors) -> ir.Array | Codes:
    data = _named("tensor", _CONSTANT_PREFIX + name, tensors)
    if constant.encoding not in _ENCODINGS:
        raise unknown("encoding", constant.encoding, _ENCODINGS)
    if constant.encoding == "plain" and constant.bits is None and data.shape == constant.shape:
        return data
    if constant.encoding == "packed" and constant.shape and constant.bits and data.dtype == np.uint8:
        *rows, length = constant.shape
        if 1 <= constant.bits <= 32 and length > 0 and data.shape == (*rows, Codes.row_bytes(constant.bits, length)):
            return Codes(data, constant.bits, length)
    if constant.encoding == "blocks" and constant.bits == 8:
        codes = from_blocks(Blocks(_named("tensor", _KEPT_PREFIX + name, tensors), data), constant.shape)
        if codes is not None:
            return codes
    raise OctavoError(f"the constant {name!r} is not of its declared shape")


def _read_graph(written: schema.Graph, pool: Pool) -> ir.Graph:
    if not all(name.isidentifier() for name in written.limits):
        raise OctavoError("a size's name is not an identifier")
    stored = {name: _named("constant", pooled, pool) for name, pooled in written.constants.items()}
    graph = _as(
        ir.Graph,
        written,
        inputs={
            name: _as(ir.Input, spec, type=ir.Type(spec.type.dtype, _parsed(spec.type.shape)))
            for name, spec in written.inputs.items()
        },
        limits={name: _as(ir.Limits, allowed) for name, allowed in written.limits.items()},
        constants={name: constant for name, constant in stored.items() if not isinstance(constant, Codes)},
        codes={name: constant for name, constant in stored.items() if isinstance(constant, Codes)},
        nodes=tuple(map(_read_node, written.nodes)),
        types={},
    )
    return dataclasses.replace(graph, types=infer_types(graph))


def _read_node(written: schema.Node) -> ir.Node:
    kinds = ir.OPS[written.op].attributes if written.op in ir.OPS else {}  # the verifier names an unknown one
    return _as(
        ir.Node,
        written,
        attrs={
            name: _parsed(value) if kinds.get(name) in ("size", "shape") else value
            for name, value in written.attrs.items()
        },
        casts={slot: _as(ir.Cast, cast, format=parse_format(cast.format)) for slot, cast in written.casts.items()},
        origin=_as(ir.Origin, written.origin) if written.origin else ir.Origin(),
    )


def _read_settings(written: schema.Settings, tensors: Tensors) -> TaskSettings:
    tokenizer = None if written.tokenizer is None else _named("tensor", written.tokenizer, tensors)
    return _as(
        TaskSettings,
        written,
        tokenizer=None if tokenizer is None else tokenizer.tobytes().decode(errors="replace"),
        image=written.image and _as(Preparation, written.image),
        chat=written.chat and _as(ChatFormat, written.chat),
        expansion=written.expansion and _as(Expansion, written.expansion),
        token_filter=written.token_filter and _as(TokenFilter, written.token_filter),
    )
