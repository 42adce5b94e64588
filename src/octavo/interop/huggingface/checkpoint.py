"""Loads a hub model or a folder as its own library would, and works out its task from its files."""

from __future__ import annotations

import copy
import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from octavo.errors import OctavoError
from octavo.interop.huggingface import colbert, unread
from octavo.interop.huggingface.adapters import Adapter
from octavo.interop.huggingface.decoder_heads import keep_logits
from octavo.interop.huggingface.generating import is_text_to_text
from octavo.interop.huggingface.image_processor import find_preparation
from octavo.interop.huggingface.quantized import is_read_here
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.sentence_files import (
    SPARSE_STATIC,
    STATIC,
    Pipeline,
    check_pipeline,
    default_pooling,
    pooling_modes,
    read_pipeline,
    splade_pipeline,
    yes_or_no_pipeline,
)
from octavo.interop.huggingface.static_embedding import load_static_embedding, load_token_weights
from octavo.interop.huggingface.timm_resnet import build_resnet, timm_works
from octavo.interop.huggingface.tokenizer import find_tokenizer
from octavo.interop.huggingface.towers import has_towers
from octavo.interop.imported import MODULES_FILE, is_large, is_transformer
from octavo.interop.pytorch.importer.lazy_tensor import load_weights
from octavo.interop.source_casts import QuantizedLayer
from octavo.storage.image_settings import Preparation
from octavo.tasks.embedding_tasks import TokenWeights
from octavo.tasks.registry import TASKS, public_tasks, task_class, tasks_with
from octavo.tasks.task import Role

_T5_FAMILY = ("t5", "mt5", "umt5")  # whose encoders have classes, and checkpoints, of their own
_BART_FAMILY = ("bart", "mbart", "plbart", "mvp", "bigbird_pegasus")  # which sentence-transformers runs whole
_OWN_CLASS = ("WithTeacher", "WithProjection")  # whose last layer the task's AutoModel would drop
_LOADERS = {  # for each transformer_task of sentence-transformers
    "feature-extraction": "AutoModel",
    "sequence-classification": "AutoModelForSequenceClassification",
    "text-generation": "AutoModelForCausalLM",
    "fill-mask": "AutoModelForMaskedLM",
}


@dataclass
class Checkpoint:
    """A loaded model, with what its files say. `missing` are the weights that the files lack."""

    name: str
    model: Any
    task: str | None
    tokenizer: Any = None
    missing: Collection[str] = ()
    pipeline: Pipeline = field(default_factory=Pipeline)
    repository: Repository | None = None
    folder_config: Any = None  # for a model that is not PyTorch's
    image: Preparation | None = None
    is_whole: bool = False  # whether the libraries that load `repository` get just this model and its preprocessing
    original: Any = None  # the SentenceTransformer or CrossEncoder that `repository` was saved from
    whole_head: Any = None  # a language model's, where `model` keeps only the rows that a reranker scores
    has_towers: bool = False  # whether `model` is a whole CLIP or its like, which is still to be split
    text_to_text: Any = None  # the whole encoder-decoder, if its decoder is wanted
    quantized_layers: Sequence[QuantizedLayer] = ()  # of the model that `model` is the float twin of
    routes: Mapping[str, str] = field(default_factory=dict)  # the entry that serves each
    others: Mapping[str, Checkpoint] = field(default_factory=dict)  # the model's other entries, by name

    @property
    def config(self) -> Any:
        """The configuration of a transformers model, or of the first one that a module wraps, or None."""
        if self.model is None:
            return self.folder_config
        return next((part.config for part in self.model.modules() if is_transformer(part)), None)


def infer_task(config: Any, class_name: str) -> str | None:
    """The task with the longest head that ends the class's name. One that needs this many labels wins a tie."""
    if class_name.endswith("WithLMHeadModel"):  # it may be masked or causal
        return None
    is_regression = getattr(config, "problem_type", None) == "regression" and not reranker_activation_in(config)
    labels = None if is_regression else getattr(config, "num_labels", None)
    matches = {
        name: (len(head), task.label_count is not None)
        for name, task in TASKS.items()
        for head in task.heads
        if class_name.endswith(head) and task.label_count in (None, labels)
    }
    return max(matches, key=matches.__getitem__, default=None)


def reranker_activation_in(config: Any) -> str | None:
    """The activation that older CrossEncoders saved in config.json."""
    saved = getattr(config, "sentence_transformers", None) or {}
    return saved.get("activation_fn") or getattr(config, "sbert_ce_default_activation_function", None)


def _generates(config: Any) -> bool:
    return (config.architectures or ["Model"])[0].endswith(("ForConditionalGeneration", "WithLMHeadModel", "MTModel"))


