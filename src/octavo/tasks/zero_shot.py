"""Classifies by labels that the caller gives: a text by entailment, and an image by its likeness to a caption."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from octavo.errors import OctavoError, checked_flag
from octavo.graph.ir import Array, Graph
from octavo.storage.task_settings import EMBEDDING, TEXT, TaskSettings
from octavo.tasks.answers import LABEL_FIELDS, Embedder, best_labels, unit_rows
from octavo.tasks.columns import Records
from octavo.tasks.image_tasks import ImageTask
from octavo.tasks.sentence_tasks import SentenceTask
from octavo.tasks.task import Item, Request, Task
from octavo.tasks.tokenizer import Window

_REMEMBERED_CAPTIONS = 8  # lists of them


class _ZeroShot(Task):
    options: ClassVar[tuple[str, ...]] = ("candidate_labels", "hypothesis_template", "top_k")
    result_columns = {"labels": Records(LABEL_FIELDS)}
    sample_options = {"candidate_labels": ["science", "a river", "the history of a city"]}
    default_template: str

    def checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Adds `hypotheses`: the template filled with each label."""
        checked, labels = super().checked_options(options), options.get("candidate_labels")
        if isinstance(labels, str):  # as transformers' pipeline reads it
            labels = [label.strip() for label in labels.split(",") if label.strip()]
        labels = list(labels) if np.iterable(labels) and not isinstance(labels, Mapping) else []
        if not labels or not all(isinstance(label, str) for label in labels):
            raise OctavoError("zero-shot classification needs candidate_labels, a list of one text or more")
        template = options.get("hypothesis_template")
        template = self.default_template if template is None else template
        if not isinstance(template, str) or "{}" not in template:
            raise OctavoError(f"hypothesis_template must be a text with {{}} for the label: {self.default_template!r}")
        if template.count("{}") > 1:
            raise OctavoError("hypothesis_template must have only one {}")
        return checked | {"candidate_labels": labels, "hypotheses": _Hypotheses(template, labels)}

    def added_texts(self, options: Mapping[str, Any]) -> Sequence[str]:
        return options["hypotheses"]


class _Hypotheses(Sequence[str]):
    """A template filled with each label, when that is asked for: a server must first count what they come to."""

    def __init__(self, template: str, labels: Sequence[str]) -> None:
        self._template, self._labels = template, labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        return self._template.replace("{}", self._labels[index])  # `format` would let it reach attributes


class ZeroShotText(_ZeroShot, SentenceTask):
    """Asks a model of natural language inference whether the text entails each label's hypothesis."""

    name = "zero-shot-classification"
    options = (*_ZeroShot.options, "multi_label")
    output_ranks = (2,)
    heads = ("ForSequenceClassification",)
    has_labels = True
    for_images = "zero-shot-image-classification"
    inference_parameters = {name: name for name in options}
    default_template = "This example is {}."

    @staticmethod
    def _entailment(settings: TaskSettings) -> int | None:
        return next((index for index, label in enumerate(settings.labels) if label.lower().startswith("entail")), None)

    @classmethod
    def check_imported(cls, settings: TaskSettings) -> None:
        if cls._entailment(settings) is None or len(settings.labels) < 2:
            raise OctavoError(
                "zero-shot classification of text needs a model of natural language inference, with a label for "
                f"entailment and another in its id2label. This one has: {', '.join(settings.labels[:8])}."
            )

    @classmethod
    def fits_settings(cls, settings: TaskSettings, graph: Graph) -> bool:
        return super().fits_settings(settings, graph) and cls._entailment(settings) is not None

    def checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        checked_flag("multi_label", options.get("multi_label"))
        return super().checked_options(options)

    def tokenize(self, text: str, pair: str | None, request: Request) -> Item:
        tokenize = super().tokenize
        item, *others = (tokenize(text, hypothesis, request) for hypothesis in request.options["hypotheses"])
        item.windows = [one.windows[0] for one in (item, *others)]
        item.outputs *= len(item.windows)
        return item

    def from_ids(self, ids: list[int], request: Request) -> Item:
        raise OctavoError("zero-shot classification takes text, and not token ids")

    def sample_window(self, text: str, pair: str | None, request: Request, limit: int) -> Window:
        hypotheses = request.options["hypotheses"]
        return super().sample_window(text, hypotheses[len(text) % len(hypotheses)], request, limit)

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        labels, entailment = request.options["candidate_labels"], self._entailment(self.settings) or 0
        logits = np.array([[outputs[0] for outputs in item.outputs] for item in items])
        if request.options.get("multi_label") or len(labels) == 1:
            contradiction = -1 if entailment == 0 else 0  # as transformers' pipeline assumes
            scores = self.scores("softmax", logits[..., [contradiction, entailment]])[..., 1]
        else:
            scores = self.scores("softmax", logits[..., entailment])
        return [best_labels(row, labels, request.options.get("top_k")) for row in scores.tolist()]


class ZeroShotImages(_ZeroShot, ImageTask):
    """Compares an image's vector with that of each label's caption, which the model's text tower gives."""

    name = "zero-shot-image-classification"
    public_name = ZeroShotText.name
    pools = True
    argmax_is_answer = False
    inference_parameters = {name: name for name in _ZeroShot.options}
    default_template = "This is a photo of {}."

    @classmethod
    def check_imported(cls, settings: TaskSettings) -> None:
        raise OctavoError("zero-shot classification of images needs a model with a text tower too, such as CLIP")

    @classmethod
    def fits_settings(cls, settings: TaskSettings, graph: Graph) -> bool:
        return Embedder.fits_settings(settings, graph) and TEXT in settings.routes

    def outputs(self) -> dict[str, str]:
        return {EMBEDDING: self.graph.extra_outputs[EMBEDDING]}

    @functools.cached_property
    def _caption_vectors(self) -> Any:
        embed = self.other_routes[TEXT]
        return functools.lru_cache(_REMEMBERED_CAPTIONS)(lambda captions: unit_rows(np.stack(embed(captions))).T.copy())

    def results(self, outputs: Sequence[Array], options: Mapping[str, Any]) -> list[Any]:
        cosines = self.scores.product(unit_rows(outputs[0]), self._caption_vectors(tuple(options["hypotheses"])))
        logits = cosines * np.float32(self.settings.logit_scale) + np.float32(self.settings.logit_bias)
        scores = self.scores(self.settings.activation, logits).tolist()
        return [best_labels(row, options["candidate_labels"], options.get("top_k")) for row in scores]
