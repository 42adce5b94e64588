"""Judges: the libraries that define a source's answers, against which compiling checks Octavo end to end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from octavo.data.samples.awkward_items import awkward_images, awkward_texts
from octavo.errors import ItemError, OctavoError
from octavo.graph.ir import Array, Graph
from octavo.graph.ops.attention import real_tokens
from octavo.tasks import batching
from octavo.tasks.loaded_entry import LoadedEntry
from octavo.tasks.registry import task_class
from octavo.tasks.task import TextTask

Answer = Mapping[Hashable, ArrayLike]  # numbers by what they are of: a label, an entity or an output
Run = Callable[[Mapping[str, Array]], Mapping[str, Array]]
Encode = Callable[[str, str | None], Mapping[str, Array]]


class Judge(ABC):
    """One library's way of answering items. `package` is its name on PyPI."""

    package: str
    extra = "torch"  # that installs it
    tolerance = 5e-3  # of the largest answer's norm. Float rounding is near 1e-6, and a wrong setting near 1

    @property
    def name(self) -> str:
        return f"{self.package} {metadata.version(self.package)}"

    def items(self, entry: LoadedEntry) -> dict[str, Any] | None:
        """What both sides are asked, by a description of each. None stands for samples of the graph's inputs."""
        return awkward_images() if entry.settings and entry.settings.image else awkward_texts(entry.text_task)

    @abstractmethod
    def open(self) -> Callable[[Any], Answer]:
        """Loads the model in the library, and returns the function that answers one item."""

    @abstractmethod
    def in_octavo(self, entry: LoadedEntry, items: Sequence[Any]) -> list[Answer | OctavoError]:
        """Octavo's answer to each item, or why it has none."""


def predicted(
    entry: LoadedEntry, items: Sequence[Any], answer: Callable[[Any], Answer], **options: Any
) -> list[Answer | OctavoError]:
    """The answers of one call to `predict`, so that batching and padding are checked too."""
    results = entry.predictor.predict(items, options, keep_errors=True)
    return [result if isinstance(result, ItemError) else answer(result) for result in results]


def pooled_output(graph: Graph) -> str | None:
    """The output that is a text's vector, in a source that does its own pooling."""
    return next((name for name in ("sentence_embedding", "text_embeds") if name in graph.outputs), None)


class OutputJudge(Judge):
    """Judges by the outputs that the task reads, where no library goes on to an answer.

    Text goes through `encode`, which calls the source's tokenizer. Without that, items are the graph's inputs.
    """

    def __init__(
        self, package: str, load: Callable[[], Run], graph: Graph, task: str | None, encode: Encode | None
    ) -> None:
        self.package, self._load, self._encode = package, load, encode
        self._ids = batching.ids_input(graph) if encode else None
        pooled = pooled_output(graph) if task_class(task).pools else None
        self._outputs = [pooled] if pooled else task_class(task).source_outputs(graph)

    def items(self, entry: LoadedEntry) -> dict[str, Any] | None:
        return super().items(entry) if self._encode else None

    def open(self) -> Callable[[Any], Answer]:
        run = self._load()

        def answer(item: Any) -> Answer:
            inputs = dict(self._encode(*_texts(item)) if self._encode else item)
            outputs = run(inputs | {self._ids: inputs["input_ids"]} if self._ids else inputs)
            return {name: np.ravel(outputs[name]) for name in self._outputs}

        return answer

    def in_octavo(self, entry: LoadedEntry, items: Sequence[Any]) -> list[Answer | OctavoError]:
        answers: list[Answer | OctavoError] = []
        for item in items:
            try:
                answers.append(self._outputs_in_octavo(entry, item))
            except OctavoError as error:
                answers.append(error)
        return answers

    def _outputs_in_octavo(self, entry: LoadedEntry, item: Any) -> Answer:
        if self._encode is None:
            inputs = item
        else:
            task = entry.text_task
            request = task.request(task.sample_options)
            tokens = TextTask.tokenize(task, *_texts(item), request)
            window = tokens.tokens.truncated(request.max_length, request.truncates_left, task.settings.truncation)
            inputs = batching.pad([window], entry.plan.lowered.graph, task.settings)
            if next(iter(inputs.values())).size != len(window.ids):
                raise OctavoError("the text is shorter than the graph's least length")
        outputs, graph = entry.plan.run(inputs), entry.graph
        for name in self._outputs:  # what lies at padded positions means nothing, so it is masked
            if mask := real_tokens(graph, graph.outputs[name]):
                real = entry.engine.plan({mask: mask}).run(inputs)[mask].astype(bool)
                outputs[name] = np.ma.masked_array(outputs[name])
                outputs[name][~real] = np.ma.masked
        return {name: output.ravel() for name, output in outputs.items()}


def _texts(item: str | tuple[str, str]) -> tuple[str, str | None]:
    return (item, None) if isinstance(item, str) else item
