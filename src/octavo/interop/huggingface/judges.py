"""sentence-transformers and transformers as judges. Each loads the model's files afresh, as its users would."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.interop.huggingface.checkpoint import Checkpoint
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.sentence_files import STATIC
from octavo.interop.judge import Answer, Encode, Judge, predicted
from octavo.storage.task_settings import TaskSettings
from octavo.tasks.loaded_entry import LoadedEntry
from octavo.tasks.registry import task_class
from octavo.tasks.task import Role

_TOP_TOKENS = 3


class SentenceJudge(Judge):
    """`SentenceTransformer.encode` or `CrossEncoder.predict`. `max_length` is the user's, in place of the model's."""

    package = "sentence-transformers"

    def __init__(self, checkpoint: Checkpoint, settings: TaskSettings, max_length: int | None) -> None:
        assert checkpoint.repository is not None
        self._repository, self._original, self._role = (
            checkpoint.repository,
            checkpoint.original,
            task_class(settings.task).role,
        )
        self._options: dict[str, Any] = {}
        if max_length is not None and checkpoint.pipeline.first.kind != STATIC:
            self._options["processing_kwargs"] = {"text": {"max_length": max_length, "truncation": settings.truncation}}

    def open(self) -> Callable[[Any], Answer]:
        import sentence_transformers as library

        model, repository = self._original, self._repository
        if model is None or any(part.dtype != torch.float32 for part in model.parameters()):
            kind = library.SentenceTransformer if self._role is Role.EMBEDDER else library.CrossEncoder
            model = kind(repository.name, device="cpu", model_kwargs={"dtype": torch.float32}, **repository.hub_options)

        def answer(item: Any) -> Answer:
            modes = [(part, part.training) for part in model.modules()]
            try:
                return {"": np.ravel(self._call(model, item))}
            finally:
                for part, was_training in modes:
                    part.training = was_training

        return answer

    def _call(self, model: Any, item: Any) -> Any:
        if self._role is Role.EMBEDDER:
            return model.encode([item], show_progress_bar=False, **self._options)
        activation = torch.nn.Identity() if self._role is Role.CLASSIFIER else None
        return model.predict([item], show_progress_bar=False, activation_fn=activation, **self._options)

    def in_octavo(self, entry: LoadedEntry, items: Sequence[Any]) -> list[Answer | OctavoError]:
        if self._role is not Role.CLASSIFIER:
            return predicted(entry, items, lambda found: {"": [found["score"]] if isinstance(found, dict) else found})
        order = {label: place for place, label in enumerate(entry.text_task.settings.labels)}

        def logits(scored: list[dict[str, Any]]) -> Answer:
            return {"": [one["score"] for one in sorted(scored, key=lambda one: order[one["label"]])]}

        return predicted(entry, items, logits, top_k=None, activation="none")


def _by_label(scored: list[dict[str, Any]]) -> Answer:
    scores: dict[Any, list[float]] = {}
    for one in scored:  # best first, and two classes may have one name
        scores.setdefault(one["label"], []).append(one["score"])
    return scores


def _by_entity(entities: list[dict[str, Any]]) -> Answer:
    return {(one["entity_group"], one["start"], one["end"]): one["score"] for one in entities} | {"": len(entities)}


def _by_token(candidates: list[dict[str, Any]]) -> Answer:
    return {one["token"]: one["score"] for one in candidates}


class _PipelineTask(NamedTuple):
    answer: Callable[[Any], Answer]
    theirs: Mapping[str, Any]  # the options of a call
    ours: Mapping[str, Any]
    reads_long_text: bool = False  # as `predict` does


_PIPELINES = {
    "text-classification": _PipelineTask(_by_label, {"top_k": None}, {"top_k": None}, reads_long_text=True),
    "token-classification": _PipelineTask(_by_entity, {"aggregation_strategy": "simple"}, {}),
    "fill-mask": _PipelineTask(_by_token, {"top_k": _TOP_TOKENS}, {"top_k": 10 * _TOP_TOKENS}),  # near ties may swap
    "image-classification": _PipelineTask(_by_label, {"top_k": 2**31}, {"top_k": None}),
}


class PipelineJudge(Judge):
    """transformers' pipeline for the task."""

    package = "transformers"

    def __init__(self, repository: Repository, settings: TaskSettings) -> None:
        self._repository, self._settings, self._task = repository, settings, _PIPELINES[settings.task or ""]

    def open(self) -> Callable[[Any], Answer]:
        repository, parts, options = self._repository, {}, dict(self._task.theirs)
        if self._settings.image:  # as Octavo follows Pillow, and torchvision rounds some pixels another way
            parts["image_processor"] = repository.load(transformers.AutoImageProcessor, "processor", backend="pil")
        if self._task.reads_long_text and self._settings.max_length:
            options |= {"truncation": True, "max_length": self._settings.max_length}
        pipeline = transformers.pipeline(
            self._settings.task, repository.name, device="cpu", dtype=torch.float32, **repository.hub_options, **parts
        )

        def answer(item: Any) -> Answer:
            given = {"text": item[0], "text_pair": item[1]} if isinstance(item, tuple) else item
            return self._task.answer(
                pipeline([given], **options)[0] if self._task.reads_long_text else pipeline(given, **options)
            )

        return answer

    def in_octavo(self, entry: LoadedEntry, items: Sequence[Any]) -> list[Answer | OctavoError]:
        return predicted(entry, items, self._task.answer, **self._task.ours)


def library_judges(checkpoint: Checkpoint, settings: TaskSettings | None, max_length: int | None) -> list[Judge]:
    """The judge that goes from the model's files to its task's answers, if a library does."""
    if settings is None or checkpoint.repository is None or not checkpoint.is_whole:
        return []
    role, pipeline = task_class(settings.task).role, checkpoint.pipeline
    has_projection = type(checkpoint.model).__name__.endswith("WithProjection")  # which only transformers applies
    if role is Role.RERANKER or pipeline.is_cross_encoder or (role is Role.EMBEDDER and not has_projection):
        return [SentenceJudge(checkpoint, settings, max_length)]
    return [PipelineJudge(checkpoint.repository, settings)] if settings.task in _PIPELINES else []


def tokenizing_with(checkpoint: Checkpoint, settings: TaskSettings) -> Encode:
    """The function from a text or a pair to a model's inputs, through transformers' own call of the tokenizer."""
    tokenizer, lowercases = checkpoint.tokenizer, checkpoint.pipeline.first.config.get("do_lower_case")
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        sides = {"truncation_side": "left" if settings.truncates_left else "right"}
        names = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **sides, **names)
    prompt = settings.prompts.get(settings.default_prompt or "", "")

    def encode(text: str, pair: str | None) -> Mapping[str, Array]:
        texts = [prompt + text] if pair is None else [prompt + text, pair]
        if chat := settings.chat:
            texts = [tokenizer.apply_chat_template(chat.messages(prompt, text, pair), tokenize=False, **chat.variables)]
        found = tokenizer(
            *([part.lower() if lowercases else part] for part in texts),
            add_special_tokens=settings.adds_special_tokens,
            split_special_tokens=settings.splits_special_tokens,
            truncation=settings.truncation if settings.max_length else False,
            max_length=settings.max_length,
        )
        ids = np.array(found["input_ids"], np.int64)
        if chat and ids.shape[1] == settings.max_length:
            raise OctavoError("only sentence-transformers knows how to cut a template")
        segments = np.array(found.get("token_type_ids", np.zeros_like(ids)), np.int64)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": segments}

    return encode
