"""sentence-transformers and transformers as judges. Each loads the model's files afresh, as its users would."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from octavo.data.samples.awkward_items import awkward_images, awkward_texts
from octavo.errors import OctavoError
from octavo.graph.ir import Array, Graph
from octavo.interop.huggingface.checkpoint import Checkpoint
from octavo.interop.huggingface.image_processor import load_processor
from octavo.interop.huggingface.image_settings import image_vector_output
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.tokenizer import make_lowercase
from octavo.interop.huggingface.towers import Tower
from octavo.interop.imported import SourceOptions
from octavo.interop.judge import Answer, Encode, Judge, Run, predicted
from octavo.storage.image_settings import Preparation
from octavo.storage.task_settings import DOCUMENT, QUERY, TaskSettings
from octavo.tasks.loaded_entry import LoadedEntry
from octavo.tasks.registry import task_class
from octavo.tasks.task import Role
from octavo.tasks.zero_shot import ZeroShotImages, ZeroShotText

_TOP_TOKENS = 3
_SIDES = (QUERY, DOCUMENT)
_MOST_PROMPTS = 3  # some models have dozens, which all take one path


class _Prompted(NamedTuple):
    item: Any  # a text, a pair or an image
    prompt_name: str | None = None
    route: str | None = None


_CLASSES = {Role.EMBEDDER: "SentenceTransformer", Role.SPARSE: "SparseEncoder", Role.MULTI_VECTOR: "MultiVectorEncoder"}


class SentenceJudge(Judge):
    """The `encode` or `predict` of the library's class for the task, with any length and prompts that the user gave."""

    package = "sentence-transformers"

    def __init__(self, checkpoint: Checkpoint, settings: TaskSettings, options: SourceOptions) -> None:
        assert checkpoint.repository is not None
        self._repository, self._original, self._settings = checkpoint.repository, checkpoint.original, settings
        self._role, self._added_prompts = task_class(settings.task).role or Role.EMBEDDER, options.prompts or {}
        self._routes, self._folder = checkpoint.pipeline.routes, checkpoint.pipeline.first.path
        sizes: dict[str, Any] = {}
        if options.max_length is not None and not settings.image:
            sizes |= {"max_length": options.max_length, "truncation": settings.truncation}
        if getattr(checkpoint.tokenizer, "pad_token", "") is None:  # it would refuse to pad even a batch of one
            sizes["padding"] = False
        if settings.expansion and not settings.expansion.only_queries:  # the library would pad to its batch's longest
            sizes |= {"padding": "max_length", "max_length": settings.expansion.length}
        # Each group that may have been saved with sizes of its own. With two towers, "common" would reach images.
        groups = ("text",) if isinstance(checkpoint.model, Tower) else ("text", "common", "chat_template")
        processing = {"processing_kwargs": dict.fromkeys(groups, sizes)}
        self._options = processing if sizes and checkpoint.pipeline.first.kind == "Transformer" else {}
        self._is_cut_apart = options.max_length is not None and bool(settings.route_lengths or settings.expansion)

    def items(self, entry: LoadedEntry) -> dict[str, Any]:
        settings, embeds = self._settings, self._role in _CLASSES
        if settings.image:
            return {label: _Prompted(image) for label, image in awkward_images().items()}
        texts, routes = awkward_texts(entry.text_task, only_pairs=not embeds), self._routes
        if self._is_cut_apart:  # the library cannot be given one limit over those of its routes
            texts.pop("a long text")
        takes_either = embeds and routes == (None,)
        if takes_either and (settings.route_lengths or settings.expansion or settings.token_filter or settings.chat):
            routes = (None, QUERY, DOCUMENT)
        items = {
            f"{label} as a {route}" if route else label: _Prompted(item, route if route in _SIDES else None, route)
            for route in routes
            for label, item in texts.items()
        }
        label, first = next(iter(texts.items()))
        for name in [name for name, prompt in settings.prompts.items() if prompt][:_MOST_PROMPTS]:
            if takes_either or name not in _SIDES or not embeds:  # or else it is another entry's, or was asked above
                route = name if embeds and name in _SIDES else routes[0]
                items[f"the prompt {name!r} on {label}"] = _Prompted(first, name, route)
        return items

    def open(self) -> Callable[[Any], Answer]:
        import sentence_transformers as library

        model, repository = self._original, self._repository
        if model is None or any(part.dtype != torch.float32 for part in model.parameters()):
            kind = getattr(library, _CLASSES.get(self._role, "CrossEncoder"))
            with repository.reading():
                options = {"model_kwargs": {"dtype": torch.float32}, **repository.hub_options}
                model = kind(repository.name, device="cpu", cache_folder=options.pop("cache_dir", None), **options)
                if self._settings.image:
                    model[0].processor.image_processor = load_processor(repository, self._folder)

        def answer(asked: _Prompted) -> Answer:
            modes = [(part, part.training) for part in model.modules()]
            try:
                return {"": np.ravel(self._call(model, asked))}
            finally:
                for part, was_training in modes:
                    part.training = was_training

        return answer

    def _call(self, model: Any, asked: _Prompted) -> Any:
        added = self._added_prompts.get(asked.prompt_name or model.default_prompt_name)
        prompt = {"prompt_name": asked.prompt_name} if added is None else {"prompt": added}
        options = {"show_progress_bar": False, **prompt, **self._options}
        if self._role in _CLASSES:
            item = _in_its_mode(asked.item, self._settings.image) if self._settings.image else asked.item
            (found,) = model.encode([item], **options, **({"task": asked.route} if asked.route else {}))
            return found.to_dense() if self._role is Role.SPARSE else found
        activation = torch.nn.Identity() if self._role is Role.CLASSIFIER else None
        return model.predict([asked.item], activation_fn=activation, **options)

    def in_octavo(self, entry: LoadedEntry, items: Sequence[_Prompted]) -> list[Answer | OctavoError]:
        answers, numbers = [], functools.partial(self._numbers, entry.predictor.task.dimension)
        for (name, route), group in itertools.groupby(items, key=lambda asked: asked[1:]):
            options: dict[str, Any] = {"top_k": None, "activation": "none"} if self._role is Role.CLASSIFIER else {}
            options |= {key: value for key, value in (("prompt_name", name), ("route", route)) if value}
            answers += predicted(entry, [asked.item for asked in group], numbers, **options)
        return answers

    def _numbers(self, dimension: int | None, result: Any) -> Answer:
        if self._role is Role.SPARSE:
            return {"": np.bincount(np.array(result["indices"], int), result["values"], dimension or 0)}
        if self._role is Role.CLASSIFIER:
            in_order = sorted(result, key=lambda one: self._settings.labels.index(one["label"]))
            return {"": [one["score"] for one in in_order]}
        return {"": result if self._role in _CLASSES else [result["score"]]}


