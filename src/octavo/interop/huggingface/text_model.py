"""Loads and captures a transformers model, and works out its task from its own files."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from octavo.errors import OctavoError
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Graph
from octavo.interop.huggingface.image_processor import find_preparation
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.sentence_head import SentenceModule, default_pooling, pooling_modes, read_modules
from octavo.interop.huggingface.timm_resnet import build_resnet, timm_works
from octavo.interop.huggingface.tokenizer import find_tokenizer
from octavo.interop.pytorch.importer.torch_model import TorchModel
from octavo.storage.image_settings import Preparation
from octavo.tasks.registry import TASKS, task_class
from octavo.tasks.task import Role

_T5_FAMILY = ("t5", "mt5", "umt5")  # whose encoders have classes, and checkpoints, of their own
_USUAL_IMAGE_SIZE = 224
_POSITION_OFFSETS = 8  # RoBERTa's positions start at 2, so its table is two longer than its longest input


@dataclass
class Checkpoint:
    """A loaded model, with what its files say. `missing` are the weights that the files lack."""

    name: str
    model: Any
    task: str | None
    tokenizer: Any = None
    missing: Collection[str] = ()
    sentence_modules: Sequence[SentenceModule] = ()
    sentence_config: dict[str, Any] = field(default_factory=dict)
    repository: Repository | None = None
    folder_config: Any = None  # for a model that is not PyTorch's
    image: Preparation | None = None

    @property
    def config(self) -> Any:
        return self.folder_config if self.model is None else config_within(self.model)


def infer_task(config: Any, class_name: str) -> str | None:
    """The task with the longest head that ends the class's name. One that needs this many labels wins a tie."""
    if class_name.endswith("WithLMHeadModel"):  # it may be masked or causal
        return None
    matches = {
        name: (len(head), task.label_count is not None)
        for name, task in TASKS.items()
        for head in task.heads
        if class_name.endswith(head) and (task.label_count is None or task.label_count == config.num_labels)
    }
    return max(matches, key=matches.__getitem__, default=None)


def declared_task(config: Any, modules: Sequence[SentenceModule]) -> str | None:
    """The task that a folder's files declare."""
    architecture = (config.architectures or ["Model"])[0].replace("ForPreTraining", "ForMaskedLM")
    generates = architecture.endswith(("ForConditionalGeneration", "WithLMHeadModel"))
    if len(modules) > 1 or (generates and getattr(config, "is_encoder_decoder", False)):
        return "embedding"
    return infer_task(config, architecture)


def read_pipeline(repository: Repository, task: str | None) -> tuple[list[SentenceModule], dict[str, Any]]:
    """Sentence-transformers' modules, where they serve the task, and its settings."""
    listing = repository.json("modules.json")
    if listing is None:
        return [], {}
    serves_task = task is None or task_class(task).role in (Role.EMBEDDER, Role.RERANKER)
    modules = read_modules(repository, listing) if serves_task else []
    return modules, repository.json("config_sentence_transformers.json") or {}


def load_checkpoint(repository: Repository, task: str | None, finds_processor: bool = True) -> Checkpoint:
    name = Path(repository.name).resolve().name if repository.is_local else repository.name
    modules, sentence_config = read_pipeline(repository, task)
    folder = modules[0].path if modules else ""
    if repository.path(f"{folder}/config.json".lstrip("/")) is None:
        if repository.is_local:
            raise OctavoError(f"{repository.name} is not a Hugging Face model folder: it has no config.json")
        raise repository.not_found("it has no config.json there, or there is no network and it is not cached")

    fields = repository.json(f"{folder}/config.json".lstrip("/"))
    if isinstance(fields, dict) and "pretrained_cfg" in fields:
        task = task or ("image-classification" if fields.get("num_classes") else "embedding")
        if not timm_works():
            model = build_resnet(repository, fields, with_head=not task_class(task).pools)
            image = find_preparation(repository) if finds_processor else None
            return Checkpoint(name, model, task, repository=repository, image=image)

    repository.check_settings(str(Path(folder, "config.json")))
    config = repository.load(transformers.AutoConfig, "configuration", subfolder=folder)
    task = task or declared_task(config, modules)
    role = task_class(task).role
    if role is Role.RERANKER and len(modules) > 1 and sentence_config.get("model_type") == "CrossEncoder":
        raise OctavoError(f"{repository.name} scores pairs through modules after its transformer, which Octavo lacks")
    model, missing = _load_model(repository, config, task, folder)
    checkpoint = Checkpoint(name, model, task, None, missing, modules, sentence_config, repository)
    if model.main_input_name == "pixel_values" and finds_processor:
        return replace(checkpoint, image=find_preparation(repository, image_channels(config)))
    if model.main_input_name != "input_ids":
        return checkpoint
    if role is Role.EMBEDDER and "modules.json" in repository.unreachable:
        (mode,) = pooling_modes(default_pooling(config)[0].config)
        warnings.warn(f"cannot fetch modules.json of {name}, if it has one, so its pooling is {mode!r}", stacklevel=2)
    return replace(checkpoint, tokenizer=find_tokenizer(repository, folder))


