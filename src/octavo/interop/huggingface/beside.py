"""Reads the tokenizer or image processor, task, labels and pooling that lie beside a model that is not PyTorch's."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Graph
from octavo.interop.huggingface.checkpoint import Checkpoint, declared_task
from octavo.interop.huggingface.colbert import add_markers, as_multi_vector
from octavo.interop.huggingface.image_processor import load_preparation
from octavo.interop.huggingface.image_settings import prepare_for_images
from octavo.interop.huggingface.judges import tokenizing_with
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.sentence_files import ROUTER, Pipeline, check_pipeline, read_pipeline
from octavo.interop.huggingface.task_settings import prepare_for_text
from octavo.interop.huggingface.tokenizer import find_tokenizer, load_tokenizer
from octavo.interop.imported import MODEL_FILE, SourceOptions
from octavo.interop.judge import Encode, pooled_output
from octavo.storage.task_settings import TaskSettings
from octavo.tasks.registry import task_class
from octavo.tasks.task import Role


def text_from_folder(
    name: str, graph: Graph, folder: Path, options: SourceOptions
) -> tuple[Graph, TaskSettings, Encode]:
    """The graph with its task's outputs, the task's settings, and transformers' own way from text to its inputs."""
    repository = Repository(str(folder), trust_remote_code=options.trust_remote_code)
    pipeline, config = read_pipeline(repository, options.task), _read_config(repository)
    if any(module.kind == ROUTER for module in pipeline.modules):
        raise OctavoError(f"the folder of {name} is that of a Router, whose routes one graph cannot hold. Compile it.")
    check_pipeline(repository, pipeline)
    if not pipeline.modules and (saved := repository.settings(MODEL_FILE)):  # the graph has the modules
        pipeline = Pipeline(config=saved)
    task = options.task or ("embedding" if pooled_output(graph) else None)
    task = task or (declared_task(config, pipeline) if config.architectures or pipeline.modules else None)
    if options.tokenizer is None:
        tokenizer = find_tokenizer(repository, options=pipeline.options("processor_kwargs"))
    else:
        tokenizer = load_tokenizer(options.tokenizer, options.trust_remote_code)
    checkpoint = Checkpoint(name, None, task, tokenizer, (), pipeline, repository, config)
    if task_class(task).role is Role.MULTI_VECTOR:
        checkpoint = replace(checkpoint, pipeline=as_multi_vector(repository, pipeline, config.architectures or []))
        add_markers(tokenizer, checkpoint.pipeline.markers)
    graph, settings = prepare_for_text(graph, checkpoint, options.prompts, options.max_length)
    return graph, settings, tokenizing_with(checkpoint, settings)


def images_from_folder(
    name: str, graph: Graph, folder: Path, options: SourceOptions
) -> tuple[Graph, TaskSettings | None]:
    options.refuse_text_options(name, takes_images=True)
    config, source = _read_config(Repository(str(folder))), options.image_processor or folder
    is_grey = next(iter(graph.inputs.values())).type.shape[1:2] == (1,)
    image = load_preparation(source, options.trust_remote_code, 1 if is_grey else 3)
    return prepare_for_images(
        graph, image, options.task or (declared_task(config, Pipeline()) if config.architectures else None), config
    )


def _read_config(repository: Repository) -> Any:
    fields = repository.settings("config.json") or {}
    try:
        return transformers.PreTrainedConfig(**fields)
    except Exception as error:
        raise OctavoError(f"cannot read config.json in {repository.name}: {first_line(error)}") from error