def _by_label(scored: list[dict[str, Any]]) -> Answer:
    scores: dict[Any, list[float]] = {}
    for one in scored:  # best first, and two classes may have one name
        scores.setdefault(one["label"], []).append(one["score"])
    return scores


def _by_candidate(scored: Any) -> Answer:
    """Logarithms, since SigLIP's scores for wrong labels are all near zero. The pipeline for text gives two lists."""
    if isinstance(scored, list):
        scored = {"labels": [one["label"] for one in scored], "scores": [one["score"] for one in scored]}
    with np.errstate(divide="ignore"):
        return dict(zip(scored["labels"], np.log(scored["scores"]), strict=True))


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
    **{
        task.name: _PipelineTask(_by_candidate, task.sample_options, task.sample_options)
        for task in (ZeroShotText, ZeroShotImages)
    },
}


class PipelineJudge(Judge):
    """transformers' pipeline for the task."""

    package = "transformers"

    def __init__(self, repository: Repository, settings: TaskSettings) -> None:
        self._repository, self._settings, self._task = repository, settings, _PIPELINES[settings.task or ""]

    def open(self) -> Callable[[Any], Answer]:
        repository, options = self._repository, dict(self._task.theirs)
        if self._task.reads_long_text and self._settings.max_length:
            options |= {"truncation": True, "max_length": self._settings.max_length}
        loading = dict(repository.hub_options)
        loading["model_kwargs"] = {key: loading.pop(key) for key in ("cache_dir", "local_files_only") if key in loading}
        with repository.reading():
            task, name = self._settings.task, repository.name
            pipeline = transformers.pipeline(task, name, device="cpu", dtype=torch.float32, **loading)
        if self._settings.image:
            pipeline.image_processor = _image_processor(repository, self._settings.image)

        def answer(item: Any) -> Answer:
            given = {"text": item[0], "text_pair": item[1]} if isinstance(item, tuple) else item
            return self._task.answer(
                pipeline([given], **options)[0] if self._task.reads_long_text else pipeline(given, **options)
            )

        return answer

    def in_octavo(self, entry: LoadedEntry, items: Sequence[Any]) -> list[Answer | OctavoError]:
        return predicted(entry, items, self._task.answer, **self._task.ours)


