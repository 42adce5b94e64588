"""The compiled model that users hold."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo.errors import OctavoError, checked_path, positive_integer
from octavo.graph.ir import Array, Graph
from octavo.quantization.recipe import Recipe
from octavo.runtime import Engine
from octavo.storage import model_file
from octavo.storage.task_settings import check_task_settings
from octavo.storage.tokenizer import parse_tokenizer
from octavo.tasks.answers import Embedder
from octavo.tasks.image_tasks import ImagePredictor
from octavo.tasks.predictor import Predictor

if TYPE_CHECKING:
    from octavo.exporting import ExportReport


class Model:
    """Made by `octavo.compile` or `octavo.load`. It is immutable, and may be called from several threads."""

    def __init__(self, contents: model_file.Contents, threads: int | None = None) -> None:
        self._contents, self._asked_threads = contents, threads
        self._recipe = Recipe.from_dict(contents.recipe)
        self._engine = Engine(contents.graph, threads)
        self._plan = self._engine.plan()
        self._predictor: Predictor | ImagePredictor | None = None
        if contents.settings is not None and contents.settings.task is not None:
            check_task_settings(contents.settings, contents.graph)
            self._predictor = (ImagePredictor if contents.settings.image else Predictor)(
                self._engine, contents.settings
            )

    def run(self, inputs: Mapping[str, Any] | tuple[Any, ...]) -> dict[str, Array]:
        """The source model's outputs, by name, for arrays, tensors or lists given by name or in order."""
        return self._plan.run(inputs)

    def predict(self, items: Iterable[Any], **options: Any) -> list[Any]:
        """One result for each item, in order. docs/tasks.md lists each task's items, results and options."""
        return self._any_predictor().predict(items, options)

    def _any_predictor(self) -> Predictor | ImagePredictor:
        if self._predictor is None:
            raise OctavoError(
                "this model has no text task or image task, so it only has run(). To predict, compile it with a task, "
                "and with a tokenizer or an image_processor."
            )
        return self._predictor

    def _text_predictor(self) -> Predictor:
        predictor = self._any_predictor()
        assert isinstance(predictor, Predictor)
        return predictor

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one .octavo file. If that fails, an older file of that name stays whole."""
        model_file.write(self._contents, checked_path(path))

    def export(
        self, path: str | os.PathLike[str], to: str, *, data: Any = None, quiet: bool = False, **options: Any
    ) -> ExportReport:
        """Writes the model for another runtime. docs/exporting.md lists them, and their `options`.

        The report, which also goes to standard error unless `quiet`, has each change that the target needed and its
        cost, measured on `data` (as for calibration) or else on built-in text.
        """
        from octavo.exporting import export  # here, so that running a model imports none of it

        report = export(self._contents, self._engine, Path(checked_path(path)), to, data, options)
        if not quiet:
            print(report, file=sys.stderr)
        return report

    @property
    def isa(self) -> str:
        """The instruction set whose kernels run."""
        return self._engine.isa

    @property
    def threads(self) -> int:
        return self._engine.threads

    @property
    def inputs(self) -> list[str]:
        return list(self._plan.lowered.graph.inputs)

    @property
    def outputs(self) -> list[str]:
        return list(self.graph.outputs)

    @property
    def graph(self) -> Graph:
        """For looking at. Its classes are not public, and may change."""
        return self._contents.graph

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    @property
    def task(self) -> str | None:
        return self._contents.settings.task if self._contents.settings else None

    @cached_property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`, or None. It is the caller's own copy: changing it does not change `predict`."""
        settings = self._contents.settings
        return parse_tokenizer(settings) if settings and settings.tokenizer is not None else None

    @property
    def labels(self) -> list[str] | None:
        return (
            list(self._contents.settings.labels) if self._contents.settings and self._contents.settings.labels else None
        )

    @property
    def prompts(self) -> dict[str, str]:
        """The prefixes that `prompt_name` picks from."""
        return dict(self._contents.settings.prompts) if self._contents.settings else {}

    @property
    def dimension(self) -> int | None:
        """The length of an embedder's vectors."""
        task = self._predictor.task if self._predictor else None
        return task.dimension if isinstance(task, Embedder) else None

    @property
    def max_length(self) -> int | None:
        """The tokens that `predict` keeps of a text, or without a tokenizer, the most that `run` takes."""
        if self._contents.settings is not None:
            return self._contents.settings.max_length
        return self.graph.limits["tokens"].most if "tokens" in self.graph.limits else None

    def _checksum(self) -> str:
        return model_file.checksum(*model_file.serialize(self._contents))

    def __repr__(self) -> str:
        return f"<octavo.Model {self._contents.source}: {self.task or 'no task'}, {self.recipe}, {self.isa}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles hold what the file does, since packed weights only suit this CPU.
        return _unpickle, (*model_file.serialize(self._contents), self._asked_threads)


def _unpickle(document: Any, tensors: Mapping[str, Array], threads: int | None) -> Model:
    return Model(model_file.deserialize(document, tensors), threads)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Opens a .octavo file. `threads` defaults to the CPUs that this process may use."""
    return Model(model_file.read(checked_path(path)), threads)