def _load_model(repository: Repository, config: Any, task: str | None, folder: str) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that its files lack. An encoder-decoder embeds with its encoder alone."""
    architecture, kind = (config.architectures or ["Model"])[0], task_class(task)
    # AutoModelForImageClassification would drop a distilled model's second head.
    is_distilled = architecture.endswith("WithTeacher") and architecture.endswith(kind.heads)
    loader_name = f"AutoModel{kind.heads[0].removeprefix('Model')}" if task and not is_distilled else architecture
    if kind.role is Role.EMBEDDER and config.model_type in _T5_FAMILY:
        loader_name = "AutoModelForTextEncoding"
    loader = getattr(transformers, loader_name, None)
    if loader is None:
        raise OctavoError(f"cannot tell the task of {architecture}. Name it with task, from: {', '.join(TASKS)}.")
    if hasattr(config, "use_cache"):
        config.use_cache = False
    model, report = repository.load(
        loader, "weights", config=config, subfolder=folder, dtype=torch.float32, output_loading_info=True
    )
    if kind.role is Role.EMBEDDER and hasattr(model, "encoder") and hasattr(model, "decoder"):
        return model.get_encoder(), {name.removeprefix("encoder.") for name in report["missing_keys"]}
    return model, set(report["missing_keys"])


def image_channels(config: Any) -> int:
    return getattr(config, "num_channels", None) or 3


def has_segments(model: Any) -> bool:
    takes_them = "token_type_ids" in inspect.signature(model.forward).parameters
    return takes_them and bool(getattr(model.config, "type_vocab_size", None))


def ignores_segments(model: Any) -> bool:
    """Whether segment ids have no effect. GPT-2 has no table of them, but looks them up among its words."""
    takes_them = "token_type_ids" in inspect.signature(model.forward).parameters
    return not takes_them or getattr(model.config, "type_vocab_size", None) == 0


def made_up_example(model: Any, image: Preparation | None) -> dict[str, Any]:
    name, config, random = model.main_input_name, model.config, torch.Generator().manual_seed(0)
    if name == "input_ids":
        return {name: torch.arange(5, 19).reshape(2, 7) % model.get_input_embeddings().weight.shape[0]}
    if name == "pixel_values":
        size = np.broadcast_to(getattr(config, "image_size", None) or _USUAL_IMAGE_SIZE, 2).tolist()
        return {name: torch.randn(2, *(image.shape if image else (image_channels(config), *size)), generator=random)}
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # Whisper's convolutions halve the frames, and it takes no other number of them.
        return {name: torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions, generator=random) / 2}
    raise OctavoError(f"{type(model).__name__} takes {name}. Load it, and compile it with an example of that.")


def without_cache(model: TorchModel, dynamic_shapes: Any) -> tuple[TorchModel, Any]:
    """Turns off a decoder's key-value cache, which it would return in an object that export refuses."""
    parameters, (_, options) = inspect.signature(model.module.forward).parameters, model.arguments(model.example)
    if "use_cache" not in parameters or "use_cache" in options:
        return model, dynamic_shapes
    if isinstance(dynamic_shapes, tuple | list):
        dynamic_shapes = dict(zip(model.example, dynamic_shapes, strict=False))
    if isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = {**dynamic_shapes, "use_cache": None}
    added: dict[str, Any] = {"use_cache": False}
    return model.with_inputs(added), dynamic_shapes