class ImageVectorJudge(Judge):
    """transformers' image processor, then the model in PyTorch. Its pipeline would drop a projection."""

    package = "transformers"

    def __init__(self, repository: Repository, image: Preparation, run: Run, output: str) -> None:
        self._repository, self._image, self._run, self._output = repository, image, run, output

    def open(self) -> Callable[[Any], Answer]:
        processor = _image_processor(self._repository, self._image)

        def answer(item: Any) -> Answer:
            pixels = processor(item, return_tensors="pt")["pixel_values"].numpy()
            (vector,) = self._run({"pixel_values": pixels})[self._output]
            return {"": vector.mean(axis={1: (), 2: 0, 3: (1, 2)}[vector.ndim])}

        return answer

    def in_octavo(self, entry: LoadedEntry, items: Sequence[Any]) -> list[Answer | OctavoError]:
        return predicted(entry, items, lambda vector: {"": vector})


def _image_processor(repository: Repository, image: Preparation) -> Callable[..., Any]:
    processor = load_processor(repository, "")
    return lambda images, **options: processor(_in_its_mode(images, image), **options)


def _in_its_mode(given: Any, image: Preparation) -> Any:
    """An image, or a list of them, after the conversion that a processor leaves to its caller."""
    if isinstance(given, list):
        return [_in_its_mode(one, image) for one in given]
    return given if image.on_white else given.convert("L" if image.shape[0] == 1 else "RGB")


def library_judges(
    checkpoint: Checkpoint, graph: Graph, settings: TaskSettings | None, options: SourceOptions, run: Run
) -> list[Judge]:
    """The judge that goes from the model's files to its task's answers, if a library does. `run` is the model."""
    if settings is None or checkpoint.repository is None or not checkpoint.is_whole:
        return []
    kind, pipeline = task_class(settings.task), checkpoint.pipeline
    if isinstance(checkpoint.model, Tower) and kind.embeds:
        return [SentenceJudge(checkpoint, settings, options)]
    if settings.image and kind.embeds:
        return [ImageVectorJudge(checkpoint.repository, settings.image, run, image_vector_output(graph))]
    has_projection = type(checkpoint.model).__name__.endswith("WithProjection")  # which only transformers applies
    if kind.role is Role.RERANKER or pipeline.is_cross_encoder or (kind.embeds and not has_projection):
        return [SentenceJudge(checkpoint, settings, options)]
    if settings.task == "token-classification" and len(settings.labels) == 1:  # the pipeline's softmax would give 1
        return []
    return [PipelineJudge(checkpoint.repository, settings)] if settings.task in _PIPELINES else []


def tokenizing_with(checkpoint: Checkpoint, settings: TaskSettings) -> Encode:
    """The function from a text or a pair to a model's inputs, through transformers' own call of the tokenizer."""
    tokenizer = checkpoint.tokenizer
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        sides = {"truncation_side": "left" if settings.truncates_left else "right"}
        names = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **sides, **names)
    if checkpoint.pipeline.first.config.get("do_lower_case"):
        tokenizer = copy.deepcopy(tokenizer)
        make_lowercase(tokenizer.backend_tokenizer)
    prompt = settings.prompts.get(settings.default_prompt or "", "")

    def encode(text: str, pair: str | None) -> Mapping[str, Array]:
        texts = [prompt + text] if pair is None or (settings.drops_empty_pair and not pair) else [prompt + text, pair]
        if chat := settings.chat:
            texts = [tokenizer.apply_chat_template(chat.messages(prompt, text, pair), tokenize=False, **chat.variables)]
        found = tokenizer(
            *([part] for part in texts),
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
