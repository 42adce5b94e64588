"""Reads the tokenizer or image processor, task, labels and pooling that lie beside a model that is not PyTorch's."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers

from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Graph
from octavo.interop.huggingface.image_processor import load_preparation
from octavo.interop.huggingface.image_settings import prepare_for_images
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.task_settings import prepare_for_text
from octavo.interop.huggingface.text_model import Checkpoint, declared_task, read_pipeline
from octavo.interop.huggingface.tokenizer import find_tokenizer, load_tokenizer
from octavo.interop.imported import SourceOptions
from octavo.storage.task_settings import TaskSettings


def text_from_folder(name: str, graph: Graph, folder: Path, options: SourceOptions) -> tuple[Graph, TaskSettings]:
    repository = Repository(str(folder), trust_remote_code=options.trust_remote_code)
    modules, sentence_config = read_pipeline(repository, options.task)
    config = _read_config(repository)
    task = options.task or (declared_task(config, modules) if config.architectures or modules else None)
    given = options.tokenizer
    tokenizer = find_tokenizer(repository) if given is None else load_tokenizer(given, options.trust_remote_code)
    checkpoint = Checkpoint(name, None, task, tokenizer, (), modules, sentence_config, repository, config)
    return prepare_for_text(graph, checkpoint, options.prompts, options.max_length)


def images_from_folder(
    name: str, graph: Graph, folder: Path, options: SourceOptions
) -> tuple[Graph, TaskSettings | None]:
    options.refuse_text_options(name, takes_images=True)
    config, source = _read_config(Repository(str(folder))), options.image_processor or folder
    is_grey = next(iter(graph.inputs.values())).type.shape[1:2] == (1,)
    image = load_preparation(source, options.trust_remote_code, 1 if is_grey else 3)
    return prepare_for_images(
        graph, image, options.task or (declared_task(config, ()) if config.architectures else None), config
    )


def _read_config(repository: Repository) -> Any:
    fields = repository.json("config.json") or {}
    try:
        return transformers.PreTrainedConfig(**fields)
    except Exception as error:
        raise OctavoError(f"cannot read config.json in {repository.name}: {first_line(error)}") from error