def declared_task(config: Any, pipeline: Pipeline) -> str | None:
    """The task that a folder's files declare."""
    if pipeline.is_cross_encoder:
        widths = [module.config.get("out_features") for module in pipeline.head if module.kind == "Dense"]
        labels = widths[-1] if widths else 1 if pipeline.head else config.num_labels
        return "rerank" if labels == 1 else "text-classification"
    architecture = (config.architectures or ["Model"])[0].replace("ForPreTraining", "ForMaskedLM")
    if pipeline.role or (architecture == colbert.ORIGINAL_CLASS and not pipeline.modules):
        return tasks_with(pipeline.role or Role.MULTI_VECTOR)[0]
    if pipeline.head or (_generates(config) and getattr(config, "is_encoder_decoder", False)):
        return "embedding"
    return infer_task(config, architecture)


def cross_encoder_task(repository: Repository) -> str:
    """The task of the model that sentence-transformers' CrossEncoder would load."""
    pipeline = read_pipeline(repository, None)
    config = repository.load(transformers.AutoConfig, "configuration", subfolder=pipeline.first.path)
    if pipeline.is_cross_encoder:
        return declared_task(config, pipeline) or "rerank"
    has_classes = (config.architectures or [""])[0].endswith("ForSequenceClassification") and config.num_labels > 1
    return "text-classification" if has_classes else "rerank"


def load_checkpoint(
    repository: Repository, task: str | None, pipeline: Pipeline, finds_processor: bool, with_decoder: bool = False
) -> Checkpoint:
    name = Path(repository.name).resolve().name if repository.is_local else repository.name
    check_pipeline(repository, pipeline)
    folder = pipeline.first.path
    checkpoint = Checkpoint(name, None, task, pipeline=pipeline, repository=repository, is_whole=True)
    if pipeline.first.kind == STATIC:
        model, tokenizer = load_static_embedding(repository, folder)
        return replace(checkpoint, model=model, tokenizer=tokenizer, task="embedding")
    if pipeline.first.kind == SPARSE_STATIC:
        if pipeline.head:
            raise OctavoError(
                f"{name} has a {pipeline.head[0].kind} module after its {SPARSE_STATIC}, which Octavo lacks"
            )
        weights, tokenizer = load_token_weights(repository, pipeline.first)
        return replace(checkpoint, model=weights, tokenizer=tokenizer, task=TokenWeights.name)

    adapter, has_config = Adapter.find(repository, folder), repository.path(posixpath.join(folder, "config.json"))
    base, base_folder = (
        (adapter.base, "") if adapter and not (has_config and repository.has_weights(folder)) else (repository, folder)
    )
    fields = base.settings(config_file := posixpath.join(base_folder, "config.json"))
    if fields is None:
        if base.is_local:
            raise OctavoError(f"{base.name} is not a Hugging Face model folder: it has no config.json")
        raise base.not_found("it has no config.json there, or there is no network and it is not cached")
    if "pretrained_cfg" in fields:
        task = task or ("image-classification" if fields.get("num_classes") else "embedding")
        if not timm_works():
            model = build_resnet(repository, fields, with_head=not task_class(task).pools)
            image = find_preparation(repository) if finds_processor else None
            return replace(checkpoint, model=model, task=task, image=image, is_whole=False)

    configured, subfolder = (repository, folder) if has_config else (base, base_folder)
    configured.check_settings(posixpath.join(subfolder, "config.json"))
    options = pipeline.options("config_kwargs")
    config = configured.load(transformers.AutoConfig, "configuration", subfolder=subfolder, **options)
    if adapter:
        checkpoint = _fitted_to_adapter(checkpoint, adapter, config)
    with_decoder &= not (task or pipeline.modules) and _generates(config) and is_text_to_text(config)
    task = task or checkpoint.task or declared_task(config, pipeline)
    checkpoint = _with_implied_modules(replace(checkpoint, task=task), repository, config.architectures or [""])
    pipeline, is_two_towers = checkpoint.pipeline, has_towers(name, config, task)
    repository.reads_lazily &= adapter is None  # merging writes to the weights
    if is_read_here(fields):
        base.open_quantized(base_folder, fields)
        layers = [layer for quantized in base.quantized for layer in quantized.layers.values()]
        checkpoint = replace(checkpoint, quantized_layers=layers)
    whole, unused = _load_text_to_text(base, base_folder, config, adapter) if with_decoder else (None, ())
    if whole is not None and adapter is None and config.model_type not in _T5_FAMILY:
        loaded, model, missing = whole, whole.base_model, set[str]()  # its encoder is all that the task needs
        unread.report_checkpoint_weights(name, model, unused)
    else:
        model, missing = _load_model(name, base, base_folder, config, "embedding" if is_two_towers else task, pipeline)
        loaded = model
    if repository.reads_lazily and not is_large(loaded):
        load_weights(loaded)
        repository.reads_lazily = False
    if "pretrained_cfg" not in fields:
        unread.report_library_settings(f"{config_file} in {base.name}", fields, [config, *model.modules()])
    if adapter:
        model, brought = adapter.merged_into(model)
        missing -= brought
    checkpoint = replace(checkpoint, model=model, missing=missing, has_towers=is_two_towers, text_to_text=whole)
    checkpoint = _as_needed_by_task(checkpoint, config.architectures or ["Model"])
    if is_two_towers:
        image = find_preparation(repository, image_channels(config), folder) if finds_processor else None
        return _with_tokenizer(replace(checkpoint, image=image), repository, base)
    if model.main_input_name == "pixel_values" and finds_processor:
        return _with_image_processor(checkpoint, repository, base)
    return _with_tokenizer(checkpoint, repository, base) if model.main_input_name == "input_ids" else checkpoint