def sees_ahead(model: TorchModel) -> bool:
    """Whether a token's logits depend on later tokens, as those of a BERT with a language model's head do."""
    ids = model.example.get("input_ids")
    if ids is None or ids.shape[-1] < 2:
        return False
    other = ids.copy()
    other[..., -1] = other[..., -1] == 0
    inputs = {name: np.ones_like(x) if name == "attention_mask" else x for name, x in model.example.items()}
    first, second = (next(iter(model(inputs | {"input_ids": tokens}).values()))[:, :-1] for tokens in (ids, other))
    return not np.allclose(first, second, 0, 1e-5 * np.abs(first).max())


def with_optional_inputs(model: TorchModel) -> TorchModel:
    """Adds the mask and the segment ids where the example lacks them, so that the graph honours them."""
    ids = model.example.get("input_ids")
    if ids is None:
        return model
    optional = {"attention_mask": np.ones_like(ids)}
    if has_segments(model.module):
        optional["token_type_ids"] = np.zeros_like(ids)
    return model.with_inputs({name: array for name, array in optional.items() if name not in model.example})


def config_within(module: Any) -> Any:
    """The configuration of a transformers model, or of the first one that a module wraps, or None."""
    return next((part.config for part in module.modules() if is_transformer(part)), None)


def is_transformer(module: object) -> bool:
    modelling = sys.modules.get("transformers.modeling_utils")  # slow to import, and already there if it is one
    return modelling is not None and isinstance(module, modelling.PreTrainedModel)


def without_untrained_outputs(graph: Graph, checkpoint: Checkpoint) -> Graph:
    """Drops a side output, such as a pooler, whose weights the checkpoint lacks. The main output must have its own."""
    lacking = {output: graph.ancestors([value]) & set(checkpoint.missing) for output, value in graph.outputs.items()}
    if absent := sorted(next(iter(lacking.values()))):
        raise OctavoError(
            f"{checkpoint.name} has no trained weights for {checkpoint.task or 'its head'}: "
            f"it lacks {', '.join(absent[:4])}{' and more' if len(absent) > 4 else ''}. "
            "Choose a model fine-tuned for this task, or another task."
        )
    return replace(
        graph, outputs={output: value for output, value in graph.outputs.items() if not lacking[output]}
    ).pruned()


def with_position_limit(graph: Graph, config: Any) -> Graph:
    """Finds the longest input whose positions fit their table, where export recorded no limit."""
    declared = getattr(config, "max_position_embeddings", None)
    limits = graph.limits.get("tokens")
    if limits is None or limits.most is not None or not isinstance(declared, int) or declared < 1:
        return graph
    if any(spec.type.rank != 2 for spec in graph.inputs.values()):
        return graph
    lookups = [
        node
        for node in graph.nodes_of("embedding")
        if node.operand("ids") in graph.producers
        and graph.types[node.operand("ids")].rank <= 2
        and graph.types[node.weight].shape[0] in range(declared, declared + _POSITION_OFFSETS)
    ]
    real_token = (getattr(config, "pad_token_id", None) or 0) + 1

    def fits(length: int) -> bool:
        given = {
            name: np.full((1, length), real_token if spec.default is None else spec.default, spec.type.dtype)
            for name, spec in graph.inputs.items()
        }
        try:
            evaluate(graph, [node.name for node in lookups], given, dict.fromkeys(graph.limits, 1) | {"tokens": length})
        except OctavoError:
            return False
        return True

    if fits(declared + _POSITION_OFFSETS):
        return graph
    most = next(filter(fits, range(declared + _POSITION_OFFSETS, max(0, declared - _POSITION_OFFSETS), -1)), None)
    return replace(graph, limits={**graph.limits, "tokens": replace(limits, most=most)})
