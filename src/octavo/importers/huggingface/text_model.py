"""Loads and captures a transformers text model, and works out its task from its own files."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from octavo.errors import OctavoError
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Graph
from octavo.importers.huggingface.repository import Repository
from octavo.importers.huggingface.sentence_head import SentenceModule, read_modules
from octavo.importers.huggingface.tokenizer import find_tokenizer
from octavo.importers.pytorch.torch_model import TorchModel

_AUTO_CLASSES = {
    "text-classification": "AutoModelForSequenceClassification",
    "rerank": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "fill-mask": "AutoModelForMaskedLM",
    "embedding": "AutoModel",
}
_HEADS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "Model": "embedding",
}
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

    @property
    def config(self) -> Any:
        return self.folder_config if self.model is None else config_within(self.model)


def infer_task(config: Any, class_name: str) -> str | None:
    task = next((task for ending, task in _HEADS.items() if class_name.endswith(ending)), None)
    if class_name.endswith("LMHeadModel"):
        return None
    return "rerank" if task == "text-classification" and config.num_labels == 1 else task


def own_task(config: Any, modules: Sequence[SentenceModule]) -> str | None:
    """The one that a folder's files declare."""
    architecture = (config.architectures or ["Model"])[0].replace("ForPreTraining", "ForMaskedLM")
    return "embedding" if len(modules) > 1 else infer_task(config, architecture)


def read_pipeline(repository: Repository, task: str | None) -> tuple[list[SentenceModule], dict[str, Any]]:
    """Sentence-transformers' modules, where they serve the task, and its settings."""
    listing = repository.json("modules.json")
    if listing is None:
        return [], {}
    modules = read_modules(repository, listing) if task in (None, "embedding", "rerank") else []
    return modules, repository.json("config_sentence_transformers.json") or {}


def load_checkpoint(repository: Repository, task: str | None) -> Checkpoint:
    modules, sentence_config = read_pipeline(repository, task)
    folder = modules[0].path if modules else ""
    if repository.path(f"{folder}/config.json".lstrip("/")) is None:
        if repository.is_local:
            raise OctavoError(f"{repository.name} is not a Hugging Face model folder: it has no config.json")
        raise repository.not_found("it has no config.json there, or there is no network and it is not cached")

    config = repository.load(transformers.AutoConfig, "configuration", subfolder=folder)
    architecture = (config.architectures or ["Model"])[0]
    task = task or own_task(config, modules)
    if task == "rerank" and len(modules) > 1 and sentence_config.get("model_type") == "CrossEncoder":
        raise OctavoError(f"{repository.name} scores pairs through modules after its transformer, which Octavo lacks")
    if task == "embedding" and "modules.json" in repository.unreachable:
        warnings.warn(
            f"cannot fetch modules.json of {repository.name}, if it has one, so its tokens are mean-pooled",
            stacklevel=2,
        )

    loader = getattr(transformers, _AUTO_CLASSES[task] if task else architecture, None)
    if loader is None:
        raise OctavoError(
            f"cannot tell the task of {architecture}. Name it with task, from: {', '.join(_AUTO_CLASSES)}."
        )
    if hasattr(config, "use_cache"):
        config.use_cache = False
    model, report = repository.load(
        loader, "weights", config=config, subfolder=folder, dtype=torch.float32, output_loading_info=True
    )
    name = Path(repository.name).resolve().name if repository.is_local else repository.name
    tokenizer, missing = find_tokenizer(repository, folder), set(report["missing_keys"])
    return Checkpoint(name, model, task, tokenizer, missing, modules, sentence_config, repository)


def has_segments(model: Any) -> bool:
    takes_them = "token_type_ids" in inspect.signature(model.forward).parameters
    return takes_them and bool(getattr(model.config, "type_vocab_size", None))


def made_up_example(model: Any) -> dict[str, Any]:
    if model.main_input_name != "input_ids":
        raise OctavoError(f"{type(model).__name__} takes {model.main_input_name}, and Octavo compiles text encoders")
    example = {"input_ids": torch.arange(5, 19).reshape(2, 7) % model.get_input_embeddings().weight.shape[0]}
    return example | ({"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {})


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
    return next((part.config for part in module.modules() if isinstance(part, transformers.PreTrainedModel)), None)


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
        if node.operands[0] in graph.producers
        and graph.types[node.operands[0]].rank <= 2
        and graph.types[node.operands[1]].shape[0] in range(declared, declared + _POSITION_OFFSETS)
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