def _with_implied_modules(checkpoint: Checkpoint, repository: Repository, architectures: list[str]) -> Checkpoint:
    """Adds the modules that sentence-transformers' class for the task gives a checkpoint that lacks them."""
    role, pipeline = task_class(checkpoint.task).role, checkpoint.pipeline
    if role is Role.MULTI_VECTOR:
        return replace(checkpoint, pipeline=colbert.as_multi_vector(repository, pipeline, architectures))
    if role is Role.SPARSE and not pipeline.modules:
        # For any other class, the library would put a random autoencoder in the place of the head.
        is_masked = architectures[0].endswith("ForMaskedLM") and not repository.path(MODULES_FILE)
        return replace(checkpoint, pipeline=splade_pipeline(), is_whole=checkpoint.is_whole and is_masked)
    if role is Role.RERANKER and not pipeline.modules and architectures[0].endswith("ForCausalLM"):
        return replace(checkpoint, pipeline=yes_or_no_pipeline(checkpoint.name, find_tokenizer(repository)))
    return checkpoint


def _fitted_to_adapter(checkpoint: Checkpoint, adapter: Adapter, config: Any) -> Checkpoint:
    """Takes the task from the head that an adapter was trained with, and gives `config` its number of labels."""
    if adapter.label_count not in (None, config.num_labels):
        config.num_labels = adapter.label_count
    if adapter.is_dora:  # transformers, and so sentence-transformers, would load it without its magnitudes
        checkpoint = replace(checkpoint, is_whole=False)
    if checkpoint.pipeline.modules:
        return checkpoint
    declared = declared_task(config, checkpoint.pipeline)
    task = checkpoint.task or (infer_task(config, adapter.head) if adapter.head else declared)
    if task_class(task).pools and adapter.base.path(MODULES_FILE):
        unread.warn(f"{checkpoint.name} has no {MODULES_FILE}, so the pooling and prompts of its base are left out")
    # transformers' pipelines make the head from the base's files, and so cannot load a new one.
    has_new_head = adapter.label_count is not None or task != declared
    is_whole = task_class(task).role in (Role.EMBEDDER, Role.RERANKER) or not has_new_head
    return replace(checkpoint, task=task, is_whole=checkpoint.is_whole and is_whole)


def _with_image_processor(checkpoint: Checkpoint, repository: Repository, base: Repository) -> Checkpoint:
    """Adds the repository's image processor, or else that of an adapter's base."""
    channels = image_channels(checkpoint.config)
    if (image := find_preparation(repository, channels)) or base is repository:
        return replace(checkpoint, image=image)
    return replace(checkpoint, image=find_preparation(base, channels), is_whole=False)


def _with_tokenizer(checkpoint: Checkpoint, repository: Repository, base: Repository) -> Checkpoint:
    """Adds the repository's tokenizer, or else that of an adapter's base."""
    pipeline = checkpoint.pipeline
    if task_class(checkpoint.task).role is Role.EMBEDDER and MODULES_FILE in repository.unreachable:
        (mode,) = pooling_modes(default_pooling(checkpoint.config).config)
        unread.warn(f"cannot fetch {MODULES_FILE} of {checkpoint.name}, if it has one, so its pooling is {mode!r}")
    tokenizer = find_tokenizer(repository, pipeline.first.path, pipeline.options("processor_kwargs"))
    if tokenizer is None and base is not repository:
        checkpoint, tokenizer = replace(checkpoint, is_whole=False), find_tokenizer(base)
    if tokenizer is not None:
        colbert.add_markers(tokenizer, pipeline.markers)
    return replace(checkpoint, tokenizer=tokenizer)


