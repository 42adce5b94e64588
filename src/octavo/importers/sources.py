"""Decides what kind of source it was given, and imports it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from octavo.errors import OctavoError, unknown
from octavo.graph.ir import Array, Graph
from octavo.importers.huggingface import text_model
from octavo.importers.huggingface.repository import Repository
from octavo.importers.huggingface.task_settings import prepare_for_text
from octavo.importers.huggingface.tokenizer import load_tokenizer
from octavo.importers.pytorch.capture import capture
from octavo.importers.pytorch.torch_model import TorchModel
from octavo.text_settings import TASKS, TextSettings


@dataclass(frozen=True)
class Imported:
    """`reference` runs the source itself. `example` is the caller's, if there was one."""

    name: str
    graph: Graph
    text: TextSettings | None
    reference: Callable[[Mapping[str, Array]], dict[str, Array]]
    example: dict[str, Array] | None


def import_source(
    source: Any,
    example: Any,
    *,
    task: str | None = None,
    dynamic_shapes: Any = None,
    tokenizer: Any = None,
    prompts: Mapping[str, str] | None = None,
    max_length: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Imported:
    if task is not None and task not in TASKS:
        raise unknown("task", task, TASKS)
    if isinstance(source, str | os.PathLike):
        repository = Repository(os.path.expanduser(source), revision, trust_remote_code)
        if Path(repository.name).is_file():
            raise OctavoError(f"{source} is a file. Give a model's folder, a Hugging Face name or a torch.nn.Module.")
        checkpoint = text_model.load_checkpoint(repository, task)
        name = Path(repository.name).resolve().name if repository.is_local else repository.name
    elif isinstance(source, torch.nn.Module):
        name = type(source).__name__
        is_transformer = isinstance(source, transformers.PreTrainedModel)
        checkpoint = text_model.Checkpoint(
            source, task or (text_model.infer_task(source.config, name) if is_transformer else None)
        )
    else:
        raise OctavoError(
            f"cannot compile a {type(source).__name__}. Give a Hugging Face name, a folder or a torch.nn.Module."
        )
    if tokenizer is not None:
        checkpoint = replace(checkpoint, tokenizer=load_tokenizer(tokenizer, trust_remote_code))
    for option, value in {"task": task, "prompts": prompts, "max_length": max_length}.items():
        if value is not None and checkpoint.tokenizer is None:
            raise OctavoError(f"{option} needs a tokenizer, and {name} has none. Give one with the tokenizer option.")

    is_transformer = isinstance(checkpoint.model, transformers.PreTrainedModel)
    if example is None and not is_transformer:
        raise OctavoError(f"compiling {name} needs an example: a tuple or dict of the tensors that its forward takes")
    model = TorchModel(checkpoint.model, text_model.made_up_example(checkpoint.model) if example is None else example)
    if is_transformer and (example is None or dynamic_shapes is None):
        model = text_model.with_optional_inputs(model)
    graph = capture(model, dynamic_shapes, text=is_transformer or checkpoint.tokenizer is not None)
    graph = text_model.with_position_limit(graph, text_model.config_within(checkpoint.model))
    if is_transformer:
        graph = text_model.without_untrained_outputs(graph, checkpoint, name)
        if not text_model.has_segments(checkpoint.model) and "token_type_ids" not in graph.inputs:
            # Tokenizers give segment ids even for a model that has none, and transformers ignores them there.
            graph = replace(graph, ignored_inputs=("token_type_ids",))
    text = None
    if checkpoint.tokenizer is not None:
        graph, text = prepare_for_text(graph, checkpoint, prompts, max_length)
    return Imported(name, graph, text, model, None if example is None else model.example)
