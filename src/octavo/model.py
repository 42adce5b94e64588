"""The compiled model that users hold."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo.errors import OctavoError, checked_path, positive_integer, unknown
from octavo.graph.ir import Array, Graph
from octavo.quantization.recipe import Recipe
from octavo.runtime import Engine
from octavo.runtime.cpu import choose_isa
from octavo.runtime.lowering.weight_store import WeightStore
from octavo.storage import model_file
from octavo.storage.contents import MAIN, Contents, Entry
from octavo.storage.document import deserialize, serialize
from octavo.storage.model_file import ModelFile
from octavo.storage.tokenizer import parse_tokenizer
from octavo.support import pickling
from octavo.tasks.image_tasks import ImageEmbedding
from octavo.tasks.loaded_entry import LoadedEntry, link_routes
from octavo.tasks.router import Router

if TYPE_CHECKING:
    from octavo.exporting import ExportReport
    from octavo.generation.generator import Generator


class Model:
    """A compiled model, from `octavo.compile` or `octavo.load`. It is immutable, and several threads may call it."""

    def __init__(self, contents: Contents, threads: int | None = None, file: ModelFile | None = None) -> None:
        self._contents, self._asked_threads = contents, threads
        self._checksum, self._file_size = file and file.checksum, file and file.size
        self._recipe = Recipe.from_dict(contents.recipe)
        self._store = WeightStore(choose_isa())
        if file and file.copy:
            self._store.share_through_cache(file.checksum, file.pool, file.copy)
        self._open({name: Engine(entry.graph, threads, store=self._store) for name, entry in contents.entries.items()})

    def _open(self, engines: Mapping[str, Engine]) -> None:
        entries = self._contents.entries
        self._entries = {name: LoadedEntry(engines[name], entry.settings) for name, entry in entries.items()}
        link_routes(self._entries)
        self._main = self._entries[MAIN]
        self._router = Router({name: self._entries[name] for name in self._contents.routed})
        self._generators: list[Generator] = []

    def run(self, inputs: Mapping[str, Any] | tuple[Any, ...]) -> dict[str, Array]:
        """The source model's outputs, by name, for arrays, tensors or lists given by name or in order."""
        return self._main.plan.run(inputs)

    def predict(self, items: Iterable[Any], **options: Any) -> list[Any]:
        """One result for each item, in order. docs/reference/tasks.md lists each task's items, results and options."""
        return self._router.predict(items, options)

    def rank(
        self, query: str, passages: Iterable[str], top_k: int | None = None, **options: Any
    ) -> list[dict[str, Any]]:
        """A reranker's `{"index", "score"}` for each passage, best first."""
        if self.task != "rerank":
            raise OctavoError(f"rank needs a reranker, and this model's task is {self.task}")
        if isinstance(passages, str) or not isinstance(passages, Iterable):
            raise OctavoError("rank takes a list of passages")
        kept = None if top_k is None else positive_integer("top_k", top_k)
        scored = self.predict([{"text": query, "text_pair": passage} for passage in passages], **options)
        ranking = [{"index": index, **result} for index, result in enumerate(scored)]
        return sorted(ranking, key=lambda entry: entry["score"], reverse=True)[:kept]

    def generate(self, items: Iterable[Any], **options: Any) -> list[dict[str, Any]]:
        """For each text, list of token ids or list of chat messages: `{"text", "token_ids", "finish_reason"}`.

        The options have transformers' names, and the model's own defaults. docs/reference/generation.md lists them.
        """
        return generator_of(self).generate(items, options)

    def stream(self, item: Any, **options: Any) -> Iterator[str]:
        """The text that `generate` gives for one item, in pieces as it is made."""
        return generator_of(self).stream(item, options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one .octavo file. If that fails, an older file of that name stays whole."""
        model_file.write(contents_of(self), checked_path(path))

    def export(
        self,
        path: str | os.PathLike[str],
        to: str,
        *,
        data: Any = None,
        quiet: bool = False,
        route: str | None = None,
        generate: bool = False,
        **options: Any,
    ) -> ExportReport:
        """Writes the model for another runtime. docs/exporting.md lists them, and their `options`.

        The report, which also goes to standard error unless `quiet`, has each change that the target needed and its
        cost, measured on `data` (as for calibration) or else on built-in text. A model with several graphs is
        written one `route` at a time. With `generate`, it is a decoding step with its KV cache that is written.
        """
        report = export_model(route_of(self, route), Path(checked_path(path)), to, data, options, generate)
        if not quiet:
            print(report, file=sys.stderr)
        return report

    @property
    def isa(self) -> str:
        """The instruction set whose kernels run."""
        return self._main.engine.isa

    @property
    def threads(self) -> int:
        return self._main.engine.threads

    @property
    def inputs(self) -> list[str]:
        return list(self.graph.extract(self.graph.outputs).inputs)

    @property
    def outputs(self) -> list[str]:
        return list(self.graph.outputs)

    @property
    def graph(self) -> Graph:
        """The model's graph, for looking at. Its classes are not public, and may change."""
        return self._main.graph

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    @property
    def task(self) -> str | None:
        return self._main.kind.public_name or (self._main.settings.task if self._main.settings else None)

    @property
    def routes(self) -> list[str]:
        """The values of an embedder's option `route`."""
        return self._router.routes

    @cached_property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`, or None. It is the caller's own copy: changing it does not change `predict`."""
        settings = self._main.settings
        return parse_tokenizer(settings) if settings and settings.tokenizer is not None else None

    @property
    def labels(self) -> list[str] | None:
        return list(self._main.settings.labels) if self._main.settings and self._main.settings.labels else None

    @property
    def prompts(self) -> dict[str, str]:
        """The prefixes that `prompt_name` picks from."""
        return dict(self._main.settings.prompts) if self._main.settings else {}

    @property
    def dimension(self) -> int | None:
        """The length of an embedder's vectors."""
        return self._main.predictor.task.dimension if self.task else None

    @property
    def max_length(self) -> int | None:
        """The tokens that `predict` keeps of a text, or without a tokenizer, the most that `run` takes."""
        if self._main.settings is not None:
            return self._main.settings.max_length
        return self.graph.limits["tokens"].most if "tokens" in self.graph.limits else None

    def __repr__(self) -> str:
        return f"<octavo.Model {self._contents.source}: {self.task or 'no task'}, {self.recipe}, {self.isa}>"

    def __reduce__(self) -> pickling.Reduced:
        # A pickle holds what the file does, since packed weights only suit this CPU.
        return pickling.reduced("Model", model_file.to_bytes(contents_of(self)), self._asked_threads)


def contents_of(model: Model) -> Contents:
    """What the model's file holds. Like the functions below, it is for Octavo's own code."""
    model._store.check_files()
    return model._contents


def entry_of(model: Model, name: str = MAIN) -> LoadedEntry:
    """The engine, settings and predictor behind one of the model's entries."""
    if name not in model._entries:
        raise unknown("entry", name, model._entries)
    return model._entries[name]


def router_of(model: Model) -> Router:
    return model._router


def export_model(
    model: Model,
    path: Path,
    to: str,
    data: Any,
    options: Mapping[str, Any],
    generate: bool,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> ExportReport:
    from octavo.exporting import export  # here, so that running a model imports none of it

    if not generate:
        return export(contents_of(model), model._main.engine, path, to, data, options, on_stage)
    from octavo.exporting.generating import export_generating

    return export_generating(
        contents_of(model), _engines_of(model), generator_of(model), path, to, data, options, on_stage
    )


def _engines_of(model: Model) -> dict[str, Engine]:
    return {name: entry.engine for name, entry in model._entries.items()}


def generator_of(model: Model) -> Generator:
    if not model._generators:
        from octavo.generation.generator import Generator  # here, so that other work imports none of it

        model._generators.append(Generator(model._contents, _engines_of(model)))
    return model._generators[0]  # the same one for all, if several threads made one


def route_of(model: Model, route: str | None) -> Model:
    """The one graph that serves a route, as a model that shares its plans. With None, the model itself."""
    if route is None:
        return model
    routes = model._main.routes or dict.fromkeys(model.routes, MAIN)
    if route not in (*routes, MAIN):
        raise unknown("route", route, routes)
    if len(model._contents.routed) == 1:
        return model
    entry = model._contents.entries[name := routes.get(route, MAIN)]
    assert entry.settings is not None
    task = ImageEmbedding.name if entry.settings.image else entry.settings.task  # alone, it has no captions
    alone = replace(entry, settings=replace(entry.settings, routes={}, task=task))
    return _sharing_engines(model, {MAIN: alone}, {MAIN: name})


def with_settings(model: Model, but: Container[str] = (), **changes: Any) -> Model:
    """The same model, sharing its plans, with other settings in each entry that takes text, `but` for some."""
    entries = {
        name: replace(entry, settings=replace(entry.settings, **changes))
        if entry.settings and not entry.settings.image and name not in but
        else entry
        for name, entry in model._contents.entries.items()
    }
    return _sharing_engines(model, entries, {name: name for name in entries})


def _sharing_engines(model: Model, entries: Mapping[str, Entry], engines: Mapping[str, str]) -> Model:
    changed = object.__new__(Model)
    vars(changed).update(vars(model), _contents=replace(model._contents, entries=entries), _checksum=None)
    vars(changed).pop("tokenizer", None)
    changed._open({name: model._entries[source].engine for name, source in engines.items()})
    return changed


def checksum_of(model: Model) -> str:
    """The SHA-256 that identifies the model's contents."""
    return model._checksum or model_file.checksum(*serialize(model._contents))


def file_size_of(model: Model) -> int:
    """The bytes of the file that it was loaded from."""
    assert model._file_size is not None
    return model._file_size


def with_sqnr(model: Model, sqnr: float) -> Model:
    """The same model, sharing its plans, with the signal-to-noise that was measured for it."""
    measured = object.__new__(Model)
    contents = model._contents.with_main(replace(model._contents.main, sqnr=sqnr))
    vars(measured).update(vars(model), _contents=contents, _checksum=None)
    return measured


def load_file(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Opens a .octavo file. `threads` defaults to the CPUs that this process may use."""
    file = model_file.read(checked_path(path))
    return Model(file.contents, threads, file)


def _restore(data: bytes, threads: int | None) -> Model:
    file = model_file.from_bytes(data, "the pickled model")
    return Model(file.contents, threads, file)


def _unpickle(document: object, tensors: Mapping[str, Array], threads: int | None) -> Model:
    """Opens a pickle of the first release, which names this function."""
    return Model(deserialize(document, tensors, version=1)[0], threads)


pickling.restores("Model", _restore)