def _load_model(
    name: str, repository: Repository, folder: str, config: Any, task: str | None, pipeline: Pipeline
) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that its files lack."""
    architecture, kind = (config.architectures or ["Model"])[0], task_class(task)
    if pipeline.head:
        saved_task = pipeline.first.config.get("transformer_task", "feature-extraction")
        if saved_task not in _LOADERS:
            raise OctavoError(f"{name} has the transformer_task {saved_task!r}, which Octavo lacks")
        loader_name = _LOADERS[saved_task]
    elif task is None or (architecture.endswith(_OWN_CLASS) and architecture.endswith(kind.heads)):
        loader_name = architecture
    else:
        loader_name = f"AutoModel{kind.heads[0].removeprefix('Model')}"
    if loader_name == "AutoModel" and config.model_type in _T5_FAMILY:
        loader_name = "AutoModelForTextEncoding"
    loader = getattr(transformers, loader_name, None)
    if loader is None:
        raise OctavoError(
            f"cannot tell the task of {architecture}. Name it with task, from: {', '.join(public_tasks())}."
        )
    if hasattr(config, "use_cache"):
        config.use_cache = False
    model, report = repository.load(
        loader, "weights", config=config, subfolder=folder, dtype=torch.float32, output_loading_info=True
    )
    of_modules = {weight for module in pipeline.head for weight in module.only_weights}
    _refuse_unread_quantization(name, model, report["unexpected_keys"])
    unread.report_checkpoint_weights(name, model, set(report["unexpected_keys"]) - of_modules)
    return model, set(report["missing_keys"])


def _refuse_unread_quantization(name: str, model: Any, unexpected: Collection[str]) -> None:
    """transformers passes over a `quant_method` that it does not know, and takes the codes for weights."""
    settings = getattr(model.config, "quantization_config", None)
    layers = {path for path, module in model.named_modules() if hasattr(module, "weight")}
    owners = {key: key.rpartition(".")[0] for key in unexpected}
    parts = [key for key, path in owners.items() if {path, path.removeprefix(f"{model.base_model_prefix}.")} & layers]
    if isinstance(settings, dict) and parts:
        raise OctavoError(
            f"{name} is quantized by {settings.get('quant_method')!r}, which neither Octavo nor transformers reads, "
            f"so {min(parts)} would be left out. Compile the model in float instead."
        )


def _load_text_to_text(
    repository: Repository, folder: str, config: Any, adapter: Adapter | None
) -> tuple[Any, Collection[str]]:
    """The whole encoder-decoder, or None if its files lack some of it, and the weights there that it does not use."""
    options = {
        "config": copy.deepcopy(config),
        "subfolder": folder,
        "dtype": torch.float32,
        "output_loading_info": True,
    }
    model, report = repository.load(transformers.AutoModelForSeq2SeqLM, "weights", **options)
    if report["missing_keys"]:
        return None, ()
    return adapter.merged_into(model)[0] if adapter else model, report["unexpected_keys"]


def _as_needed_by_task(checkpoint: Checkpoint, architectures: list[str]) -> Checkpoint:
    """Leaves out what the task does not read: a decoder after an encoder, and all logits but a yes and a no."""
    model, pipeline = checkpoint.model, checkpoint.pipeline
    if pipeline.scored_tokens:
        checkpoint = replace(checkpoint, whole_head=keep_logits(model, pipeline.scored_tokens))
    if (
        model.config.model_type in _T5_FAMILY
        and type(model).__name__.endswith("EncoderModel")
        and "Encoder" not in architectures[0]
    ):
        _say_only_encoder(checkpoint)
    is_bart = model.config.model_type in _BART_FAMILY
    reads_states = task_class(checkpoint.task).pools or bool(pipeline.head)
    if reads_states and hasattr(model, "encoder") and hasattr(model, "decoder") and not (is_bart and pipeline.head):
        _say_only_encoder(checkpoint)
        if checkpoint.text_to_text is not None:  # which has all its weights, where sentence-transformers may not
            return replace(checkpoint, model=checkpoint.text_to_text.get_encoder(), missing=(), is_whole=False)
        missing = {name.removeprefix("encoder.") for name in checkpoint.missing}
        is_whole = checkpoint.is_whole and not is_bart
        return replace(checkpoint, model=model.get_encoder(), missing=missing, is_whole=is_whole)
    return checkpoint


def _say_only_encoder(checkpoint: Checkpoint) -> None:
    if not (checkpoint.pipeline.modules or checkpoint.text_to_text):  # with modules, that is what it was made for
        unread.warn(f"{checkpoint.name} is an encoder-decoder, and only its encoder was compiled")


def image_channels(config: Any) -> int:
    return getattr(getattr(config, "vision_config", config), "num_channels", None) or 3
